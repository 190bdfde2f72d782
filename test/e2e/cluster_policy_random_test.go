package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/network-policy-api/apis/v1beta1"

	"github.com/plait-net/plait/test/lab"
)

func (d dice) namespacedPod() *v1beta1.NamespacedPod {
	return &v1beta1.NamespacedPod{NamespaceSelector: *d.selector(), PodSelector: *d.selector()}
}

func (d dice) podPeer() v1beta1.ClusterNetworkPolicyIngressPeer {
	if d.IntN(2) == 0 {
		return v1beta1.ClusterNetworkPolicyIngressPeer{Namespaces: d.selector()}
	}
	return v1beta1.ClusterNetworkPolicyIngressPeer{Pods: d.namespacedPod()}
}

// egressPeer draws among pods alone if the rule has a named port, as the CRD demands.
func (d dice) egressPeer(podsOnly bool) v1beta1.ClusterNetworkPolicyEgressPeer {
	switch choice := d.IntN(24); {
	case podsOnly || choice < 10:
		peer := d.podPeer()
		return v1beta1.ClusterNetworkPolicyEgressPeer{Namespaces: peer.Namespaces, Pods: peer.Pods}
	case choice < 16:
		return v1beta1.ClusterNetworkPolicyEgressPeer{Nodes: d.selector()}
	case choice < 23:
		return v1beta1.ClusterNetworkPolicyEgressPeer{Networks: []v1beta1.CIDR{
			one[v1beta1.CIDR](d, "0.0.0.0/0", "10.244.0.0/16", "10.244.2.0/30", "10.244.50.0/25", "192.0.2.12/32", "128.0.0.0/1"),
			one[v1beta1.CIDR](d, "::/0", "fd00:244:0:1::/64", "fd00:244:0:2::2/127", "fd00:244:0:50::8/128", "2001:db8::/32"),
		}}
	}
	return v1beta1.ClusterNetworkPolicyEgressPeer{DomainNames: []v1beta1.DomainName{"*.example.com"}}
}

func (d dice) protocolEntry() v1beta1.ClusterNetworkPolicyProtocol {
	port := &v1beta1.Port{Number: one[int32](d, 53, lab.EchoPort)}
	if d.IntN(2) == 0 {
		port = &v1beta1.Port{Range: &v1beta1.PortRange{Start: one[int32](d, 1, 54, 8079), End: one[int32](d, 8080, 8081, 65535)}}
	}
	return one(d,
		v1beta1.ClusterNetworkPolicyProtocol{TCP: &v1beta1.ClusterNetworkPolicyProtocolTCP{DestinationPort: port}},
		v1beta1.ClusterNetworkPolicyProtocol{UDP: &v1beta1.ClusterNetworkPolicyProtocolUDP{DestinationPort: port}},
		v1beta1.ClusterNetworkPolicyProtocol{SCTP: &v1beta1.ClusterNetworkPolicyProtocolSCTP{DestinationPort: port}},
		v1beta1.ClusterNetworkPolicyProtocol{DestinationNamedPort: one(d, "http", "dns")})
}

func (d dice) action() v1beta1.ClusterNetworkPolicyRuleAction {
	return one[v1beta1.ClusterNetworkPolicyRuleAction](d, "Accept", "Deny", "Pass")
}

func (d dice) ingressRule() v1beta1.ClusterNetworkPolicyIngressRule {
	return v1beta1.ClusterNetworkPolicyIngressRule{
		Action: d.action(), From: append(some(d, 1, d.podPeer), d.podPeer()), Protocols: some(d, 3, d.protocolEntry),
	}
}

func (d dice) egressRule() v1beta1.ClusterNetworkPolicyEgressRule {
	rule := v1beta1.ClusterNetworkPolicyEgressRule{Action: d.action(), Protocols: some(d, 3, d.protocolEntry)}
	for range 1 + d.IntN(2) {
		rule.To = append(rule.To, d.egressPeer(namesAPort(rule.Protocols)))
	}
	return rule
}

func (d dice) clusterPolicy() v1beta1.ClusterNetworkPolicySpec {
	return v1beta1.ClusterNetworkPolicySpec{
		Tier:     one[v1beta1.Tier](d, "Admin", "Baseline"),
		Priority: one[int32](d, 0, 1, 1, 1000),
		Subject:  v1beta1.ClusterNetworkPolicySubject(d.podPeer()),
		Ingress:  some(d, 4, d.ingressRule),
		Egress:   some(d, 4, d.egressRule),
	}
}

func TestSwitchAgreesWithAnIndependentEvaluatorOnRandomPoliciesOfBothKinds(t *testing.T) {
	c := startRandomCluster(t)
	c.API.InstallClusterPolicyCRD()
	c.clusterPolicies = map[string]v1beta1.ClusterNetworkPolicySpec{}
	c.addMachines()
	traced := 0
	seen := map[string]int{}
	unseen := everyOutcome()
	// Some seeds take longer to reach the rarest outcomes.
	const leastRounds, mostRounds = 36, 300
	for round := 0; round < leastRounds || len(unseen) > 0 && round < mostRounds; round++ {
		if round%4 == 0 {
			c.clearNetworkPolicies() // or they would isolate most pods, and hide the Baseline tier
		}
		c.mutate()
		c.mutate()
		for range 3 {
			c.mutateClusterPolicies()
		}
		if round%2 == 0 {
			c.relabelMachine(one(c.dice, "east", "west", "far"))
		}
		for _, q := range c.compareTraces(round, 2) {
			traced++
			for _, outcome := range q.outcomes() {
				seen[outcome]++
			}
		}
		unseen = slices.DeleteFunc(unseen, func(outcome string) bool { return seen[outcome] > 0 })
		if round%12 == 11 {
			c.comparePackets(round)
			c.mustHaveNoHistory()
		}
	}
	t.Logf("%d connections were traced, with the outcomes %v", traced, seen)
	if len(unseen) > 0 {
		t.Errorf("no connection had the outcomes %q", unseen)
	}
}

