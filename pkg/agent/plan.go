package agent

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"strings"

	"go.uber.org/zap"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
)

// plan is this node's place in the overlay.
type plan struct {
	underlay host.Underlay
	subnets  []netip.Prefix
	mtu      int
	datapath ovs.Datapath
	// uplink is true if the agent must put the underlay's link on a userspace bridge.
	uplink bool
	tunnel config.Tunnel
	port   int
}

func (p plan) valid() bool { return len(p.subnets) > 0 }

// The bridge's external_ids, from which an agent recalls its node while the
// cluster is out of reach. Later releases read them.
const (
	labelAddress = "plait-address"
	labelSubnets = "plait-subnets"
)

func (p plan) labels() map[string]string {
	subnets := make([]string, len(p.subnets))
	for i, subnet := range p.subnets {
		subnets[i] = subnet.String()
	}
	return map[string]string{labelAddress: p.underlay.Address.String(), labelSubnets: strings.Join(subnets, ",")}
}

func recall(labels map[string]string) (address netip.Addr, subnets []netip.Prefix, ok bool) {
	address, err := netip.ParseAddr(labels[labelAddress])
	for text := range strings.SplitSeq(labels[labelSubnets], ",") {
		subnet, failure := netip.ParsePrefix(text)
		subnets, err = append(subnets, subnet), errors.Join(err, failure)
	}
	return address, subnets, err == nil && len(subnets) <= 2
}

var errNotLoaded = errors.New("waiting for the list of nodes")

// replan keeps the last plan if it cannot make a new one: a working network is left alone.
func (l *loop) replan() {
	var next plan
	var err error
	if l.todo&dirtyLinks != 0 {
		var survey host.Survey
		if survey, err = host.TakeSurvey(); err == nil {
			if l.survey = survey; l.kube != nil {
				l.kube.Prune(survey.HasAddress)
			}
		}
	}
	if err == nil {
		next, err = l.makePlan()
	}
	if l.planErr = err; err != nil {
		l.postpone(dirtyLinks, retryEvery)
		return
	}
	if !reflect.DeepEqual(next, l.plan) {
		l.plan = next
		l.todo |= dirtyDatabase
		l.log.Info("planned the node", zap.Stringer("address", next.underlay.Address), zap.String("uplink", next.underlay.Link),
			zap.Stringers("subnets", next.subnets), zap.String("tunnel", string(next.tunnel)), zap.Int("mtu", next.mtu),
			zap.String("datapath", string(next.datapath)))
	}
}

func (l *loop) makePlan() (p plan, err error) {
	if !l.config.Usable {
		return p, l.config.Refused
	}
	p.tunnel, p.port = l.config.Tunnel, l.config.Port()
	if p.underlay, p.subnets, err = l.identity(); err != nil {
		return p, err
	}
	if p.mtu = p.underlay.MTU - l.config.Overhead(p.underlay.Address); l.config.MTU != 0 {
		p.mtu = min(p.mtu, l.config.MTU)
	}
	var gateways []netip.Addr
	for _, subnet := range p.subnets {
		if gateways = append(gateways, flows.Gateway(subnet)); subnet.Addr().Is6() && p.mtu < config.MinIPv6MTU {
			return p, fmt.Errorf("the subnet %s needs an MTU of at least %d, but %s over %s with its MTU of %d, and the mtu setting, leave pods %d",
				subnet, config.MinIPv6MTU, p.tunnel, p.underlay.Link, p.underlay.MTU, p.mtu)
		}
	}
	if err := l.survey.Obstacle(gateways, p.port); err != nil {
		return p, err
	}
	p.datapath, p.uplink, err = l.chooseDatapath(p.underlay)
	return p, err
}

// identity returns this node's underlay and subnets: from the cluster, or else
// as the bridge remembers them.
func (l *loop) identity() (host.Underlay, []netip.Prefix, error) {
	if !l.peers.loaded {
		if l.plan.valid() {
			underlay, err := l.survey.Underlay("", l.plan.underlay.Address)
			return underlay, l.plan.subnets, err
		}
		db, err := l.database.get()
		if err != nil {
			return host.Underlay{}, nil, err
		}
		bridge, _ := db.Bridge(api.Bridge)
		address, subnets, ok := recall(bridge.Labels)
		if !ok {
			return host.Underlay{}, nil, errNotLoaded
		}
		underlay, err := l.survey.Underlay("", address)
		return underlay, subnets, err
	}
	self, problem := l.view.Self()
	var own netip.Addr
	// An external cloud provider gives the Node its addresses, and may need the pod network to start.
	l.guessedUnderlay = len(self.Addresses) == 0 && l.kube != nil
	if len(self.Addresses) > 0 {
		own = self.Addresses[0]
	} else if l.guessedUnderlay {
		own = host.DefaultRouteSource()
	}
	underlay, err := l.survey.Underlay(l.config.Underlay, own)
	l.underlay = underlay.Address
	switch {
	case problem != nil:
		err = problem
	case err == nil && self.Underlay != underlay.Address:
		// Peers would drop what we send from an address that they do not know yet.
		_, trouble := l.duties.node.State()
		err = errors.Join(fmt.Errorf("waiting for the Node to announce the underlay address %s", underlay.Address), trouble)
	}
	return underlay, self.Subnets, err
}

// chooseDatapath never returns one that cannot carry packets.
func (l *loop) chooseDatapath(underlay host.Underlay) (_ ovs.Datapath, uplink bool, _ error) {
	want := l.config.Datapath
	if l.plan.valid() && (want == config.AutoDatapath || want == l.plan.datapath) && (l.config.UserspaceUplink || !l.plan.uplink) {
		return l.plan.datapath, l.plan.uplink, nil // a switch that is restarting must not change the choice
	}
	db, err := l.database.get()
	if err != nil {
		return "", false, err
	}
	onUserspace := false
	for name, datapath := range db.Switch().Bridges {
		bridge, _ := db.Bridge(name)
		_, has := bridge.Ports[underlay.Link]
		onUserspace = onUserspace || has && name != api.Uplink && datapath == ovs.Userspace
	}
	const module = `load the kernel's openvswitch module ("modprobe openvswitch"; a host's own ovs-vswitchd must then restart)`
	bridge := fmt.Sprintf("put the node's address %s on a netdev bridge (the userspaceUplink setting does that)", underlay.Address)
	switch {
	case onUserspace && want == ovs.Kernel:
		return "", false, fmt.Errorf("datapath is system, but the node's address is on %s, a port of a netdev bridge", underlay.Link)
	case onUserspace || l.config.UserspaceUplink:
		return ovs.Userspace, !onUserspace, nil
	case want == ovs.Userspace:
		return "", false, fmt.Errorf("the netdev datapath cannot send tunnel packets yet: %s", bridge)
	case host.HasKernelDatapath():
		return ovs.Kernel, false, nil
	case want == ovs.Kernel:
		return "", false, fmt.Errorf("the kernel has no OVS datapath: %s", module)
	}
	return "", false, fmt.Errorf("no OVS datapath can carry packets: %s, or %s", module, bridge)
}

func (p plan) node(ports map[string]ovs.PortState) flows.Node {
	return flows.Node{Address: p.underlay.Address, Subnets: p.subnets, GatewayPort: ports[api.Gateway].Number, TunnelPort: ports[api.Tunnel].Number}
}
