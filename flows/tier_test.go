package flows

import (
	"net/netip"
	"slices"
	"testing"

	of "github.com/plait-net/plait/ovs/openflow"
)

func exampleTiers() []of.Flow {
	pod := addr("10.244.1.2")
	web := Identity{Kind: KnownPod, Namespace: 0x1111111111111111, Workload: 0x2222222233333333}
	t := NewTierFlows([]netip.Prefix{prefix("10.244.1.0/24")})

	pass := TierMatch{TierRule{Priority: 10, Slot: 7, Direction: Ingress, Number: 1, Action: Pass}, []Ports{{TCP, 80, 81}}}
	t.AddRule(pass)
	t.AddSubject(pass, pod)
	t.AddPeer(pass, Identity{Kind: KnownPod, Namespace: web.Namespace})

	accept := TierMatch{TierRule: TierRule{Direction: Egress, Number: 1, Case: ByName, Action: Accept}}
	t.AddRule(accept)
	t.AddSubject(accept, pod)
	t.AddPeer(accept, web, Ports{UDP, 53, 53})

	deny := TierMatch{TierRule: TierRule{Tier: Baseline, Priority: 1000, Direction: Egress, Number: 25, Action: Deny}}
	t.AddRule(deny)
	t.AddEverySubject(deny)
	t.AddPeer(deny, Identity{Kind: UnknownPod})
	t.AddNetwork(deny, prefix("192.0.2.0/24"))
	t.AddNetwork(deny, prefix("2001:db8::/32"))

	return slices.Concat(
		t.Flows(),
		TierBypassFlows(Ingress),
		TierBypassFlows(Egress),
		TierDefaultFlows(Ingress),
		TierDefaultFlows(Egress),
		Policies{Audit: true}.GateFlows(Egress, pod),
		Policies{Isolated: [2][]netip.Addr{Ingress: {pod}}}.GateFlows(Ingress, pod),
		SubnetIdentityFlows(Ingress, prefix("10.244.2.0/24")),
		[]of.Flow{web.Flow(Egress, prefix("10.244.2.2/32")), ShutGateFlow(Egress, addr("10.244.1.3"))},
	)
}

func TestTierRulesComeInTheOrderOfTheAPIAndCanBeReadBack(t *testing.T) {
	before := 1 << 16
	for priority := range uint16(LastTierPriority + 1) {
		for number := uint8(1); number <= MostTierRules; number++ {
			for _, action := range []Action{Deny, Pass} {
				rule := TierRule{Baseline, priority, TierSlots - 1 - priority, Egress, number, Case(number % 4), action}
				if got := int(rule.priority()); got >= before || got == priorityMiss {
					t.Fatalf("%+v has the priority %d, after one with %d", rule, got, before)
				}
				before = int(rule.priority())
				if read, ok := TierRuleOf(cookie(KindTier, uint64(rule.ID()))); !ok || read != rule {
					t.Fatalf("%+v reads back as %+v", rule, read)
				}
			}
		}
	}
}
