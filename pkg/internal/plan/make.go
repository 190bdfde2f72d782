package plan

import (
	"fmt"
	"net/netip"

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
	p := Plan{Underlay: underlay, Subnets: subnets, Tunnel: f.Settings.Tunnel, Port: f.Settings.Port()}
	p.MTU = underlay.MTU - f.Settings.Encapsulation().Overhead(underlay.Address)
	if f.Settings.MTU != 0 {
		p.MTU = min(p.MTU, f.Settings.MTU)
	}
	var gateways []netip.Addr
	for _, subnet := range subnets {
		if isIPv6(subnet) && p.MTU < config.MinIPv6MTU {
			return Plan{}, fmt.Errorf("the subnet %s needs an MTU of at least %d, "+
				"but %s over %s with its MTU of %d, and the mtu setting, leave pods %d",
				subnet, config.MinIPv6MTU, p.Tunnel, underlay.Link, underlay.MTU, p.MTU)
		}
		gateways = append(gateways, flows.Gateway(subnet))
	}
	if err := f.Links.Obstacle(gateways, p.Port); err != nil {
		return Plan{}, err
	}
	p.Datapath, p.Uplink, err = f.chooseDatapath(underlay)
	if err != nil {
		return Plan{}, err
	}
	return p, nil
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
