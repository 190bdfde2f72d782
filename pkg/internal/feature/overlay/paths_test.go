package overlay

import (
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
	"github.com/plait-net/plait/pkg/internal/hello"
)

// encrypting is node-1 with the encrypted wire, and with no socket on it. Peers say only what a test has them say.
type encrypting struct {
	onlyPeers
	asked atomic.Bool

	t    *testing.T
	rig  *enginetest.Rig
	view *cluster.View
}

func (e *encrypting) Step(in *engine.Inputs, wants *engine.Wants) {
	complete := e.loaded() && !e.paths.hasFound
	e.paths.encrypted.decide(time.Now(), conditions{asked: e.asked.Load(), possible: true, complete: complete})
	e.onlyPeers.Step(in, wants)
}

// The states of the path to node-2.
var (
	toNode2  = flows.Peer{Subnet: node(2).Subnets[0], Address: node(2).Underlay}
	plain    = flows.Path{Peer: toNode2}
	admitted = flows.Path{Peer: toNode2, AdmitsEncrypted: true}
	sent     = flows.Path{Peer: toNode2, AdmitsEncrypted: true, Wire: flows.WireEncrypted}
	sealed   = flows.Path{Peer: toNode2, AdmitsEncrypted: true, Wire: flows.WireEncrypted, RefusesTunnels: true}
)

func startEncrypting(t *testing.T, asked bool, found ...flows.Path) *encrypting {
	rig := enginetest.NewRig()
	rig.Switch.Change(func(m *enginetest.Model) {
		for _, path := range found {
			held := path.Flows()
			if path.Wire == flows.WireEncrypted {
				held = append(held, flows.SizeLimit{Destination: path.Subnet, MTU: 1440}.Flows()...)
			}
			for _, flow := range held {
				m.Flows[flow.Key()] = flow
			}
		}
	})
	deps := rig.FeatureDeps(&config.Flags{NodeName: "node-1"})
	source := newSource(deps)
	e := &encrypting{t: t, rig: rig, view: source.view}
	e.asked.Store(asked)
	e.onlyPeers = onlyPeers{newPeers(deps, source), newPaths(source.view, false, rig.Wake)}
	rig.Start(t, e)
	return e
}

func keyless(i byte) cluster.Node {
	n := node(i)
	n.Tunnel = vxlan.String()
	return n
}

func keyed(i, key byte) cluster.Node {
	n := keyless(i)
	n.Offer = &cluster.Offer{Key: cluster.Key{key}}
	return n
}

// list gives the agent a cluster with these peers.
func (e *encrypting) list(peers ...cluster.Node) {
	e.view.Replace(append(peers, node(1)))
	e.wait(batchEvery)
}

// wait moves the bubble's clock on, and has the agent take a step.
func (e *encrypting) wait(d time.Duration) {
	synctest.Wait()
	time.Sleep(d)
	e.rig.Wake()
	synctest.Wait()
}

// hear has the agent of node-2 say that it wants encryption, and is at a stage.
func (e *encrypting) hear(stage hello.Stage) {
	n := e.paths.encrypted
	p := n.pair(toNode2.Subnet)
	p.hear(time.Now(), n.stance, hello.Message{Wants: true, Stage: stage, Epoch: 1, Echo: n.epoch})
	n.busy[hello.Address(p.subnet)] = p
	e.wait(0)
}

func (e *encrypting) mustHold(when string, want ...flows.Path) {
	e.t.Helper()
	if have := flows.PathsOf(slices.Collect(maps.Values(e.rig.Switch.Model().Flows))); !slices.Equal(have, want) {
		e.t.Errorf("%s, the switch holds %+v, want %+v", when, have, want)
	}
}

// mustNeverHaveAdded looks at all bundles, since a path that is in plaintext for a moment leaks too.
func (e *encrypting) mustNeverHaveAdded(path flows.Path) {
	e.t.Helper()
	for _, bundle := range e.rig.Switch.Model().Bundles {
		for _, flow := range path.Flows() {
			if slices.Contains(bundle.Add, flow) {
				e.t.Errorf("a bundle added %s", flow)
			}
		}
	}
}

