package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/ipam"
	"github.com/plait-net/plait/pkg/internal/kube"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// uninstall removes as much as it can, and names what it could not.
func uninstall(ctx context.Context, flags *config.Flags, log *zap.Logger, stay bool) error {
	unlock, err := lock(flags.RunDir)
	if stay && errors.Is(err, errLocked) {
		log.Info("waiting for the agent to stop")
	}
	for ; stay && errors.Is(err, errLocked) && ctx.Err() == nil; unlock, err = lock(flags.RunDir) {
		time.Sleep(redial)
	}
	if err != nil {
		return fmt.Errorf("stop the agent first: %w", err)
	}
	defer unlock()
	// The configuration goes first, so that no new pod asks for Plait, and the
	// leases after the links, so that no address is ever free while in use.
	err = errors.Join(host.RemoveCNI(cniFiles(flags)), removeBridges(ctx, flags.OVSRunDir))
	if failure := removePodLinks(); failure != nil {
		err = errors.Join(err, failure)
	} else {
		err = errors.Join(err, pods.DeleteShapers(flags.LeaseDir))
		err = errors.Join(err, ipam.Remove(flags.LeaseDir))
	}
	err = errors.Join(err, host.RemoveFirewall(), host.RemovePolicyRules())
	err = errors.Join(err, host.RemoveDropIns(ctx, flags.HostRoot), removeAnnotations(ctx, flags))
	for _, path := range []string{flags.SavedFile(), socketPath(flags), filepath.Join(flags.RunDir, lockName)} {
		if failure := os.Remove(path); !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, failure)
		}
		_ = os.Remove(filepath.Dir(path)) // unless it holds more, or is a mount point
	}
	if err != nil {
		return fmt.Errorf("not all is removed; run this again once the cause is gone: %w", err)
	}
	log.Info("Plait is removed from this node; pods that used it have no network until they are recreated")
	if stay {
		return reportDone(ctx, flags.HealthAddress)
	}
	return nil
}

// reportDone serves a readiness probe, by which a rollout shows that all nodes are clean.
func reportDone(ctx context.Context, address string) error {
	if address == "" {
		<-ctx.Done()
		return nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	return server{listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "uninstalled") })}.run(ctx)
}

func removeBridges(ctx context.Context, runDir string) error {
	ctx, cancel := context.WithTimeout(ctx, 4*answerTime)
	defer cancel()
	changed := make(chan struct{}, 1)
	db, err := ovs.OpenDatabase(ctx, runDir, func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	})
	if err != nil {
		if !host.HasLink(api.Gateway) {
			return nil // no switch, and no sign that there was one
		}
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
	return nil
}

func removePodLinks() error {
	links, err := pods.Links()
	for _, link := range links {
		err = errors.Join(err, pods.DeleteLink(link))
	}
	return err
}

// removeAnnotations does nothing where no API server is named.
func removeAnnotations(ctx context.Context, flags *config.Flags) error {
	client, err := kube.Connect(flags.Kubeconfig, flags.APIServer)
	if errors.Is(err, kube.ErrNoCluster) {
		return nil
	} else if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 4*answerTime)
	defer cancel()
	none := map[string]string{}
	for _, key := range annotations {
		none[key] = ""
	}
	if err := client.Announce(ctx, flags.NodeName, none, false); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}
