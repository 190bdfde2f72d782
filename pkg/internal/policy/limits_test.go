package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/plait-net/plait/flows"
)

type spec = networkingv1.NetworkPolicySpec

// twoTenants is a node with a dual-stack pod in each of the namespaces good and bad. The first has a small policy.
func twoTenants(t *testing.T) (*follower, Node) {
	f, node := follow(NewStore(nil)), Node{Subnets: subnets}
	for i, namespace := range []string{"good", "bad"} {
		addresses := []netip.Addr{netip.MustParseAddr(fmt.Sprint("10.0.0.", i+2)), netip.MustParseAddr(fmt.Sprint("fd00::", i+2))}
		node.Pods = append(node.Pods, Local{Name: namespace + "/pod", Addresses: addresses})
		f.OwnPods().Put(&Pod{Namespace: namespace, Name: namespace + "/pod", Labels: MakeLabels([]string{"app=web"})})
	}
	f.Policies().Put(parse(t, "good", "small", 1, "{ingress: [{ports: [{port: 80}]}]}"))
	return f, node
}

// mustRefuse checks that both pods are isolated, that only the bad tenant has problems, and how many rules are left.
func mustRefuse(t *testing.T, u Update, cause string, rules int) {
	t.Helper()
	if len(u.Problems) == 0 || len(u.Policies.Rules) != rules || len(u.Policies.Isolated[flows.Ingress]) != 4 {
		t.Errorf("%d rules are left, %v are isolated, and the problems are %q",
			len(u.Policies.Rules), u.Policies.Isolated, u.Problems)
	}
	for _, problem := range u.Problems {
		if !strings.Contains(problem, "NetworkPolicy bad/") || !strings.Contains(problem, cause) {
			t.Errorf("a problem is %q, want one with %q", problem, cause)
		}
	}
}

func emptyRules(count int) spec {
	return spec{Ingress: make([]networkingv1.NetworkPolicyIngressRule, count)}
}

func from(peers ...networkingv1.NetworkPolicyPeer) spec {
	return spec{Ingress: []networkingv1.NetworkPolicyIngressRule{{From: peers}}}
}

// allExcept is all of IPv6 but for some addresses that lie far apart.
func allExcept(count int) spec {
	block := &networkingv1.IPBlock{CIDR: "::/0"}
	for i := range count {
		block.Except = append(block.Except, fmt.Sprintf("2001:db8:%x::1/128", i))
	}
	return from(networkingv1.NetworkPolicyPeer{IPBlock: block})
}

func TestPolicyPastALimitIsRefusedAloneAndClosed(t *testing.T) {
	anyPod := networkingv1.NetworkPolicyPeer{PodSelector: &metav1.LabelSelector{}}
	manyPorts := []networkingv1.NetworkPolicyIngressRule{{Ports: make([]networkingv1.NetworkPolicyPort, 10_001)}}
	for cause, written := range map[string]spec{
		"210000 rules, and the limit is 2000": emptyRules(210_000),
		"50001 address ranges":                allExcept(50_000),
		"10001 ports":                         {Ingress: manyPorts},
		"5001 selectors":                      from(slices.Repeat([]networkingv1.NetworkPolicyPeer{anyPod}, 5_000)...),
		"its podSelector cannot be read":      {PodSelector: metav1.LabelSelector{MatchLabels: map[string]string{"a b": "c"}}},
	} {
		f, node := twoTenants(t)
		f.Policies().Put(decode(t, "bad", "big", 1, written))
		mustRefuse(t, f.compile(t, node), cause, 1)
	}
}

func TestPartThatCannotBeReadAllowsNothingAndIsNamed(t *testing.T) {
	for cause, peer := range map[string]string{
		"ingress rule 1: key: Invalid value": `{podSelector: {matchLabels: {"a b": c}}}`,
		`"junk" is not a CIDR`:               `{ipBlock: {cidr: 0.0.0.0/0, except: [junk]}}`,
		"of no kind that Plait knows":        `{}`,
	} {
		f, node := twoTenants(t)
		f.AllPods().Put(remotePod("bad", 1, "app=web"))
		f.Policies().Put(parse(t, "bad", "odd", 1, "{ingress: [{from: ["+peer+"]}]}"))
		u := f.compile(t, node)
		mustRefuse(t, u, cause, 2)
		if bad := u.Policies.Rules[0]; len(u.Members)+len(bad.Blocks)+len(bad.ExceptBlocks) > 0 {
			t.Errorf("%s allows %v and %+v", peer, u.Members, bad)
		}
	}
}

func TestPolicyThatSelectsNoPodHereIsNeverExpanded(t *testing.T) {
	written := allExcept(20_000)
	written.PodSelector.MatchLabels = map[string]string{"app": "none"}
	encoded, _ := written.Marshal()
	f, node := twoTenants(t)
	version := 0
	allocations := testing.AllocsPerRun(5, func() {
		version++
		f.Policies().Put(Decode("bad", "big", fmt.Sprint(version), encoded))
		f.compile(t, node)
	})
	if allocations > 1000 {
		t.Errorf("20,000 exceptions take %v allocations", allocations)
	}
}

