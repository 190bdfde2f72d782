package deploy

import (
	"strings"
	"testing"
)

func TestAgentsMayPatchNodesOnlyIfConfinedOrAllocating(t *testing.T) {
	for values, want := range map[string]bool{
		"admissionPolicy=true":  true,
		"admissionPolicy=false": false,
		"admissionPolicy=false,settings.allocateSubnets=true,settings.clusterCIDR=10.244.0.0/16":             true,
		"admissionPolicy=false,settings.profiles[0].allocateSubnets=true,settings.clusterCIDR=10.244.0.0/16": true,
	} {
		if strings.Contains(render(t, "plait.yaml", "--set", values), "resources: [nodes]\n    verbs: [patch]") != want {
			t.Errorf("with %s, the grant should be %t", values, want)
		}
	}
}
