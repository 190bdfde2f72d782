package inspect

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

func TestRulesOfBothKindsWithOneIDAreToldApart(t *testing.T) {
	pod := netip.MustParseAddr("10.244.1.2")
	match := flows.TierMatch{TierRule: flows.TierRule{Direction: flows.Egress, Number: 1, Action: flows.Accept}}
	ids := []uint32{match.ID()}
	g := &glossary{policyByRule: map[uint32]*api.Policy{}}
	g.addPolicies([]api.Policy{{Name: "shop/out", Rules: []api.Rule{{IDs: ids}}}})
	g.clusterPolicies = indexClusterPolicies([]api.ClusterPolicy{{Name: "exits", Rules: []api.ClusterRule{{IDs: ids}}}})

	tier := flows.NewTierFlows(nil)
	tier.AddRule(match)
	tier.AddSubject(match, pod)
	policies := flows.Policies{Rules: []flows.Rule{{ID: match.ID(), Direction: flows.Egress, Pods: []netip.Addr{pod}}}}
	for want, ofKind := range map[string][]openflow.Flow{
		"cluster-policy exits [] [exits]": tier.Flows(),
		"policy shop/out [shop/out] []":   policies.RuleFlows(),
	} {
		for _, flow := range ofKind {
			for _, d := range []Flow{g.describe(openflow.Entry{Flow: flow}), g.describeMissing(flow.String())} {
				if got := fmt.Sprintf("%s %s %v %v", d.Kind, d.Owner, d.Policies, d.ClusterPolicies); got != want {
					t.Errorf("%s is described as %q, want %q", flow, got, want)
				}
			}
		}
	}
}
