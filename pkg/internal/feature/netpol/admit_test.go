package netpol

import (
	"net/netip"
	"testing"

	"github.com/plait-net/plait/pkg/internal/pods"
)

func TestNewPodWaitsForTheHostsFirstRulesThatKnowItAndNotForTheLatest(t *testing.T) {
	list := []pods.Pod{{Link: "link", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.2")}}}
	var w waiter
	for _, step := range []struct {
		compiledFor        []pods.Pod
		compiled, enforced int
		awaitList          []netip.Addr
		waits              bool
	}{
		{compiledFor: nil, compiled: 1, enforced: 1, waits: true},
		{compiledFor: list, compiled: 2, enforced: 1, waits: true},
		{compiledFor: list, compiled: 5, enforced: 3, waits: false},
		{compiledFor: list, compiled: 6, enforced: 6, awaitList: list[0].Addresses, waits: true},
		{compiledFor: list, compiled: 7, enforced: 6, waits: true},
		{compiledFor: list, compiled: 8, enforced: 7, waits: false},
	} {
		w.compiled(step.compiledFor, hostVersion{judges: true, version: step.compiled}, step.awaitList)
		if err := w.waiting(list, hostVersion{judges: true, version: step.enforced})["link"]; (err != nil) != step.waits {
			t.Errorf("at %+v, it waits because of %v", step, err)
		}
	}
}
