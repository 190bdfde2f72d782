package overlay

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/server"
	"github.com/plait-net/plait/pkg/internal/wireguard"
)

// encryption keeps the host's part of the encrypted wire. If that has never worked, the setting
// is refused. If it has, a failure stops the traffic, until it is repaired or the setting is turned off.
type encryption struct {
	*negotiation
	deps       feature.Deps
	source     *source
	device     *wireguard.Keeper
	wire       *host.WireKeeper
	reconciler *keep.Reconciler[encryptedWire]
	rotations  atomic.Int64

	// state is the device's, as of the last step.
	state wireguard.State
	// wasSending is true if an earlier agent has left flows that encrypt.
	wasSending bool
	// workedAt is the last step at which the reconciler had no error.
	workedAt time.Time
}

// encryptedWire is what that part follows from. The zero value removes it.
type encryptedWire struct {
	mtu         int
	subnets     []netip.Prefix
	viewVersion int
	rotations   int64
}

func newEncryption(deps feature.Deps, source *source, n *negotiation) *encryption {
	e := &encryption{negotiation: n, deps: deps, source: source, device: wireguard.NewKeeper(deps.Flags.StateDir)}
	e.reconciler = keep.NewReconciler(deps.Keep, "encryption", feature.CheckEvery, e.apply).UndoneByRestarts()
	e.wire = host.NewWireKeeper(deps.NFT, host.WireGuardTable, e.reconciler.Trigger)
	deps.Host.Subscribe(host.ChangedLinks, e.reconciler.Trigger)
	return e
}

// giveUpTime is how long the first attempts may fail, so that one passing error does not make peers fall back to plaintext.
const giveUpTime = 3 * time.Second

// hasEncrypted reports whether encryption has worked on this node.
func (e *encryption) hasEncrypted() bool { return e.wasSending || e.device.State().Key.Valid() }

// failed reports whether the node should do without encryption.
func (e *encryption) failed(now time.Time, settings config.Settings) bool {
	if failure(e.reconciler) == nil {
		e.workedAt = now
	}
	mustEncrypt := settings.Encryption == config.WireGuard && e.hasEncrypted()
	return !mustEncrypt && now.Sub(e.workedAt) >= giveUpTime
}

func (e *encryption) step(now time.Time, in *engine.Inputs, complete bool) {
	e.decide(now, conditions{
		asked:    in.Settings.Encryption == config.WireGuard,
		possible: e.obstacle(in) == nil,
		failed:   e.failed(now, in.Settings.Settings),
		complete: complete,
	})
	e.wasSending = e.wasSending && e.open

	before := e.state
	e.state = e.device.State()
	// Peers would go on using the sessions of the device that is lost.
	if before.Index != 0 && e.state.Index != before.Index {
		e.greetAll()
	}
}

// obstacle returns why the plan does not allow encryption. That never ends it on a node that is encrypting.
func (e *encryption) obstacle(in *engine.Inputs) error {
	if e.hasEncrypted() {
		return nil
	}
	return in.Plan.CannotEncrypt()
}

func (e *encryption) want(in *engine.Inputs) {
	var want encryptedWire
	if underlay := in.Plan.Underlay; e.open {
		want = encryptedWire{
			mtu:         underlay.MTU - config.WireGuardOverhead(underlay.Address),
			subnets:     in.Plan.Subnets,
			viewVersion: in.ClusterVersion,
			rotations:   e.rotations.Load(),
		}
	}
	e.reconciler.Want(want)
}

func (e *encryption) apply(_ context.Context, want encryptedWire, out *keep.Outcome) error {
	if want.mtu == 0 {
		e.exchange.Close()
		if err := e.wire.Remove(out); err != nil {
			return err
		}
		return e.device.Remove(out)
	}
	// Nothing announces a change of the device's keys or peers.
	e.reconciler.TriggerAfter(feature.PollEvery)
	before := e.device.State()
	connect := func() error {
		wire := host.Wire{Port: api.Encrypted, Link: api.WireGuard, Subnets: want.subnets, Root: e.deps.Flags.HostRoot}
		if err := e.wire.Keep(wire, out); err != nil {
			return err
		}
		return e.exchange.Open(api.WireGuard)
	}
	peers, version := keyedPeers(e.source.view)
	if version != want.viewVersion {
		return keep.ErrStale
	}
	err := e.device.Keep(wireguard.Device{MTU: want.mtu, Peers: peers, Complete: version != 0}, connect, out)
	if e.device.State() != before {
		e.deps.Engine.Wake()
	}
	return err
}

// keyedPeers returns the oldest first, so that no node takes over another's key.
func keyedPeers(view *cluster.View) (peers []wireguard.Peer, version int) {
	nodes, version := view.PeersAt()
	nodes = slices.DeleteFunc(nodes, func(n *cluster.Node) bool { return !n.Offered().Key.Valid() })
	slices.SortFunc(nodes, cluster.ByAge)
	for _, n := range nodes {
		peers = append(peers, wireguard.Peer{Key: n.Offer.Key, Address: n.Underlay, Subnets: n.Subnets})
	}
	return peers, version
}

// refusal returns why the setting is not in force, or nil.
func (e *encryption) refusal(in *engine.Inputs) error {
	if in.Settings.Encryption != config.WireGuard || !in.Plan.Valid() || e.usable {
		return nil
	}
	if err := e.obstacle(in); err != nil {
		return err
	}
	return failure(e.reconciler)
}

func (e *encryption) report(in *engine.Inputs, result engine.Result, report *engine.Report) {
	switch err := e.refusal(in); {
	case err != nil:
		report.Warn("SettingsRefused", fmt.Sprintf("encryption is refused, and this node's traffic is not encrypted: %v", err))
	case e.wants && !e.hasEncrypted() && failure(e.reconciler) != nil:
		report.Converging = true // it will soon work or be refused
	case e.wants:
		report.Require(e.reconciler)
	default:
		report.Mention(result, e.reconciler)
	}
}

// rotate serves POST /v1/rotate-key. Peers cannot reach the node between the change and its announcement.
func (e *encryption) rotate(r *http.Request) (api.Key, error) {
	const patience = 10 * time.Second
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	state := e.deps.Engine.Await(ctx, func(state *engine.State) bool { return state.Converged })
	switch {
	case state.Settings.Encryption != config.WireGuard || !e.device.State().Key.Valid():
		return api.Key{}, server.Errorf(api.CodeInvalid, "this node does not encrypt, so it has no key")
	case !state.Converged:
		return api.Key{}, server.Errorf(api.CodeUnavailable, "the agent is not ready, and could not announce a new key")
	case e.source.trouble() != nil:
		return api.Key{}, server.Errorf(api.CodeUnavailable, "peers might not learn a new key: %v", e.source.trouble())
	}
	key, err := e.device.Rotate()
	if err != nil {
		return api.Key{}, server.Errorf(api.CodeStorage, "%v", err)
	}
	e.rotations.Add(1)
	e.deps.Engine.Wake()
	e.deps.Engine.Await(ctx, func(*engine.State) bool { return e.device.State().Key == key })
	if e.device.State().Key != key {
		return api.Key{}, server.Errorf(api.CodeUnavailable, "the new key %s is saved, but the device does not have it yet", key)
	}
	return api.Key{PublicKey: key.String()}, nil
}
