package agent

import (
	"context"
	"fmt"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// uplink is the bridge through which the userspace datapath reaches the underlay.
type uplink struct {
	wanted   bool
	underlay host.Underlay
	port     int
	// session changes when the switch has restarted, and so lost the bridge's flows.
	session time.Time
}

func (a *agent) keepUplink(ctx context.Context, want uplink, out *keep.Outcome) error {
	db, err := a.database.get()
	if err != nil {
		return nil // the loop says so, and has this checked again
	}
	if !want.wanted {
		if _, exists := db.Bridge(api.Uplink); exists {
			out.Changed("removed bridge %s", api.Uplink)
			return db.RemoveBridge(ctx, api.Uplink)
		}
		return nil
	}
	link := want.underlay.Link
	changes, err := db.Sync(ctx, ovs.Bridge{Name: api.Uplink, Datapath: ovs.Userspace, Ports: []ovs.Port{{Name: link}}, Exclusive: true})
	if out.Changes = changes; err != nil {
		return err
	}
	bridge, _ := db.Bridge(api.Uplink)
	port := bridge.Ports[link]
	if port.Number == 0 {
		return fmt.Errorf("waiting for ovs-vswitchd to add %s to bridge %s %s", link, api.Uplink, port.Error)
	}
	mac, err := host.KeepUplink(want.underlay, out)
	if err != nil {
		return err
	}
	conn, err := ovs.DialBridge(ctx, a.flags.OVSRunDir, api.Uplink)
	if err != nil {
		return fmt.Errorf("waiting for bridge %s: %w", api.Uplink, err)
	}
	defer conn.Close()
	entries, err := conn.Dump(ctx, 0, 0)
	if err != nil {
		return err
	}
	var table ovs.FlowTable[owner]
	table.Set(owner{}, flows.Uplink{Port: port.Number, MAC: openflow.MAC(mac), Address: want.underlay.Address, TunnelPort: uint16(want.port)}.Flows())
	sent, _, err := table.Sync(ctx, conn, managed(entries))
	if sent.Len() > 0 {
		out.Changed("changed %d flows of bridge %s", sent.Len(), api.Uplink)
	}
	return err
}