func TestNewPeerGetsNoPlaintextUnlessItIsKnownToHaveNoKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := startEncrypting(t, true)
		e.list()
		e.list(keyed(2, 2))
		e.mustHold("when a peer has joined with a key", sealed)
		e.list()
		e.mustHold("when it has left")

		e.list(node(2))
		e.wait(time.Hour)
		e.mustHold("while a new peer announces nothing", sealed)
		e.list(keyed(2, 2))
		e.mustHold("when it has announced a key", sealed)
		e.list(keyed(2, 3))
		e.mustHold("when it has another key", sealed)
		e.mustNeverHaveAdded(plain)

		e.list(keyless(2))
		e.mustHold("when it announces itself without a key", plain)
	})
}

func TestPeerThatWasPlainIsSealedOnlyAsFastAsItAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := startEncrypting(t, false)
		e.list(keyed(2, 2))
		e.mustHold("with encryption off", plain)
		e.asked.Store(true)
		e.wait(time.Hour)
		e.mustHold("while the peer does not answer", admitted)
		e.hear(hello.Admitting)
		e.wait(time.Hour)
		e.mustHold("while it still sends plaintext", sent)
		e.hear(hello.Sending)
		e.wait(drainTime)
		e.mustHold("when it encrypts", sealed)
	})
}

func TestPeerThatGainsAKeyKeepsItsPlaintextUntilItAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := startEncrypting(t, true)
		e.list(keyless(2))
		e.mustHold("without a key", plain)
		e.list(keyed(2, 2))
		e.mustHold("with a key", admitted)
	})
}

func TestRestartGoesOnEncryptingWhateverTheSetting(t *testing.T) {
	for _, asked := range []bool{true, false} {
		for _, found := range []flows.Path{admitted, sent, sealed} {
			synctest.Test(t, func(t *testing.T) {
				e := startEncrypting(t, asked, found)
				e.wait(time.Hour)
				e.list(keyed(2, 2))
				e.wait(time.Hour)
				if found == sealed && !asked {
					e.mustHold("after a restart with the setting off", sent)
					return
				}
				e.mustHold("after a restart", found)
				if bundles := e.rig.Switch.Model().Bundles; len(bundles) > 0 {
					t.Errorf("with %+v found and encryption %t, the agent sent %v", found, asked, bundles)
				}
			})
		}
	}
}

func TestRestartSealsOnlyThePeersThatJoinedMeanwhile(t *testing.T) {
	for _, c := range []struct {
		found []flows.Path
		peer  cluster.Node
		want  flows.Path
	}{
		{nil, keyed(2, 2), sealed},
		{nil, node(2), sealed},
		{[]flows.Path{sealed}, node(2), sealed},
		{[]flows.Path{plain}, keyed(2, 2), admitted},
		{[]flows.Path{plain}, node(2), plain},
	} {
		synctest.Test(t, func(t *testing.T) {
			e := startEncrypting(t, true, c.found...)
			e.list(c.peer)
			e.mustHold("after a restart", c.want)
		})
	}
}

func TestSwitchThatLosesItsFlowsGetsNoPlaintextPath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := startEncrypting(t, true)
		e.list(keyed(2, 2))
		e.rig.Change((*enginetest.Model).Restart)
		e.wait(time.Minute)
		e.mustHold("after the switch's restart", sealed)
		e.mustNeverHaveAdded(plain)
	})
}

func TestSubnetThatPassesToAnotherNodeDoesNotInheritPlaintext(t *testing.T) {
	for _, heir := range []cluster.Node{keyed(3, 3), node(3)} {
		for _, first := range []cluster.Node{keyless(2), keyed(2, 2)} {
			synctest.Test(t, func(t *testing.T) {
				e := startEncrypting(t, true, plain)
				e.list(first)
				heir.Subnets = []netip.Prefix{toNode2.Subnet}
				e.list(heir)
				want := sealed
				want.Address = heir.Underlay
				e.mustHold("when the subnet has passed on", want)
			})
		}
	}
}

func TestSubnetThatPassesOnDuringARestartDoesNotInheritPlaintext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := startEncrypting(t, true, plain)
		heir := node(3)
		heir.Subnets = []netip.Prefix{toNode2.Subnet}
		e.list(heir)
		want := sealed
		want.Address = heir.Underlay
		e.mustHold("when the subnet has passed on", want)
	})
}
