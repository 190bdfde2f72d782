package hostproxy

import (
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// Why the table does not serve a call. The reasons are named as those of the switch are.
var (
	noLocalEndpoint = host.NewDrop(TableName, "no_local_endpoint",
		"the Service's traffic policy is Local, and only other nodes have endpoints")
	sourceRange = host.NewDrop(TableName, "source_range",
		"its source is not in the Service's loadBalancerSourceRanges")
	noEndpoint = host.Cause{
		Table:    TableName,
		LogChain: nft.LogChain{Name: "no_endpoint", Verdict: nft.Goto(refuseChain())},
		Reason:   "no_endpoint",
		Meaning:  "the Service has no ready endpoint, so the call is refused",
	}
)

// Causes returns those of the table.
func Causes() []host.Cause { return []host.Cause{noLocalEndpoint, sourceRange, noEndpoint} }

// Dropped returns how many packets the table has dropped or refused, by reason.
func Dropped() map[string]uint64 {
	counts, _ := nft.Counts(TableName) // a missing table has none
	dropped := map[string]uint64{}
	for _, cause := range Causes() {
		dropped[cause.Reason] = counts[cause.Reason]
	}
	return dropped
}

func refuseChain() *nft.Chain {
	chain := &nft.Chain{Name: "refuse"}
	chain.Add("", nft.Reset())
	chain.Add("", nft.Reject())
	return chain
}

// addCauses adds the chains in which calls end that are not served.
func addCauses(t *nft.Transaction) {
	t.AddChain(refuseChain())
	for _, cause := range Causes() {
		t.AddCounter(cause.Reason)
		t.AddLogChain(cause.LogChain)
	}
}
