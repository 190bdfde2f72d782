package policy

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
)

func parseCluster(t *testing.T, name, spec string) *ClusterPolicy {
	t.Helper()
	encoded, err := yaml.YAMLToJSON([]byte(spec))
	if err != nil {
		t.Fatal(err)
	}
	return DecodeCluster(name, encoded)
}

// tierFlows returns all that the follower has of the cluster policies. No two may have the same key.
func (f *follower) tierFlows(t *testing.T) (lines []string) {
	t.Helper()
	seen := map[openflow.Key]Part{}
	for part, all := range f.parts {
		for _, flow := range all {
			if other, repeated := seen[flow.Key()]; repeated {
				t.Fatalf("%v and %v both have %s", part, other, flow)
			}
			seen[flow.Key()] = part
			lines = append(lines, flow.String())
		}
	}
	return slices.Sorted(slices.Values(lines))
}

// tierRules returns those that have a verdict in the switch.
func (f *follower) tierRules() (rules []flows.TierRule) {
	for _, all := range f.parts {
		for _, flow := range all {
			if rule, ok := flows.TierRuleOf(flow.Cookie); ok {
				rules = append(rules, rule)
			}
		}
	}
	return rules
}

func randomClusterSpec(random *rand.Rand) string {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	selector := func() string { return pick("{}", "{matchLabels: {k: a}}", "{matchLabels: {k: b}}") }
	pods := func() string {
		return pick("namespaces: "+selector(), "pods: {namespaceSelector: "+selector()+", podSelector: "+selector()+"}")
	}
	rule := func(word string) string {
		other := pods()
		if word == "to" {
			other = pick(other, other, "nodes: "+selector(), "networks: [192.0.2.1/32, 10.0.0.0/8]", "domainNames: [a.example]")
		}
		protocols := pick("", "{tcp: {destinationPort: {number: 80}}}", "{destinationNamedPort: http}")
		return fmt.Sprintf("{action: %s, %s: [{%s}, {%s}], protocols: [%s]}",
			pick("Accept", "Deny", "Pass"), word, pods(), other, protocols)
	}
	return fmt.Sprintf("{tier: %s, priority: %d, subject: {%s}, ingress: [%s], egress: [%s]}",
		pick("Admin", "Baseline"), random.IntN(2), pods(), pick("", rule("from")), pick("", rule("to")+","+rule("to")))
}

func TestHistoryLeavesNoTraceInTheTiers(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 0))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	f, local, node := follow(NewStore(nil)), map[netip.Addr]string{}, Node{Subnets: subnets, PeersVersion: 1}
	var peers []netip.Prefix
	node.PeerSubnets = func() []netip.Prefix { return peers }
	for step := range 6000 {
		namespace, labels, gone := pick("x", "y", "z"), MakeLabels([]string{pick("k=a", "k=b")}), random.IntN(4) == 0
		addr := netip.AddrFrom4([4]byte{10, 0, byte(random.IntN(2)), byte(2 + random.IntN(5))})
		pod := &Pod{
			Namespace: namespace, Name: namespace + pick("/a", "/b", "/c"), Labels: labels, Addresses: []netip.Addr{addr},
			Ports: []NamedPort{{PortName{pick("http", "other"), flows.TCP}, uint16(80 + random.IntN(2))}},
		}
		switch random.IntN(9) {
		case 0:
			change(f.ClusterPolicies(), parseCluster(t, pick("p", "q", "r"), randomClusterSpec(random)), random.IntN(2) == 0)
		case 1:
			change(f.Namespaces(), Namespace{namespace, labels}, gone)
		case 2:
			f.OwnPods().Put(pod)
		case 3, 4:
			change(f.AllPods(), pod, gone)
		case 5:
			address := netip.AddrFrom4([4]byte{192, 0, 2, byte(random.IntN(3))})
			change(f.Nodes(), LabelledNode{pick("m", "n"), labels, []netip.Addr{address}}, gone)
		case 6:
			peers = []netip.Prefix{netip.MustParsePrefix(pick("10.0.1.0/24", "10.0.2.0/24"))}
			node.PeersVersion++
			node.ServicesForbidden = random.IntN(10) == 0
		default:
			if gone {
				delete(local, addr)
			} else if subnets[0].Contains(addr) {
				local[addr] = pod.Name
			}
		}
		if random.IntN(3) > 0 {
			continue
		}
		node.Pods = nil
		for _, addr := range slices.SortedFunc(maps.Keys(local), netip.Addr.Compare) {
			node.Pods = append(node.Pods, Local{local[addr], "", []netip.Addr{addr}})
		}
		fresh := follow(f.Store)
		describe := func(f *follower) []string {
			u := f.compile(t, node)
			return append(f.tierFlows(t), fmt.Sprint(u.Tiers.Gated, u.Tiers.Denied, u.Problems, f.ClusterInForce()))
		}
		if diff := cmp.Diff(describe(fresh), describe(f)); diff != "" {
			t.Fatalf("step %d: -fresh +followed:\n%s", step, diff)
		}
	}
}

