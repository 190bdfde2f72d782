package plan

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
)

var (
	vxlan   = config.Encapsulation{Tunnel: config.VXLAN, Port: 4789}
	mac     = openflow.MAC{2, 0, 0, 0, 0, 1}
	address = netip.MustParseAddr("192.0.2.11")
	ipv4    = netip.MustParsePrefix("10.244.1.0/24")
	ipv6    = netip.MustParsePrefix("fd00:1::/64")
)

// oneLink is a host with a single link.
type oneLink host.Underlay

func (l oneLink) Underlay(_ string, own netip.Addr) (host.Underlay, error) {
	if own != l.Address {
		return host.Underlay{}, errors.New("no interface has it")
	}
	return host.Underlay(l), nil
}

func (oneLink) Obstacle([]netip.Addr, int) error { return nil }

func usualFacts() Facts {
	return Facts{
		Settings:       config.Settings{Tunnel: config.VXLAN, Datapath: config.AutoDatapath},
		Node:           &cluster.Node{Underlay: address, Addresses: []netip.Addr{address}, Subnets: []netip.Prefix{ipv4, ipv6}},
		Links:          oneLink{Address: address, Link: "eth0", MTU: 1500, MAC: mac},
		KernelDatapath: true,
		Tunnel:         vxlan,
		Tunnels:        Tunnels{vxlan},
		Goal:           vxlan,
		AllPeersIn:     func(netip.Prefix) bool { return true },
	}
}

func TestPlanFollowsFromTheFacts(t *testing.T) {
	usual := Plan{
		Underlay: host.Underlay{Address: address, Link: "eth0", MTU: 1500, MAC: mac},
		Subnets:  []netip.Prefix{ipv4, ipv6},
		MTU:      1450, Datapath: ovs.Kernel, LargestMTU: 1450, Tunnel: vxlan, Tunnels: Tunnels{vxlan},
	}
	down := errors.New("the database is down")
	for name, change := range map[string]func(*Facts, *Plan){
		"as usual":           func(*Facts, *Plan) {},
		"a lower MTU is set": func(f *Facts, p *Plan) { f.Settings.MTU, p.MTU, p.LargestMTU = 1400, 1400, 1400 },
		"encryption is on, under older pods": func(f *Facts, p *Plan) {
			f.Settings.Encryption, f.LargestPodMTU = config.WireGuard, 1450
			p.MTU = 1440
		},
		"encryption has failed": func(f *Facts, _ *Plan) { f.Settings.Encryption, f.EncryptionFailed = config.WireGuard, true },
		"all peers are direct":  func(f *Facts, p *Plan) { f.Settings.DirectRouting, p.MTU, p.LargestMTU = true, 1500, 1500 },
		"only some are": func(f *Facts, _ *Plan) {
			f.Settings.DirectRouting = true
			f.AllPeersIn = func(netip.Prefix) bool { return false }
		},
		"a higher one is not": func(f *Facts, _ *Plan) { f.Settings.MTU = 9000 },
		"the address is on a netdev bridge": func(f *Facts, p *Plan) {
			f.UserspacePorts = map[string]bool{"eth0": true}
			p.Datapath = ovs.Userspace
		},
		"an uplink is asked for": func(f *Facts, p *Plan) {
			f.Settings.UserspaceUplink = true
			p.Datapath, p.Uplink = ovs.Userspace, true
		},
		"the Node has no address":        func(f *Facts, _ *Plan) { f.Node.Addresses, f.FallbackAddress = nil, address },
		"only the bridge knows the node": func(f *Facts, _ *Plan) { f.Node, f.BridgeLabels = nil, usual.Labels() },
		"the switch restarts": func(f *Facts, _ *Plan) {
			f.Previous, f.DatabaseErr, f.KernelDatapath = usual, down, false
		},
	} {
		facts, want := usualFacts(), usual
		change(&facts, &want)
		if got, err := Make(facts); err != nil || !got.Equal(want) {
			t.Errorf("%s: the plan is %+v (%v), want %+v", name, got, err, want)
		}
	}
}

func TestPlanThatCannotWorkIsRefusedWithTheCause(t *testing.T) {
	for cause, change := range map[string]func(*Facts){
		"needs an MTU of at least 1280": func(f *Facts) { f.Settings.MTU = 1200 },
		"modprobe openvswitch":          func(f *Facts) { f.KernelDatapath = false },
		"cannot send tunnel packets":    func(f *Facts) { f.Settings.Datapath = ovs.Userspace },
		"to announce the underlay":      func(f *Facts) { f.Node.Underlay = address.Next() },
		"overlaps":                      func(f *Facts) { f.NodeErr = errors.New("its subnet overlaps another") },
		"the list of nodes": func(f *Facts) {
			f.Node, f.BridgeLabels = nil, map[string]string{labelAddress: "192.0.2.11"}
		},
	} {
		facts := usualFacts()
		change(&facts)
		if _, err := Make(facts); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("the error is %v, want one with %q", err, cause)
		}
	}
}
