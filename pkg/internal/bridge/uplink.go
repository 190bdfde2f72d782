package bridge

import (
	"context"
	"fmt"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// uplink is the bridge through which the userspace datapath reaches the underlay.
type uplink struct {
	wanted   bool
	underlay host.Underlay
	tunnels  plan.Tunnels
	// session changes when the switch has restarted, and so lost the bridge's flows.
	session int
}

func (b *Bridge) keepUplink(ctx context.Context, want uplink, out *keep.Outcome) error {
	db, err := b.database.get()
	if err != nil {
		return nil // the session reports that
	}
	if !want.wanted {
		if _, exists := db.Bridge(api.Uplink); !exists {
			return nil
		}
		out.Changed("removed bridge %s", api.Uplink)
		return db.RemoveBridge(ctx, api.Uplink)
	}

	link := want.underlay.Link
	rows := ovs.Bridge{Name: api.Uplink, Datapath: ovs.Userspace, Ports: []ovs.Port{{Name: link}}, Exclusive: true}
	out.Changes, err = db.Sync(ctx, rows)
	if err != nil {
		return err
	}
	have, _ := db.Bridge(api.Uplink)
	port := have.Ports[link]
	if port.Number == 0 {
		return fmt.Errorf("waiting for ovs-vswitchd to add %s to bridge %s %s", link, api.Uplink, port.Error)
	}
	mac, err := host.KeepUplink(want.underlay, out)
	if err != nil {
		return err
	}
	var all []openflow.Flow
	pipeline := flows.Uplink{Port: port.Number, MAC: openflow.MAC(mac), Address: want.underlay.Address}
	for _, tunnel := range want.tunnels.All {
		pipeline.TunnelPort = tunnel.Port
		for _, flow := range pipeline.Flows() {
			if !slices.Contains(all, flow) {
				all = append(all, flow)
			}
		}
	}
	return b.keepUplinkFlows(ctx, all, out)
}

func (b *Bridge) keepUplinkFlows(ctx context.Context, want []openflow.Flow, out *keep.Outcome) error {
	conn, err := ovs.DialBridge(ctx, b.runDir, api.Uplink)
	if err != nil {
		return fmt.Errorf("waiting for bridge %s: %w", api.Uplink, err)
	}
	defer conn.Close()
	var held []openflow.Flow
	err = EachManaged(ctx, conn, func(flow openflow.Flow) { held = append(held, flow) })
	if err != nil {
		return err
	}
	var table ovs.FlowTable[string]
	table.Set(api.Uplink, want)
	sent, _, err := table.Sync(ctx, conn, held)
	if sent.Len() > 0 {
		out.Changed("changed %d flows of bridge %s", sent.Len(), api.Uplink)
	}
	return err
}
