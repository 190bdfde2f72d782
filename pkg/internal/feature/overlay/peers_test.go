package overlay

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
)

// onlyPeers is the feature without its plan and its work in the host.
type onlyPeers struct {
	*peers
	paths *paths
}

func (onlyPeers) Run(context.Context) error { return nil }

func (f onlyPeers) Adopt(_ *engine.Inputs, found []openflow.Flow, _ *engine.Wants) {
	f.paths.adopt(found, f.loaded())
}

func (f onlyPeers) Step(in *engine.Inputs, wants *engine.Wants) {
	in.Plan = enginetest.Plan
	in.Settings = config.State{Usable: true, Settings: config.Settings{WidestIPv4: 16}}
	routes := f.step(in)
	f.paths.follow(in, Self{Underlay: in.Plan.Underlay}, cluster.Tunnels{})
	if f.loaded() {
		f.paths.step(time.Now(), routes, wants)
	} else {
		f.paths.standIn(wants)
	}
}

func (f onlyPeers) Report(*engine.Inputs, engine.Result) engine.Report {
	return engine.Report{WakeAfter: f.wakeAfter()}
}

func node(i byte) cluster.Node {
	return cluster.Node{
		Name:     fmt.Sprint("node-", i),
		Underlay: netip.AddrFrom4([4]byte{192, 0, 2, i}),
		Subnets:  []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 244, i, 0}), 24)},
	}
}

// start runs node-1, on a switch that has the flows of some peers.
func start(t *testing.T, found ...byte) (*enginetest.Rig, *cluster.View) {
	rig := enginetest.NewRig()
	rig.Switch.Change(func(m *enginetest.Model) {
		for _, i := range found {
			for _, flow := range (flows.Peer{Subnet: node(i).Subnets[0], Address: node(i).Underlay}).Flows() {
				m.Flows[flow.Key()] = flow
			}
		}
	})
	deps := rig.FeatureDeps(&config.Flags{NodeName: "node-1"})
	source := newSource(deps)
	rig.Start(t, onlyPeers{newPeers(deps, source), newPaths(source.view, true, rig.Wake)})
	return rig, source.view
}

func mustRoute(t *testing.T, rig *enginetest.Rig, bundles int, want ...byte) {
	t.Helper()
	synctest.Wait()
	m := rig.Switch.Model()
	var have []byte
	for _, flow := range m.Flows {
		if peer, ok := flows.PeerOf(flow); ok {
			have = append(have, peer.Address.As4()[3])
		}
	}
	slices.Sort(have)
	if !slices.Equal(have, want) || len(m.Bundles) != bundles {
		t.Errorf("after %d bundles the peers are %v, want %v after %d", len(m.Bundles), have, want, bundles)
	}
}

func TestPeersThatWereFoundStandInUntilTheWholeListArrives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rig, view := start(t, 2, 3)
		view.Put(node(4))
		mustRoute(t, rig, 0, 2, 3)
		view.Replace([]cluster.Node{node(1), node(3), node(4)})
		mustRoute(t, rig, 1, 3, 4)
	})
}

func TestFirstJoinIsCommittedAtOnceAndThoseRightAfterItShareABundle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rig, view := start(t)
		view.Replace([]cluster.Node{node(1), node(2)})
		mustRoute(t, rig, 1, 2)
		for i := range byte(3) {
			view.Put(node(3 + i))
			time.Sleep(batchEvery / 5)
		}
		mustRoute(t, rig, 1, 2)
		time.Sleep(2 * batchEvery / 5)
		mustRoute(t, rig, 2, 2, 3, 4, 5)
	})
}
