package host

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"go4.org/netipx"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
)

const (
	policyTable = "plait-policy"
	// The counters of the packets that no rule allows.
	deniedCounter  = "denied"
	auditedCounter = "audited"
	// The maps of the pods that are isolated for egress, and of those among them whose isolation only counts.
	isolatedMap = "isolated"
	auditedMap  = "audited"
)

// PolicyRules enforces egress rules on what pods send into the host. That is for an agent which leaves Services
// to kube-proxy: its switch sees only their addresses, and never their backends. It is not safe for concurrent use.
type PolicyRules struct {
	*nft.Keeper
}

// NewPolicyRules returns rules that call changed, which must not block, when another program has touched their table.
func NewPolicyRules(conn *nft.Conn, changed func()) PolicyRules {
	return PolicyRules{conn.Keeper(policyTable, changed)}
}

// Keep changes the table in one transaction. Without a pod that is isolated for egress there is none.
func (p PolicyRules) Keep(want flows.Policies, out *keep.Outcome) error {
	if len(want.Isolated[flows.Egress]) == 0 {
		removed, err := p.Remove()
		if removed {
			out.Changed("removed nftables table inet %s", policyTable)
		}
		return err
	}
	result, err := p.Sync(policyTableFor(want))
	ReportTable(policyTable, p.Touched(), result, out)
	return err
}

// Covers reports whether the table that an earlier agent left is still there, and judges each of the pods
// that want isolates for egress, and audits none that want enforces.
func (p PolicyRules) Covers(want flows.Policies) bool {
	if !p.Inherited() {
		return false
	}
	judged, judgedErr := nft.MapKeys(policyTable, "") // the first release's maps have no names
	audited, auditedErr := nft.MapKeys(policyTable, auditedMap)
	isOpen := func(pod netip.Addr) bool { return !judged[pod] || audited[pod] && !want.Audits(pod) }
	return judgedErr == nil && auditedErr == nil && !slices.ContainsFunc(want.Isolated[flows.Egress], isOpen)
}

// Unallowed returns how many packets no egress rule has allowed: those that were dropped, and those that were only counted.
func Unallowed() (denied, audited uint64) {
	counts, _ := nft.Counts(policyTable) // a missing table has none
	return counts[deniedCounter], counts[auditedCounter]
}

func policyTableFor(p flows.Policies) *nft.Table {
	t := &nft.Table{Counters: []string{deniedCounter, auditedCounter}}
	for _, cause := range policyCauses {
		t.LogChains = append(t.LogChains, cause.LogChain)
	}
	priority := *nftables.ChainPriorityFilter - 5
	egress := t.AddChain("egress", nft.Hook{})
	forward := t.AddChain("forward", filterHook(nftables.ChainHookForward, priority))
	input := t.AddChain("input", filterHook(nftables.ChainHookInput, priority))

	egress.Add("", nft.Reply(), nft.Accept())
	egress.Add("", nft.Related(), nft.Accept())
	chains := addPodChains(t, p, addUnallowed(t, p))
	for _, family := range []nft.Family{nft.IPv4, nft.IPv6} {
		selves := t.AddSet(nft.SelfPairs("selves", family, p.Isolated[flows.Egress]))
		forward.Add("a pod always reaches itself, through a Service too", fromGateway, nft.PairIn(selves), nft.Accept())
		egress.Add("", nft.Source.Dispatch(t.AddSet(nft.ChainMap(isolatedMap, family, chains))))
	}
	forward.Add("what the switch does not deliver itself", fromGateway, nft.Jump(egress))
	input.Add("what is for this node", fromGateway, nft.Jump(egress))
	return t
}

// addUnallowed adds the chain for the packets that no rule allows, and returns it.
func addUnallowed(t *nft.Table, p flows.Policies) *nft.Chain {
	audit := t.AddChain("auditing", nft.Hook{})
	audit.Add("", nft.Count(auditedCounter), nft.Established(), egressOngoing.Goto())
	audit.Add("", egressAudited.Goto())
	audited := map[netip.Addr]string{}
	for _, pod := range p.Isolated[flows.Egress] {
		if p.Audits(pod) {
			audited[pod] = audit.Name
		}
	}
	unallowed := t.AddChain("unallowed", nft.Hook{})
	for _, family := range []nft.Family{nft.IPv4, nft.IPv6} {
		unallowed.Add("", nft.Source.Dispatch(t.AddSet(nft.ChainMap(auditedMap, family, audited))))
	}
	unallowed.Add("", nft.Count(deniedCounter), egressDenied.Goto())
	return unallowed
}

// addPodChains returns the chain of each pod that is isolated for egress.
// Pods with the same rules share one, so a packet meets only its own pod's rules.
func addPodChains(t *nft.Table, p flows.Policies, unallowed *nft.Chain) map[netip.Addr]string {
	rulesOf := map[netip.Addr][]int{}
	for i, rule := range p.Rules {
		for _, addr := range rule.Pods {
			rulesOf[addr] = append(rulesOf[addr], i)
		}
	}
	type peersKey struct {
		rule   uint32
		family nft.Family
	}
	peers := map[peersKey]nft.Set{}
	peersOf := func(rule flows.Rule, family nft.Family) nft.Set {
		key := peersKey{rule.ID, family}
		if _, exists := peers[key]; !exists {
			peers[key] = t.AddSet(nft.RangesOf(fmt.Sprint("rule-", rule.ID), family, addressesOf(rule)))
		}
		return peers[key]
	}

	byPod := map[netip.Addr]string{}
	byRules := map[string]string{}
	for _, addr := range p.Isolated[flows.Egress] {
		family := nft.FamilyOf(addr)
		key := fmt.Sprint(family, rulesOf[addr])
		if byRules[key] == "" {
			chain := t.AddChain(fmt.Sprint("pods-", len(byRules)), nft.Hook{})
			for _, i := range rulesOf[addr] {
				toPeers := nft.Destination.Set(nft.Is, peersOf(p.Rules[i], family))
				for _, ports := range portMatches(p.Rules[i].Ports) {
					chain.Add("", toPeers, ports, nft.Accept())
				}
			}
			chain.Add("", nft.Goto(unallowed))
			byRules[key] = chain.Name
		}
		byPod[addr] = byRules[key]
	}
	return byPod
}

// addressesOf returns all that a rule's blocks hold.
func addressesOf(rule flows.Rule) *netipx.IPSet {
	// The builders fail only for prefixes that are invalid, and leave those out.
	var all netipx.IPSetBuilder
	for _, prefix := range rule.Blocks {
		all.AddPrefix(prefix)
	}
	for _, block := range rule.ExceptBlocks {
		var rest netipx.IPSetBuilder
		rest.AddPrefix(block.CIDR)
		for _, except := range block.Except {
			rest.RemovePrefix(except)
		}
		set, _ := rest.IPSet()
		all.AddSet(set)
	}
	set, _ := all.IPSet()
	return set
}

// portMatches returns a match for each range, or one for every packet if there is none.
func portMatches(ranges []flows.Ports) (matches []nft.Expr) {
	if len(ranges) == 0 {
		return []nft.Expr{nft.All()}
	}
	for _, ports := range ranges {
		matches = append(matches, nft.All(nft.Protocol(uint8(ports.Protocol)), nft.DestinationPorts(ports.First, ports.Last)))
	}
	return matches
}
