package host

import (
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// Cause is why one of Plait's nftables tables drops or audits packets. Those end in its chain, which logs some of them.
type Cause struct {
	Table string
	nft.LogChain
	// Reason is the short name that metrics and plaitctl watch show, and Meaning is that in words.
	Reason, Meaning string
	// Audited is true if the packets pass.
	Audited bool
	// Ongoing is true if they are of established connections, so that one says as much as all.
	Ongoing bool
}

// NewDrop returns the cause of a drop, whose chain and counter are named after the reason.
func NewDrop(table, reason, meaning string) Cause {
	return Cause{Table: table, LogChain: nft.LogChain{Name: reason, Verdict: nft.Drop()}, Reason: reason, Meaning: meaning}
}

// Apply is the statement that counts a packet under the reason, and sends it to the chain.
func (c Cause) Apply() nft.Expr { return nft.All(nft.Count(c.Reason), c.Goto()) }

// The causes in the node's table.
var (
	forgedSource = NewDrop(tableName, ForgedSource,
		"it came from outside the cluster, under the address of a pod or of this node")
	forgedTunnel = NewDrop(tableName, "forged_tunnel",
		"it would be taken for a node's tunnel packet, which only the switch may send")
	unmasqueraded = NewDrop(tableName, "unmasqueraded",
		"it fits no connection, as a late FIN does not, and so would leave the cluster under the pod's address")
	exemptCall = NewDrop(tableName, ExemptCall,
		"a pod on another node sent it under its own address, to an address of this node that its Node does not list")
	unencrypted = NewDrop(tableName, "unencrypted",
		"it is for a pod on another node, and the host's routes would send it there without encryption")

	firewallCauses = []Cause{forgedSource, forgedTunnel, unmasqueraded, exemptCall, unencrypted}
)

// The causes in the policies' table. Established connections have limits of their own, so that a busy one hides no new call.
var (
	egressDenied  = NewDrop(policyTable, flows.Egress.Drop().String(), flows.Egress.Drop().Meaning())
	egressAudited = newAudit("audited", false)
	egressOngoing = newAudit("audited_ongoing", true)

	policyCauses = []Cause{egressDenied, egressAudited, egressOngoing}
)

func newAudit(chain string, ongoing bool) Cause {
	cause := egressDenied
	cause.LogChain = nft.LogChain{Name: chain, Verdict: nft.Accept()}
	cause.Audited = true
	cause.Ongoing = ongoing
	return cause
}

// Causes returns those of this package's tables.
func Causes() []Cause { return slices.Concat(firewallCauses, policyCauses) }
