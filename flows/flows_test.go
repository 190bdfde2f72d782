package flows

import (
	"flag"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	of "github.com/plait-net/plait/ovs/openflow"
)

var update = flag.Bool("update", false, "write the expected pipeline anew")

var (
	prefix   = netip.MustParsePrefix
	addr     = netip.MustParseAddr
	addrPort = netip.MustParseAddrPort
)

func example() []of.Flow {
	pods := []netip.Addr{addr("10.244.1.2"), addr("fd00:1::2")}
	holed := []ExceptBlock{{CIDR: prefix("::/0"), Except: []netip.Prefix{prefix("2001:db8::1/128")}}}
	policies := Policies{
		Isolated: [2][]netip.Addr{Ingress: pods, Egress: pods},
		Rules: []Rule{
			{ID: 1, Direction: Ingress, Pods: pods, Ports: []Ports{{TCP, 8080, 8082}}},
			{ID: 2, Direction: Ingress, Pods: pods, Blocks: []netip.Prefix{prefix("0.0.0.0/0")}, ExceptBlocks: holed},
			{ID: 3, Direction: Egress, Pods: pods, Blocks: []netip.Prefix{prefix("192.0.2.0/24")}, ExceptBlocks: holed},
		},
	}
	subnets := []netip.Prefix{prefix("10.244.1.0/24")}
	fenced := Frontend{Address: addrPort("192.0.2.80:80"), Sources: []netip.Prefix{prefix("10.0.0.0/8")}}
	service := Service{UID: "uid", Pools: []Pool{
		{Protocol: TCP, Frontends: []Frontend{{Address: addrPort("10.96.0.1:443")}}, Endpoints: endpoints(1)},
		{Protocol: SCTP, Frontends: []Frontend{{Address: addrPort("10.96.0.1:443")}}, Endpoints: endpoints(3)},
		{Protocol: TCP, Frontends: []Frontend{fenced}},
		{
			Protocol:  UDP,
			Frontends: []Frontend{{Address: addrPort("[fd00:96::a]:53")}},
			Endpoints: []netip.AddrPort{addrPort("[fd00:1::2]:53"), addrPort("[fd00:2::2]:53")},
			Affinity:  10800,
		},
	}}
	node := Node{Address: addr("192.0.2.11"), Subnets: subnets}
	return slices.Concat(
		service.Flows(),
		SlotFlows(3),
		Copies{Subnets: subnets, Drops: true, Ongoing: true, Connections: true, Noisy: []NoisySender{
			{Sender: Sender{Port: 3}, Meter: TopicDrop.OwnMeters()[0]},
			{Sender: Sender{Port: 2, Address: addr("fd00:2::2")}, Topic: TopicAudit, Meter: TopicAudit.OwnMeters()[0]},
		}}.Flows(),
		ServiceNode{Subnets: []netip.Prefix{prefix("10.244.1.0/24")}, Translating: true}.Flows(),
		ServiceNode{Subnets: []netip.Prefix{prefix("fd00:1::/64")}, Userspace: true}.Flows(),
		policies.Flows(),
		exampleTiers(),
		policies.Member(addr("10.244.2.2"), []*Rule{&policies.Rules[0], &policies.Rules[1], &policies.Rules[2]}),
		Node{addr("192.0.2.11"), []netip.Prefix{prefix("10.244.1.0/24"), prefix("fd00:1::/64")}, 1, 2}.Flows(),
		Pod{3, pods}.Flows(),
		WirePort{Node: node, Wire: WireTunnel + 1, Port: 4, Flannel: true}.Flows(),
		WirePort{Node: node, Wire: WireDirect, Port: 5, MAC: of.MAC{2, 0, 0, 0, 0, 0x11}}.Flows(),
		WirePort{Node: node, Wire: WireEncrypted, Port: 6}.Flows(),
		flowsOf(examplePaths),
		SizeLimit{Destination: prefix("10.244.3.0/24"), MTU: 1400, Userspace: true}.Flows(),
		Peer{prefix("10.244.2.0/24"), addr("192.0.2.12")}.Flows(),
		Peer{prefix("fd00:2::/64"), addr("192.0.2.12")}.Flows())
}

// The file makes each change to the pipeline, and to the cookies that later releases read, show in review.
func TestPipelineIsTheReviewedOne(t *testing.T) {
	const path = "testdata/pipeline.txt"
	all := example()
	slices.SortStableFunc(all, func(a, b of.Flow) int {
		return (int(a.Table)-int(b.Table))<<16 + int(b.Priority) - int(a.Priority)
	})
	var text strings.Builder
	for _, f := range all {
		text.WriteString(f.String() + "\n")
	}
	if *update {
		if err := os.WriteFile(path, []byte(text.String()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	want, err := os.ReadFile(path)
	if diff := cmp.Diff(string(want), text.String()); err != nil || diff != "" {
		t.Errorf("%v; if this is meant, run go test ./flows -update:\n%s", err, diff)
	}
}

func TestNoTwoFlowsShareAKeyAndEachTableHasADefault(t *testing.T) {
	seen, defaults := map[of.Key]bool{}, map[of.Table]bool{}
	for _, f := range example() {
		if seen[f.Key()] || KindOf(f.Cookie) == KindForeign {
			t.Errorf("%s repeats a key, or has no owner", f)
		}
		reason, counted := DropOf(f.Cookie)
		endsSilently := f.Instructions == of.Instructions{} && !OnlyCopies(f.Table, f.Cookie)
		if endsSilently || counted && f.Instructions != reason.instructions() {
			t.Errorf("%s drops without a reason, or has one and does not drop", f)
		}
		seen[f.Key()] = true
		defaults[f.Table] = defaults[f.Table] || f.Match == everything
	}
	for table, name := range Tables() {
		// Service only looks into Affinity, and goes on whatever it finds there.
		if !defaults[table] && table != tableAffinity {
			t.Errorf("%s has no default", name)
		}
	}
}

func TestPeerCostsTwoFlowsAndCanBeReadBackFromThem(t *testing.T) {
	for _, subnet := range []string{"10.244.2.0/24", "10.0.0.64/26", "fd00:2::/64"} {
		for _, address := range []string{"192.0.2.12", "2001:db8::12"} {
			peer := Peer{prefix(subnet), addr(address)}
			var read []Peer
			for _, f := range peer.Flows() {
				if p, ok := PeerOf(f); ok {
					read = append(read, p)
				}
			}
			if len(peer.Flows()) != 2 || !slices.Equal(read, []Peer{peer}) {
				t.Errorf("%v has the flows %v, which read back as %v", peer, peer.Flows(), read)
			}
		}
	}
}

func TestPeerFlowsTakeFewAllocations(t *testing.T) {
	peer := Peer{prefix("10.244.2.0/24"), addr("192.0.2.12")}
	if count := testing.AllocsPerRun(10, func() { peer.Flows() }); count > 6 {
		t.Errorf("they take %v", count)
	}
}
