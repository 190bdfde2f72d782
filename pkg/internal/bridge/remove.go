package bridge

import (
	"context"
	"errors"
	"fmt"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// Remove deletes Plait's bridges, and waits until ovs-vswitchd has acted on that.
func Remove(ctx context.Context, runDir string) error {
	ctx, cancel := context.WithTimeout(ctx, 4*AnswerTime)
	defer cancel()
	changed := make(chan struct{}, 1)
	db, err := ovs.OpenDatabase(ctx, runDir, func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	})
	if err != nil && !host.HasLink(api.Gateway) {
		return nil // no switch, and no sign that there was one
	}
	if err != nil {
		return fmt.Errorf("removing bridge %s needs Open vSwitch to run: %w", api.Bridge, err)
	}
	defer db.Close()
	if err := errors.Join(db.RemoveBridge(ctx, api.Bridge), db.RemoveBridge(ctx, api.Uplink)); err != nil {
		return fmt.Errorf("remove bridge %s: %w", api.Bridge, err)
	}
	for !db.Switch().Settled {
		select {
		case <-changed:
		case <-ctx.Done():
			return fmt.Errorf("removing bridge %s needs ovs-vswitchd to run", api.Bridge)
		}
	}
	return removeStrayLinks()
}

// removeStrayLinks deletes the bridges' links that are still there, as they are if Open vSwitch has lost its database.
func removeStrayLinks() error {
	for _, name := range []string{api.Gateway, api.Bridge, api.Uplink} {
		if err := pods.DeleteLink(name); err != nil {
			return fmt.Errorf("link %s is left, though Open vSwitch no longer knows it; a reboot removes it: %w", name, err)
		}
	}
	return nil
}
