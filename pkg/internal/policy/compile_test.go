package policy

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
)

// follower applies a store's updates, as the agent does. Whether they are the right
// ones is for the lab to judge, with a real switch.
type follower struct {
	*Store
	rules, blocks, ports []openflow.Flow
	flows                map[netip.Addr][]openflow.Flow
	parts                map[Part][]openflow.Flow
	host                 flows.Policies
	hostVersion          int
}

func follow(from *Store) *follower {
	f := &follower{Store: NewStore(func() {}), flows: map[netip.Addr][]openflow.Flow{}, parts: map[Part][]openflow.Flow{}}
	f.Policies().Replace(slices.Collect(maps.Values(from.policies.objects)))
	f.ClusterPolicies().Replace(slices.Collect(maps.Values(from.clusterPolicies.objects)))
	f.Nodes().Replace(slices.Collect(maps.Values(from.nodes.objects)))
	f.Namespaces().Replace(slices.Collect(maps.Values(from.namespaces.objects)))
	f.OwnPods().Replace(slices.Collect(maps.Values(from.own.objects)))
	f.AllPods().Replace(slices.Collect(maps.Values(from.all.objects)))
	return f
}

func (f *follower) compile(t *testing.T, node Node) Update {
	t.Helper()
	u, err := f.Compile(node)
	if err != nil {
		t.Fatal(err)
	}
	if u.Changed {
		f.rules = u.Policies.RuleFlows()
	}
	if u.PortsChanged {
		f.ports = u.Policies.PortFlows()
	}
	if u.BlocksChanged {
		f.blocks = u.Policies.BlockFlows()
	}
	for _, m := range u.Members {
		maps.Insert(f.flows, u.Policies.Members(m.Addresses, m.Rules))
	}
	maps.Copy(f.parts, u.Tiers.Flows)
	if u.HostVersion != f.hostVersion {
		f.host, f.hostVersion = f.ForHost()
	}
	return u
}

func rulesByMember(u Update) map[netip.Addr][]*flows.Rule {
	rules := map[netip.Addr][]*flows.Rule{}
	for _, m := range u.Members {
		for _, addr := range m.Addresses {
			rules[addr] = m.Rules
		}
	}
	return rules
}

func (f *follower) all() []openflow.Flow {
	return slices.Concat(append(slices.Collect(maps.Values(f.flows)), f.rules, f.blocks, f.ports)...)
}

func (f *follower) lines() (lines []string) {
	for _, flow := range f.all() {
		lines = append(lines, flow.String())
	}
	for _, r := range f.host.Rules {
		lines = append(lines, fmt.Sprint(r.ID, r.Pods, r.Ports, slices.SortedFunc(slices.Values(r.Blocks), netip.Prefix.Compare)))
	}
	return slices.Sorted(slices.Values(lines))
}

func parse(t *testing.T, namespace, name string, generation int, spec string) *Policy {
	t.Helper()
	var o networkingv1.NetworkPolicy
	if err := yaml.UnmarshalStrict([]byte(spec), &o.Spec); err != nil {
		t.Fatal(err)
	}
	return decode(t, namespace, name, generation, o.Spec)
}

func decode(t *testing.T, namespace, name string, generation int, spec networkingv1.NetworkPolicySpec) *Policy {
	t.Helper()
	encoded, err := spec.Marshal()
	if err != nil {
		t.Fatal(err)
	}
	return Decode(namespace, name, fmt.Sprint(generation), encoded)
}

var subnets = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/24")}