// outcomes names what a question puts to the test. One that has several right answers tests only that.
func (q question) outcomes() (names []string) {
	if len(q.fates) > 1 {
		return []string{"equal priorities disagree"}
	}
	family := "IPv4"
	if q.to.address.Is6() {
		family = "IPv6"
	}
	for _, r := range q.rulings {
		names = append(names, fmt.Sprintf("%s: %s", r.side, cmp.Or(strings.Join(r.steps, ", "), "no rule")))
		for _, ground := range r.grounds {
			names = append(names, fmt.Sprintf("%s by %s", r.side, ground))
		}
		if len(r.grounds) > 0 {
			names = append(names, fmt.Sprintf("%s of %s over %s", r.side, q.protocol, family))
		}
	}
	return names
}

func everyOutcome() []string {
	names := []string{"equal priorities disagree", "Egress by nodes", "Egress by networks", "Egress by a rule that fails closed"}
	for _, side := range []string{"Ingress", "Egress"} {
		names = append(names, side+": no rule", side+": Admin Accept", side+": Admin Deny", side+": Admin Pass")
		for _, later := range []string{
			"NetworkPolicy allows", "NetworkPolicy isolates", "Baseline Accept", "Baseline Deny", "Baseline Pass",
		} {
			names = append(names, side+": "+later, side+": Admin Pass, "+later)
		}
		for _, ground := range []string{
			"namespaces", "pods", "an unreported address", "any protocol", "a port", "a range", "a named port",
		} {
			names = append(names, side+" by "+ground)
		}
		for _, protocol := range []string{"TCP", "UDP", "SCTP", "ICMP"} {
			names = append(names, side+" of "+protocol+" over IPv4", side+" of "+protocol+" over IPv6")
		}
	}
	return names
}

// addMachines adds the ends that are no pods: each Node's addresses, its gateway, and an address that nobody reports.
func (c *randomCluster) addMachines() {
	pair := func(four, six string) []netip.Addr {
		return []netip.Addr{netip.MustParseAddr(four), netip.MustParseAddr(six)}
	}
	c.machines = map[string]*machine{}
	add := func(name string, addresses, gateways []netip.Addr, serves bool) {
		c.machines[name] = &machine{addresses: addresses}
		c.relabelMachine(name)
		const status = `{"status": {"addresses": [{"type": "InternalIP", "address": %q}, {"type": "ExternalIP", "address": %q}]}}`
		c.API.Patch("/api/v1/nodes/"+name+"/status", status, addresses[0], addresses[1])

		// No selector may take this pod's address for a pod's.
		c.API.Create("/api/v1/namespaces/red/pods", `{metadata: {name: on-%s, labels: {a: x}},
  spec: {nodeName: %[1]s, hostNetwork: true, containers: [{name: main, image: none}]}}`, name)
		lab.Must(c.t, c.API.PodStatus("red/on-"+name, addresses...))

		c.actors = append(c.actors,
			&actor{party: party{name: name}, addresses: addresses, serves: serves, onlyListens: true},
			&actor{party: party{name: "gateway of " + name}, node: name, addresses: gateways, serves: serves})
	}
	for _, n := range c.Nodes {
		n.Serve()
		add(n.Name, n.Addresses, n.Gateways(), true)
	}
	add("far", pair("192.0.2.50", "2001:db8::50"), pair("10.244.50.1", "fd00:244:0:50::1"), false)
	nobody := party{name: "unreported", unreported: true}
	c.actors = append(c.actors, &actor{party: nobody, node: "far", addresses: pair("10.244.50.99", "fd00:244:0:50::99")})
}

func (c *randomCluster) relabelMachine(name string) {
	c.machines[name].labels = c.dice.labels()
	patch := map[string]*string{"a": nil, "ab": nil}
	for key, value := range c.machines[name].labels {
		patch[key] = &value
	}
	labels, _ := json.Marshal(patch)
	c.API.Patch("/api/v1/nodes/"+name, `{"metadata": {"labels": %s}}`, labels)
}

func (c *randomCluster) clearNetworkPolicies() {
	for name := range c.policies {
		c.API.Policy(name, "")
	}
	clear(c.policies)
}

func (c *randomCluster) mutateClusterPolicies() {
	name := fmt.Sprint("policy-", c.dice.IntN(8))
	spec, exists := c.clusterPolicies[name]
	switch choice := c.dice.IntN(6); {
	case exists && choice == 0:
		delete(c.clusterPolicies, name)
		c.API.ClusterPolicy(name, "")
		return
	case exists && choice == 1:
		other := c.dice.clusterPolicy()
		spec.Tier = other.Tier
		spec.Priority = other.Priority
	case exists && choice == 2:
		slices.Reverse(spec.Ingress)
		slices.Reverse(spec.Egress)
	default:
		spec = c.dice.clusterPolicy()
	}
	c.clusterPolicies[name] = spec
	text, _ := json.Marshal(spec)
	c.API.ClusterPolicy(name, string(text))
}