// onePod is a node with one pod in the namespace x, in a cluster with so many other workloads there.
func onePod(workloads int) (*follower, Node) {
	f := follow(NewStore(nil))
	f.Namespaces().Put(Namespace{"x", MakeLabels(nil)})
	f.OwnPods().Put(&Pod{Namespace: "x", Name: "x/pod", Labels: MakeLabels(nil)})
	for i := range workloads {
		f.AllPods().Put(remotePod("x", i, fmt.Sprint("k=n", i)))
	}
	node := Node{Subnets: subnets, PeersVersion: 1, PeerSubnets: func() []netip.Prefix { return nil }}
	node.Pods = []Local{{Name: "x/pod", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.2")}}}
	return f, node
}

const adminForAll = "tier: Admin, priority: 1, subject: {namespaces: {}}"

func TestWhatIsUnknownInARuleFailsClosed(t *testing.T) {
	const known = "to: [{networks: [10.0.0.0/8]}]"
	for rule, cause := range map[string]string{
		"to: [{networks: [10.0.0.0/8]}, {domainNames: [a.example]}]": "domainNames is not supported",
		"to: [{}]":                          "a peer is of no kind",
		"to: []":                            "it has no peers",
		"to: [{serviceAccounts: {}}]":       `unknown field "to[0].serviceAccounts"`,
		"to: [{networks: [ten]}]":           `"ten" is not a CIDR`,
		"to: [{nodes: 7}]":                  "cannot unmarshal",
		known + ", from: [{nodes: {}}]":     "for the other direction",
		known + ", log: true":               `unknown field "log"`,
		known + ", protocols: [{}]":         "a protocol is of no kind",
		known + ", protocols: [{tcp: {}}]":  "a port is of no kind",
		known + ", protocols: [{icmp: {}}]": `unknown field "protocols[0].icmp"`,
		known + ", protocols: [{udp: {destinationPort: {number: 65589}}}]": "a port is of no kind",
		known + ", protocols: [{destinationNamedPort: http}]":              "it names a port",
		"to: [{namespaces: {matchExpressions: [{key: k, operator: in}]}}]": "not a valid label selector operator",
	} {
		for _, action := range []string{"Accept", "Deny", "Pass"} {
			f, node := onePod(0)
			spec := fmt.Sprintf("{%s, egress: [{action: %s, %s}, {action: Accept, %s}]}", adminForAll, action, rule, known)
			f.ClusterPolicies().Put(parseCluster(t, "p", spec))
			problems := fmt.Sprint(f.compile(t, node).Problems)
			if !strings.Contains(problems, "ClusterNetworkPolicy p, egress rule 1") || !strings.Contains(problems, cause) {
				t.Errorf("%s has the problems %s, want %q", spec, problems, cause)
			}
			want := []string{"rule 1: Deny in case 3", "rule 2: Accept in case 0"}
			if action == "Accept" {
				want = want[1:]
			}
			f.mustHaveRules(t, spec, want...)
		}
	}
}

func (f *follower) mustHaveRules(t *testing.T, what string, want ...string) {
	t.Helper()
	var got []string
	for _, r := range f.tierRules() {
		got = append(got, fmt.Sprintf("rule %d: %s in case %d", r.Number, r.Action, r.Case))
	}
	slices.Sort(got)
	if !slices.Equal(got, want) {
		t.Errorf("%.300s has %q, want %q", what, got, want)
	}
}

func TestWhatIsUnknownInAPolicyRefusesIt(t *testing.T) {
	const pass = "{action: Pass, from: [{namespaces: {}}]},"
	const rules = "ingress: [" + pass + "{action: Accept, from: [{namespaces: {}}]}]"
	for spec, cause := range map[string]string{
		"tier: Root, subject: {namespaces: {}}, " + rules:                  `"Root" is no tier`,
		"tier: Admin, priority: 1001, subject: {namespaces: {}}, " + rules: "its priority 1001",
		"tier: Admin, subject: {}, " + rules:                               "its subject: it is of no kind",
		"tier: Admin, " + rules:                                            "its subject",
		"tier: Admin, subject: {serviceAccounts: {}}, " + rules:            `unknown field "serviceAccounts"`,
		adminForAll + ", dryRun: true, " + rules:                           `unknown field "dryRun"`,
		adminForAll + ", ingress: [" + strings.Repeat(pass, 26) + "]":      "it has 26 ingress rules, and the limit is 25",
	} {
		f, node := onePod(0)
		f.ClusterPolicies().Put(parseCluster(t, "p", "{"+spec+"}"))
		u := f.compile(t, node)
		if problems := fmt.Sprint(u.Problems); !strings.Contains(problems, "p is refused") || !strings.Contains(problems, cause) {
			t.Errorf("%s has the problems %s, want %q", spec, problems, cause)
		}
		if u.NeedsPods || len(u.Tiers.Denied[flows.Ingress]) != 1 || len(u.Tiers.Gated[flows.Egress]) != 0 {
			t.Errorf("%s gives %+v", spec, u)
		}
		f.mustHaveRules(t, spec, "rule 1: Deny in case 3")
	}
}

func TestLargestClusterPolicyIsRefusedUntilThereIsRoom(t *testing.T) {
	const spec = "{" + adminForAll + ", ingress: [{action: Accept, from: [{pods: {podSelector: {matchExpressions: [%s]}}}]}]}"
	large := parseCluster(t, "large", fmt.Sprintf(spec, "{key: k, operator: Exists}"))
	smaller := parseCluster(t, "smaller", fmt.Sprintf(spec, "{key: k, operator: NotIn, values: [n1, n2]}"))
	f, node := onePod(10)
	f.tiers.levels.mostMatches = 25
	mustRefuse := func(want string) {
		t.Helper()
		problems := f.compile(t, node).Problems
		if want == "" && len(problems) > 0 || want != "" && (len(problems) != 1 || !strings.Contains(problems[0], want)) {
			t.Fatalf("the problems are %q, want %q", problems, want)
		}
	}
	f.ClusterPolicies().Put(large)
	f.ClusterPolicies().Put(smaller)
	mustRefuse("")
	for i := 10; i < 20; i++ {
		f.AllPods().Put(remotePod("x", i, fmt.Sprint("k=n", i)))
	}
	mustRefuse("large is refused")
	f.ClusterPolicies().Delete(smaller)
	mustRefuse("")
}

func TestPoliciesThatCrowdALevelFailClosed(t *testing.T) {
	f, node := onePod(0)
	const extra = 3
	const spec = "{" + adminForAll + ", egress: [{action: Pass, to: [{networks: [10.0.0.0/8]}]}]}"
	for i := range mostInLevel + extra {
		f.ClusterPolicies().Put(parseCluster(t, fmt.Sprint(i), spec))
	}
	if problems := f.compile(t, node).Problems; len(problems) != extra {
		t.Errorf("the problems are %q", problems)
	}
	f.tierFlows(t)
	denies := func(r flows.TierRule) bool { return r.Action == flows.Deny }
	if rules := f.tierRules(); len(rules) != mostInLevel+1 || !slices.ContainsFunc(rules, denies) {
		t.Errorf("there are %d rules, and one denies: %t", len(rules), slices.ContainsFunc(rules, denies))
	}
}

func TestPodWhoseLabelsAreUnknownWaitsOrIsDenied(t *testing.T) {
	f, node := onePod(0)
	const rules = "egress: [{action: Accept, to: [{networks: [10.0.0.0/8]}]}, {action: Pass, to: [{networks: [10.0.0.0/7]}]}]"
	for subject, waits := range map[string]bool{
		"namespaces: {}": false,
		"pods: {namespaceSelector: {matchLabels: {k: a}}, podSelector: {matchLabels: {k: a}}}": false,
		"pods: {podSelector: {matchLabels: {k: a}}}":                                           true,
	} {
		f.ClusterPolicies().Put(parseCluster(t, "p", "{tier: Admin, subject: {"+subject+"}, "+rules+"}"))
		if err := f.Knows("x", "new", ""); (err != nil) != waits {
			t.Errorf("under %s, a pod without an object waits for %v", subject, err)
		}
	}
	f.ClusterPolicies().Put(parseCluster(t, "p",
		"{tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {k: a}}}, "+rules+"}"))
	f.OwnPods().Put(&Pod{Namespace: "new", Name: "new/pod", Labels: MakeLabels(nil)})
	if f.Knows("new", "pod", "") == nil {
		t.Error("a pod in an unknown namespace need not wait")
	}

	node.Pods[0].Name = "new/pod"
	f.compile(t, node)
	if cases := f.subjectCases(node.Pods[0]); !slices.Equal(cases, []flows.Case{flows.ByDefault}) {
		t.Errorf("it has the cases %v", cases)
	}
	f.mustHaveRules(t, "it", "rule 1: Accept in case 0", "rule 2: Deny in case 3", "rule 2: Pass in case 0")
}

func TestPodOfAKnownWorkloadTouchesNoRule(t *testing.T) {
	f, node := onePod(100)
	f.ClusterPolicies().Put(parseCluster(t, "p",
		"{"+adminForAll+", ingress: [{action: Deny, from: [{pods: {podSelector: {matchLabels: {k: n7}}}}]}]}"))
	f.compile(t, node)
	f.AllPods().Put(remotePod("x", 100, "k=n7"))
	if touched := f.compile(t, node).Tiers.Flows; len(touched) != 1 {
		t.Errorf("it touches %v", touched)
	}
}

const denyNamedPort = "{action: Deny, %s: [{namespaces: {}}], protocols: [{destinationNamedPort: admin}]}"

// subjectCases returns those of the rules that a local pod has flows for.
func (f *follower) subjectCases(pod Local) (cases []flows.Case) {
	for _, flow := range f.parts[levelPart{level: level{priority: 1}, subject: pod.Addresses[0]}.name()] {
		for _, id := range flow.Instructions.Conjunctions() {
			cases = append(cases, flows.TierRuleWithID(id).Case)
		}
	}
	return cases
}

func TestNamedPortOfAnUnknownPodIsNotOpen(t *testing.T) {
	f, node := onePod(100)
	f.ClusterPolicies().Put(parseCluster(t, "p", "{"+adminForAll+", ingress: ["+fmt.Sprintf(denyNamedPort, "from")+"]}"))
	f.compile(t, node)
	if f.Knows("x", "new", "") == nil {
		t.Error("a pod without an object need not wait")
	}
	node.Pods = append(node.Pods, Local{Name: "x/new", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.3")}})
	if touched := f.compile(t, node).Tiers.Flows; len(touched) > 4 {
		t.Errorf("it touches %d parts", len(touched))
	}
	known, unknown := f.subjectCases(node.Pods[0]), f.subjectCases(node.Pods[1])
	if len(known) > 0 || !slices.Equal(unknown, []flows.Case{flows.ByDefault}) {
		t.Errorf("the known pod has the cases %v, and the other %v", known, unknown)
	}
}

func TestPodWithManyPortsOfOneNameHarmsOnlyItself(t *testing.T) {
	f, node := onePod(0)
	rules := ", ingress: [" + fmt.Sprintf(denyNamedPort, "from") + "], egress: [" + fmt.Sprintf(denyNamedPort, "to") + "]}"
	f.ClusterPolicies().Put(parseCluster(t, "p", "{"+adminForAll+rules))
	far, near := remotePod("x", 0, "k=a"), &Pod{Namespace: "x", Name: "x/pod", Labels: MakeLabels(nil)}
	for number := range uint16(1000) {
		far.Ports = append(far.Ports, NamedPort{PortName{"admin", flows.TCP}, 1 + number})
	}
	near.Ports = far.Ports
	f.AllPods().Put(far)
	f.OwnPods().Put(near)
	if problems, count := f.compile(t, node).Problems, len(f.tierFlows(t)); len(problems) > 0 || count > 50 {
		t.Errorf("there are %d flows, and the problems %q", count, problems)
	}
	if id, _ := f.tiers.peers.identities.at(far.Addresses[0]); id.Kind != flows.UnknownPod {
		t.Errorf("the other node's pod is %+v", id)
	}
	if cases := f.subjectCases(node.Pods[0]); !slices.Contains(cases, flows.ByDefault) {
		t.Errorf("the local pod has the cases %v", cases)
	}
}

func TestAddressLosesItsIdentityWhileAnotherPolicyWaitsForTheNodes(t *testing.T) {
	f, node := onePod(1)
	f.ForgetNodes()
	f.ClusterPolicies().Put(parseCluster(t, "p", "{"+adminForAll+", ingress: [{action: Accept, from: [{namespaces: {}}]}]}"))
	f.compile(t, node)
	f.ClusterPolicies().Put(parseCluster(t, "q", "{"+adminForAll+", egress: [{action: Deny, to: [{nodes: {}}]}]}"))
	gone := remotePod("x", 0, "k=n0")
	f.AllPods().Delete(gone)
	waiting := f.compile(t, node).Waiting
	if all := strings.Join(f.tierFlows(t), "\n"); len(waiting) == 0 || strings.Contains(all, gone.Addresses[0].String()) {
		t.Errorf("%v wait, and the flows are:\n%s", waiting, all)
	}
}

func FuzzDecodeCluster(f *testing.F) {
	random := rand.New(rand.NewPCG(3, 0))
	for range 10 {
		seed, err := yaml.YAMLToJSON([]byte(randomClusterSpec(random)))
		if err != nil {
			f.Fatal(err)
		}
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, spec []byte) {
		store, node := onePod(2)
		store.ClusterPolicies().Put(DecodeCluster("p", spec))
		store.compile(t, node)
		store.tierFlows(t)
		for _, rule := range store.tierRules() {
			if rule.Number < 1 || rule.Number > flows.MostTierRules || rule.Priority > flows.LastTierPriority {
				t.Errorf("it has the rule %+v", rule)
			}
		}
	})
}
