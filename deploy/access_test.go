package deploy

import (
	"strings"
	"testing"
)

func TestAgentsMayPatchNodesOnlyIfConfinedOrAllocating(t *testing.T) {
	const profile = "settings.profiles[0].name=a,settings.profiles[0].nodeSelector.a=b,settings.profiles[0].allocateSubnets=true"
	for values, want := range map[string]bool{
		"admissionPolicy=true":                               true,
		"admissionPolicy=false,settings.allocateSubnets=off": false,
		"admissionPolicy=false":                              false,
		"admissionPolicy=false,settings.allocateSubnets=true,settings.clusterCIDR=10.244.0.0/16": true,
		"admissionPolicy=false,settings.clusterCIDR=10.244.0.0/16," + profile:                    true,
	} {
		if strings.Contains(render(t, "plait.yaml", "--set", values), "resources: [nodes]\n    verbs: [patch]") != want {
			t.Errorf("with %s, the grant should be %t", values, want)
		}
	}
}
