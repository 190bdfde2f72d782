package agent

import (
	"net/netip"
	"testing"

	"github.com/plait-net/plait/pkg/internal/pods"
)

func TestNewPodWaitsForTheHostsFirstRulesThatKnowItAndNotForTheLatest(t *testing.T) {
	pod := pods.Pod{Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.2")}}
	policed := policyCheck(pod)
	for _, step := range []struct {
		judged     []pods.Pod
		needs, has int
		want       bool
	}{{nil, 1, 1, false}, {[]pods.Pod{pod}, 2, 1, false}, {[]pods.Pod{pod}, 5, 3, true}} {
		if policed(&state{judged: step.judged, hostNeeds: policing{version: step.needs}, hostHas: policing{version: step.has}}) != step.want {
			t.Errorf("wrong at %+v", step)
		}
	}
}
