package e2e

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/flows"
	of "github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// bareBridge returns a node without an agent, and a connection to an empty bridge on it.
func bareBridge(t *testing.T) (*lab.Node, *of.Conn) {
	t.Helper()
	t.Parallel()
	n := lab.New(t, lab.Spec{}).AddNode("east")
	datapath := map[bool]string{true: "system", false: "netdev"}[lab.KernelDatapath()]
	n.Vsctl("add-br plait0 -- set bridge plait0 fail_mode=secure datapath_type=%s", datapath)
	conn, err := n.OpenFlow(api.Bridge)
	lab.Must(t, err)
	t.Cleanup(conn.Close)
	for id, meter := range flows.CopyMeters() {
		lab.Must(t, conn.AddMeter(lab.Context(t), id, meter))
	}
	return n, conn
}

func everyShape(underlay netip.Addr) []of.Flow {
	subnets := []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24"), netip.MustParsePrefix("fd00:1::/64")}
	pods := []netip.Addr{netip.MustParseAddr("10.244.1.2"), netip.MustParseAddr("fd00:1::2")}
	holed := []flows.ExceptBlock{{CIDR: netip.MustParsePrefix("::/0"), Except: subnets[1:]}, {CIDR: subnets[0]}}
	policies := flows.Policies{Isolated: [2][]netip.Addr{pods, pods}, Rules: []flows.Rule{
		{ID: 7, Pods: pods, Blocks: subnets, Ports: []flows.Ports{
			{Protocol: flows.TCP, First: 80, Last: 99}, {Protocol: flows.UDP, Last: 65535},
		}},
		{ID: 1 << 31, Pods: pods, Blocks: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), subnets[0]}},
		{ID: 8, Pods: pods, ExceptBlocks: holed},
		{ID: 9, Direction: flows.Egress, Pods: pods, ExceptBlocks: holed, Ports: []flows.Ports{
			{Protocol: flows.SCTP, First: 5, Last: 5}, {Protocol: flows.UDP, First: 53, Last: 53},
		}},
	}}
	return slices.Concat(
		serviceShapes(pods), flows.SlotFlows(3),
		flows.Copies{Subnets: subnets, Drops: true, Ongoing: true, Connections: true, Noisy: []flows.NoisySender{
			{Sender: flows.Sender{Port: 3}, Meter: flows.TopicDrop.OwnMeters()[0]},
			{Sender: flows.Sender{Port: 2, Address: underlay}, Meter: flows.TopicDrop.OwnMeters()[1]},
		}}.Flows(),
		flows.ServiceNode{Subnets: subnets, Userspace: underlay.Is4(), Translating: true}.Flows(),
		policies.Flows(), policies.Member(underlay, []*flows.Rule{&policies.Rules[0], &policies.Rules[1], &policies.Rules[2]}),
		flows.Node{Address: underlay, Subnets: subnets, GatewayPort: 1, TunnelPort: 2}.Flows(),
		flows.SizeLimit{Destination: netip.MustParsePrefix("10.244.2.0/24"), MTU: 1400, Userspace: true}.Flows(),
		flows.Uplink{Port: 9, MAC: flows.GatewayMAC(), Address: underlay, TunnelPort: 4789}.Flows(),
		flows.Pod{Port: 3, Addresses: []netip.Addr{netip.MustParseAddr("10.244.1.2"), netip.MustParseAddr("fd00:1::2")}}.Flows(),
		flows.Peer{Subnet: netip.MustParsePrefix("10.244.2.64/26"), Address: underlay.Next()}.Flows(),
		flows.Peer{Subnet: netip.MustParsePrefix("fd00:2::/60"), Address: underlay.Next()}.Flows())
}

func serviceShapes(pods []netip.Addr) []of.Flow {
	service := flows.Service{UID: "uid"}
	for _, pod := range pods {
		for _, protocol := range []flows.Protocol{flows.TCP, flows.UDP, flows.SCTP} {
			for _, size := range []uint16{0, 1, 3, 33} {
				pool := flows.Pool{Protocol: protocol, Affinity: size % 3, Frontends: []flows.Frontend{
					{Address: netip.AddrPortFrom(pod.Next(), 100+size)},
					{Address: netip.AddrPortFrom(pod.Next(), 200+size), Sources: []netip.Prefix{netip.PrefixFrom(pod, 9)}},
				}}
				for port := range size {
					pool.Endpoints = append(pool.Endpoints, netip.AddrPortFrom(pod, 1+port))
				}
				service.Pools = append(service.Pools, pool)
			}
		}
	}
	return service.Flows()
}

func TestOVSReadsEveryFlowShapeAsItIsMeant(t *testing.T) {
	n, conn := bareBridge(t)
	for _, underlay := range []string{"192.0.2.11", "2001:db8::11"} {
		meant := everyShape(netip.MustParseAddr(underlay))
		var text []string
		for _, f := range meant {
			text = append(text, f.String())
		}
		_, err := n.Feed(strings.Join(text, "\n"), "ovs-ofctl", "-O", "OpenFlow13", "add-flows", api.Bridge, "-")
		lab.Must(t, err)
		fromText := n.AllFlows()
		n.Ofctl("del-flows")

		lab.Must(t, conn.Commit(lab.Context(t), of.Changes{Add: meant}))
		if diff := cmp.Diff(fromText, n.AllFlows()); diff != "" || len(fromText) != len(meant) {
			t.Errorf("OVS reads our text and our bytes differently (-text +bytes):\n%s", diff)
		}
		for _, e := range n.Entries() {
			if !slices.Contains(meant, e.Flow) {
				t.Errorf("the dump has %s, which is not byte for byte what was sent", e)
			}
		}
		lab.Must(t, conn.Commit(lab.Context(t), of.Changes{Delete: meant}))
		if left := n.Entries(); len(left) > 0 {
			t.Errorf("deleting left %v", left)
		}
	}
}

func TestBundleWithARejectedFlowChangesNothingAndNamesIt(t *testing.T) {
	n, conn := bareBridge(t)
	good := everyShape(netip.MustParseAddr("192.0.2.11"))
	lab.Must(t, conn.Commit(lab.Context(t), of.Changes{Add: good[:5]}))
	before := n.AllFlows()
	n.Vsctl("-- --id=@t create Flow_Table flow_limit=0 -- set bridge plait0 flow_tables:99=@t")
	for want, bad := range map[string]of.Flow{
		// OVS refuses the first when it is added to the bundle, and the second only at the commit.
		"prerequisite":      {Table: 7, Match: of.Where(of.IPv4Dst.Addr(netip.MustParseAddr("10.9.9.9")))},
		"the table is full": {Table: 99, Priority: 5},
	} {
		mixed := slices.Concat(good[5:20], []of.Flow{bad}, good[20:])
		err := conn.Commit(lab.Context(t), of.Changes{Delete: good[:1], Add: mixed})
		mustFail(t, err, bad.String(), want)
		if diff := cmp.Diff(before, n.AllFlows()); diff != "" || !errors.As(err, new(of.Error)) {
			t.Errorf("after %v, the switch differs:\n%s", err, diff)
		}
	}
	lab.Must(t, conn.Commit(lab.Context(t), of.Changes{Add: good}))
}