func TestHistoryLeavesNoTrace(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	rule := func(word string) string {
		peer := func() string {
			pods := "podSelector: " + pick("{}", "{matchLabels: {k: a}}")
			namespaces := "namespaceSelector: " + pick("{}", "{matchLabels: {k: a}}")
			return pick(pods, namespaces, pods+", "+namespaces, "ipBlock: {cidr: "+pick("10.0.1.1/32", "10.0.1.0/30")+"}")
		}
		return fmt.Sprintf("[{%s: [{%s}, {%s}], ports: [%s]}]", word, peer(), peer(), pick("", "{port: 80}", "{port: http}"))
	}
	f, local := follow(NewStore(nil)), map[netip.Addr]string{}
	for step := range 4000 {
		namespace, labels, gone := pick("x", "y", "z"), MakeLabels([]string{pick("k=a", "k=b")}), random.IntN(4) == 0
		pod := &Pod{
			Namespace: namespace, Name: namespace + pick("/a", "/b", "/c"), Labels: labels,
			Addresses: []netip.Addr{netip.AddrFrom4([4]byte{10, 0, byte(random.IntN(2)), byte(random.IntN(5))})},
			Ports:     []NamedPort{{PortName{"http", flows.TCP}, uint16(80 + random.IntN(2))}},
		}
		switch random.IntN(5) {
		case 0:
			selector := pick("{}", "{matchLabels: {k: a}}")
			spec := fmt.Sprintf("{podSelector: %s, ingress: %s, egress: %s}", selector, rule("from"), rule("to"))
			change(f.Policies(), parse(t, namespace, "p", step, spec), gone)
		case 1:
			change(f.Namespaces(), Namespace{namespace, labels}, gone)
		case 2:
			f.OwnPods().Put(pod)
		case 3:
			change(f.AllPods(), pod, gone)
		case 4:
			if addr := netip.AddrFrom4([4]byte{10, 0, 0, byte(random.IntN(5))}); gone {
				delete(local, addr)
			} else {
				local[addr] = pod.Name
			}
		}
		if random.IntN(3) > 0 {
			continue
		}
		node, fresh := Node{Subnets: subnets}, follow(f.Store)
		for _, addr := range slices.SortedFunc(maps.Keys(local), netip.Addr.Compare) {
			node.Pods = append(node.Pods, Local{local[addr], "", []netip.Addr{addr}})
		}
		f.compile(t, node)
		fresh.compile(t, node)
		if diff := cmp.Diff(fresh.lines(), f.lines()); diff != "" {
			t.Fatalf("step %d: -fresh +followed:\n%s", step, diff)
		}
	}
}

func remotePod(namespace string, i int, label string) *Pod {
	return &Pod{
		Namespace: namespace,
		Name:      fmt.Sprint(namespace, "/", i),
		Labels:    MakeLabels([]string{label}),
		Addresses: []netip.Addr{netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)})},
	}
}

func change[T any](sink Sink[T], object T, gone bool) {
	if gone {
		sink.Delete(object)
	} else {
		sink.Put(object)
	}
}

func TestNewRuleTouchesOnlyItsOwnPeers(t *testing.T) {
	f := follow(NewStore(nil))
	node := Node{Subnets: subnets, Pods: []Local{{"x/db", "", []netip.Addr{netip.MustParseAddr("10.0.0.2")}}}}
	for i := range 200 {
		f.AllPods().Put(remotePod("x", i, fmt.Sprint("k=n", i%20)))
	}
	f.Policies().Put(parse(t, "x", "all", 1, "{ingress: [{from: [{podSelector: {}}]}]}"))
	f.compile(t, node)
	f.Policies().Put(parse(t, "x", "some", 1, "{ingress: [{from: [{podSelector: {matchLabels: {k: n7}}}]}]}"))
	f.Namespaces().Put(Namespace{"other", MakeLabels(nil)})
	if touched := len(rulesByMember(f.compile(t, node))); touched != 10 {
		t.Errorf("a rule with 10 peers touches %d", touched)
	}
}

func TestPodThatOutlivesItsObjectKeepsItsLabels(t *testing.T) {
	f := follow(NewStore(nil))
	node := Node{Subnets: subnets, Pods: []Local{{"x/web", "first", []netip.Addr{netip.MustParseAddr("10.0.0.2")}}}}
	f.Policies().Put(parse(t, "x", "p", 1, "{podSelector: {matchLabels: {app: db}}}"))
	pod := &Pod{Namespace: "x", Name: "x/web", UID: "first", Labels: MakeLabels([]string{"app=web"})}
	namesake := &Pod{Namespace: "x", Name: "x/web", UID: "second", Labels: MakeLabels([]string{"app=db"})}
	for step, object := range []*Pod{pod, pod, namesake} {
		change(f.OwnPods(), object, step == 1)
		if isolated := f.compile(t, node).Policies.Isolated[flows.Ingress]; len(isolated) > 0 {
			t.Errorf("step %d isolates %v", step, isolated)
		}
	}
}

func TestBlockWithLeadingZerosIsReadAsTheAPIServerReadsIt(t *testing.T) {
	const blocks = `{ipBlock: {cidr: 10.010.0.7/23, except: [10.10.001.0/24]}}, {ipBlock: {cidr: "fd00::/64"}}`
	p := parse(t, "x", "p", 1, `{ingress: [{from: [`+blocks+`]}]}`)
	if blocks := fmt.Sprint(p.expand().grants[0].blocks.prefixes); blocks != "[10.10.0.0/24 fd00::/64]" {
		t.Errorf("it holds %s", blocks)
	}
}
