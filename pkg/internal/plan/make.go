package plan

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// ErrNoNode means that neither the cluster nor the bridge has said what this node is.
var ErrNoNode = keep.Pending("waiting for the list of nodes")

// ErrUnannounced means that peers would drop what this node sends, because they know it by another address.
var ErrUnannounced = keep.Pending("waiting for the Node to announce the underlay address")

// Links is a snapshot of the host's links and addresses, as a host.Survey is.
type Links interface {
	Underlay(selector string, own netip.Addr) (host.Underlay, error)
	Obstacle(gateways []netip.Addr, port int) error
}

// Facts is all that a plan follows from.
type Facts struct {
	Settings config.Settings
	// Previous is the plan in force, if there is one.
	Previous Plan

	// Node is this node as the cluster has it, or nil until the list of nodes has arrived.
	Node *cluster.Node
	// NodeErr says why the cluster refuses it.
	NodeErr error

	// Tunnel and Tunnels become the plan's.
	Tunnel  config.Encapsulation
	Tunnels Tunnels
	// Goal is the tunnel that the node is moving to, or has.
	Goal config.Encapsulation
	// EncryptionFailed and DirectFailed are true if the host cannot do what the setting asks for.
	EncryptionFailed, DirectFailed bool
	// AllPeersIn reports whether a network holds every peer.
	AllPeersIn func(netip.Prefix) bool
	// LargestPodMTU is that of the running pods.
	LargestPodMTU int

	Links Links
	// FallbackAddress stands in for the address of a Node that has none.
	FallbackAddress netip.Addr
	// KernelDatapath is true if the kernel has the openvswitch module.
	KernelDatapath bool

	// DatabaseErr says why the rest is unknown.
	DatabaseErr error
	// BridgeLabels has the bridge's external_ids.
	BridgeLabels map[string]string
	// UserspacePorts has the ports of the netdev bridges that others have made.
	UserspacePorts map[string]bool
}

// Make returns the plan that follows from the facts.
func Make(f Facts) (Plan, error) {
	underlay, subnets, err := f.identity()
	if err != nil {
		return Plan{}, err
	}
	p := Plan{Underlay: underlay, Subnets: subnets, Tunnel: f.Tunnel, Tunnels: f.Tunnels}
	p.FlannelOverIPv6 = f.Settings.MigrateFrom == config.Flannel && slices.ContainsFunc(subnets, isIPv6)
	var datapathErr error
	p.Datapath, p.Uplink, datapathErr = f.chooseDatapath(underlay)
	p.MTU = underlay.MTU - f.overhead(p)
	if f.Settings.MTU != 0 {
		p.MTU = min(p.MTU, f.Settings.MTU)
	}
	p.LargestMTU = max(p.MTU, f.LargestPodMTU)
	var gateways []netip.Addr
	for _, subnet := range subnets {
		if isIPv6(subnet) && p.MTU < config.MinIPv6MTU {
			return Plan{}, fmt.Errorf("the subnet %s needs an MTU of at least %d, "+
				"but %s over %s with its MTU of %d, and the mtu setting, leave pods %d",
				subnet, config.MinIPv6MTU, f.Goal.Tunnel, underlay.Link, underlay.MTU, p.MTU)
		}
		gateways = append(gateways, flows.Gateway(subnet))
	}
	if err := f.Links.Obstacle(gateways, int(p.Tunnel.Port)); err != nil {
		return Plan{}, err
	}
	if datapathErr != nil {
		return Plan{}, datapathErr
	}
	return p, nil
}

// overhead returns that of the path which the settings ask for. New pods are made for it,
// and a peer that is reached by a narrower one meanwhile gets a size limit.
func (f Facts) overhead(p Plan) int {
	encrypts := f.Settings.Encryption == config.WireGuard && !f.EncryptionFailed && p.CannotEncrypt() == nil
	direct := f.Settings.DirectRouting && !f.DirectFailed && p.CannotRouteDirectly() == nil
	switch {
	case encrypts:
		return config.WireGuardOverhead(p.Underlay.Address)
	case direct && f.AllPeersIn(p.Underlay.Network):
		return 0
	}
	return f.Goal.Overhead(p.Underlay.Address)
}

// Underlay returns where the Node's tunnels should end, even while no plan can be made. It needs Node.
func (f Facts) Underlay() (host.Underlay, error) {
	own := f.FallbackAddress
	if len(f.Node.Addresses) > 0 {
		own = f.Node.Addresses[0]
	}
	return f.Links.Underlay(f.Settings.Underlay, own)
}

// identity returns this node's underlay and subnets, from the cluster if that is known.
func (f Facts) identity() (host.Underlay, []netip.Prefix, error) {
	if f.Node == nil {
		return f.rememberedIdentity()
	}
	if f.NodeErr != nil {
		return host.Underlay{}, nil, f.NodeErr
	}
	underlay, err := f.Underlay()
	if err == nil && f.Node.Underlay != underlay.Address {
		err = fmt.Errorf("%w %s", ErrUnannounced, underlay.Address)
	}
	return underlay, f.Node.Subnets, err
}

// rememberedIdentity takes them from the previous plan, or else from the bridge.
func (f Facts) rememberedIdentity() (host.Underlay, []netip.Prefix, error) {
	if f.Previous.Valid() {
		underlay, err := f.Links.Underlay("", f.Previous.Underlay.Address)
		return underlay, f.Previous.Subnets, err
	}
	if f.DatabaseErr != nil {
		return host.Underlay{}, nil, f.DatabaseErr
	}
	address, subnets, ok := recall(f.BridgeLabels)
	if !ok {
		return host.Underlay{}, nil, ErrNoNode
	}
	underlay, err := f.Links.Underlay("", address)
	return underlay, subnets, err
}

// chooseDatapath never returns one that cannot carry packets.
func (f Facts) chooseDatapath(underlay host.Underlay) (_ ovs.Datapath, uplink bool, _ error) {
	want := f.Settings.Datapath
	if f.previousDatapathFits() {
		return f.Previous.Datapath, f.Previous.Uplink, nil // a switch that is restarting must not change the choice
	}
	if f.DatabaseErr != nil {
		return "", false, f.DatabaseErr
	}
	const loadModule = `load the kernel's openvswitch module ` +
		`("modprobe openvswitch"; a host's own ovs-vswitchd must then restart)`
	useBridge := fmt.Sprintf("put the node's address %s on a netdev bridge (the userspaceUplink setting does that)",
		underlay.Address)
	onUserspace := f.UserspacePorts[underlay.Link]
	switch {
	case onUserspace && want == ovs.Kernel:
		return "", false, fmt.Errorf("datapath is system, but the node's address is on %s, a port of a netdev bridge",
			underlay.Link)
	case onUserspace:
		return ovs.Userspace, false, nil
	case f.Settings.UserspaceUplink:
		return ovs.Userspace, true, nil
	case want == ovs.Userspace:
		return "", false, fmt.Errorf("the netdev datapath cannot send tunnel packets yet: %s", useBridge)
	case f.KernelDatapath:
		return ovs.Kernel, false, nil
	case want == ovs.Kernel:
		return "", false, fmt.Errorf("the kernel has no OVS datapath: %s", loadModule)
	}
	return "", false, fmt.Errorf("no OVS datapath can carry packets: %s, or %s", loadModule, useBridge)
}

func (f Facts) previousDatapathFits() bool {
	allowed := f.Settings.Datapath == config.AutoDatapath || f.Settings.Datapath == f.Previous.Datapath
	uplinkAllowed := f.Settings.UserspaceUplink || !f.Previous.Uplink
	return f.Previous.Valid() && allowed && uplinkAllowed
}