func TestExceptionCostsAFewFlows(t *testing.T) {
	f, node := twoTenants(t)
	f.compile(t, node)
	before := len(f.all())
	f.Policies().Put(decode(t, "bad", "holes", 1, allExcept(1000)))
	if u := f.compile(t, node); len(u.Problems) > 0 || len(f.all())-before > 1010 {
		t.Errorf("1,000 exceptions take %d flows, with the problems %q", len(f.all())-before, u.Problems)
	}
	node.Pods = append(node.Pods, Local{Name: "good/another", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.9")}})
	if u := f.compile(t, node); u.BlocksChanged || u.PortsChanged {
		t.Error("another tenant's pod has the flows of blocks or ports made anew")
	}
	f.Policies().Put(decode(t, "far", "p", 1, spec{}))
	if f.compile(t, node).Changed {
		t.Error("a policy of a namespace without a pod here has the rules made anew")
	}
}

func TestNoBandHasMoreRulesThanFitInAFlow(t *testing.T) {
	// These are picked so that their hashes all fall into one band.
	var rules []*rule
	for i := range 30_000 {
		r := &rule{grant: &grant{policy: &Policy{name: "x/p"}, number: i}}
		assignIDs([]*rule{r}, 3)
		if r.ID%3 == 0 && len(rules) < 6_000 {
			rules = append(rules, r)
		}
	}
	load := map[uint32]int{}
	for id := range assignIDs(rules, 3) {
		load[id%3]++
	}
	if load[0] != bandRoom || load[0]+load[1]+load[2] != 6_000 {
		t.Errorf("the bands have %v", load)
	}
}

func TestNodePastALimitRefusesFromTheTenantThatUsesMost(t *testing.T) {
	f, node := twoTenants(t)
	f.Policies().Put(decode(t, "good", "largest", 1, emptyRules(1_999)))
	for i := range 50 {
		f.Policies().Put(decode(t, "bad", fmt.Sprint("p", i), 1, emptyRules(1_000)))
	}
	u := f.compile(t, node)
	mustRefuse(t, u, "over 50000 rules", 50_000)

	f.Policies().Delete(decode(t, "good", "largest", 1, spec{}))
	if u = f.compile(t, node); len(u.Problems) != 1 {
		t.Errorf("with room for one more, the problems are %q", u.Problems)
	}
}

func TestPolicyWithTooManyPeersIsRefusedAsTheyArrive(t *testing.T) {
	f, node := twoTenants(t)
	f.mostPeers = 1000
	f.Policies().Put(parse(t, "good", "peers", 1, "{ingress: [{from: [{namespaceSelector: {}}]}]}"))
	f.Policies().Put(parse(t, "bad", "peers", 1, "{ingress: ["+strings.Repeat("{from: [{namespaceSelector: {}}]},", 20)+"]}"))
	if u := f.compile(t, node); len(u.Problems) > 0 {
		t.Fatal(u.Problems)
	}
	for i := range 500 {
		f.AllPods().Put(remotePod("far", i, "app=web"))
	}
	mustRefuse(t, f.compile(t, node), "over 1000 peers", 2)
	for addr, flows := range f.flows {
		if len(flows) != 1 || len(flows[0].Instructions.Conjunctions()) != 1 {
			t.Fatalf("%s has the flows %v", addr, flows)
		}
	}
	if len(f.flows) != 504 {
		t.Errorf("the other policy has %d peers", len(f.flows))
	}
}

func TestRejectedFlowIsBlamedOnTheLargestPolicyThatItServes(t *testing.T) {
	f, node := twoTenants(t)
	f.Policies().Put(decode(t, "bad", "larger", 1, emptyRules(3)))
	f.Policies().Put(decode(t, "good", "uninvolved", 1, emptyRules(9)))
	rules := f.compile(t, node).Policies.Rules // in the order of their policies' names
	if f.Blame(nil, errors.New("a flow of no rule")) {
		t.Error("a policy is blamed for a flow that serves none")
	}
	f.Blame([]uint32{rules[0].ID, rules[3].ID}, errors.New("bad action"))
	mustRefuse(t, f.compile(t, node), "bad action", 10)
	f.Reconsider()
	if u := f.compile(t, node); len(u.Problems) > 0 || len(u.Policies.Rules) != 13 {
		t.Errorf("after another chance there are %d rules, and the problems %q", len(u.Policies.Rules), u.Problems)
	}
}

func TestSelectorsThatTakeTooManyComparisonsAreRefusedUnlessTheyRequireALabel(t *testing.T) {
	f, node := twoTenants(t)
	f.mostComparisons = 2000
	peers := func(format string) (all string) {
		for i := range 100 {
			all += fmt.Sprintf("{namespaceSelector: {}, podSelector: {"+format+"}},", i)
		}
		return "{ingress: [{from: [" + all + "]}]}"
	}
	for i := range 500 {
		f.AllPods().Put(remotePod("far", i, fmt.Sprint("name=n", i)))
	}
	f.Policies().Put(parse(t, "good", "labels", 1, peers("matchLabels: {name: n%d}")))
	f.Policies().Put(parse(t, "bad", "expressions", 1, peers("matchExpressions: [{key: k%d, operator: Exists}]")))
	u := f.compile(t, node)
	mustRefuse(t, u, "over 2000 comparisons", 2)
	if len(rulesByMember(u)) != 100 {
		t.Errorf("the other policy has %d peers", len(rulesByMember(u)))
	}
}

func TestPortNameCostsOneRuleHoweverOftenItIsListed(t *testing.T) {
	f, node := twoTenants(t)
	http := []NamedPort{{PortName{"http", flows.TCP}, 80}}
	f.OwnPods().Put(&Pod{Namespace: "bad", Name: "bad/pod", Labels: MakeLabels(nil), Ports: http})
	f.Policies().Put(parse(t, "bad", "p", 1, "{ingress: [{ports: ["+strings.Repeat("{port: http},", 1000)+"]}]}"))
	if rules := len(f.compile(t, node).Policies.Rules); rules != 2 {
		t.Errorf("there are %d rules", rules)
	}
}

func TestAnotherTenantsPortsGetNoPolicyRefused(t *testing.T) {
	f, node := twoTenants(t)
	dns, hog := remotePod("system", 1, "app=dns"), remotePod("bad", 2, "app=hog")
	name := PortName{"dns", flows.TCP}
	dns.Ports = []NamedPort{{name, 5353}}
	for number := range uint16(60_000) {
		hog.Ports = append(hog.Ports, NamedPort{name, 1 + number})
	}
	f.AllPods().Put(dns)
	f.AllPods().Put(hog)
	f.Policies().Put(parse(t, "good", "dns", 1, "{egress: [{ports: [{port: dns}]}]}"))
	u := f.compile(t, node)
	if len(u.Problems) > 0 || len(u.Policies.Rules) != mostNumbers+2 || len(rulesByMember(u)[dns.Addresses[0]]) != 1 {
		t.Errorf("there are %d rules, and the problems %q", len(u.Policies.Rules), u.Problems)
	}
}

func TestEgressPortsThatManyChainsRepeatAreRefused(t *testing.T) {
	f, node := twoTenants(t)
	many := []networkingv1.NetworkPolicyEgressRule{{Ports: make([]networkingv1.NetworkPolicyPort, 10_000)}}
	f.Policies().Put(decode(t, "bad", "ports", 1, spec{Egress: many}))
	for i := range 4 {
		name := fmt.Sprint("bad/pod-", i)
		addr := netip.AddrFrom4([4]byte{10, 0, 0, byte(10 + i)})
		node.Pods = append(node.Pods, Local{Name: name, Addresses: []netip.Addr{addr}})
		f.OwnPods().Put(&Pod{Namespace: "bad", Name: name, Labels: MakeLabels([]string{fmt.Sprint("id=n", i)})})
	}
	if problems := f.compile(t, node).Problems; len(problems) > 0 {
		t.Errorf("while its pods share a chain, the problems are %q", problems)
	}
	for i := range 4 {
		own := fmt.Sprintf("{podSelector: {matchLabels: {id: n%d}}, egress: [{}]}", i)
		f.Policies().Put(parse(t, "bad", fmt.Sprint("own-", i), 1, own))
	}
	if problems := f.compile(t, node).Problems; len(problems) != 1 || !strings.Contains(problems[0], "bad/ports") {
		t.Errorf("with a chain for each pod, the problems are %q", problems)
	}
}

func TestProblemsOfOneNamespaceHideNoOthers(t *testing.T) {
	f, node := twoTenants(t)
	for i := range 50 {
		f.Policies().Put(decode(t, "bad", fmt.Sprint("p", i), 1, emptyRules(2_001)))
	}
	f.Policies().Put(decode(t, "good", "p", 1, emptyRules(2_001)))
	if problems := f.compile(t, node).Problems; len(problems) != 7 || !strings.Contains(problems[6], "good/p") {
		t.Errorf("the problems are %q", problems)
	}
}

// The outline decides what a policy isolates, so it must agree with the official decoder.
func FuzzDecode(f *testing.F) {
	egress := spec{Egress: make([]networkingv1.NetworkPolicyEgressRule, 2), PolicyTypes: []networkingv1.PolicyType{"Egress"}}
	for _, seed := range []spec{emptyRules(3), allExcept(3), egress} {
		encoded, _ := seed.Marshal()
		f.Add(encoded)
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		if p := Decode("x", "p", "1", encoded); p.refusal == nil {
			p.expand()
		}
		var official spec
		if official.Unmarshal(encoded) != nil {
			return
		}
		encoded, _ = official.Marshal()
		o := outlineOf(encoded)
		rules := len(official.Ingress) + len(official.Egress)
		if o.err != nil || o.size[measureRules] != rules || fmt.Sprint(o.types) != fmt.Sprint(official.PolicyTypes) {
			t.Errorf("the outline of %+v is %+v", official, o)
		}
	})
}
