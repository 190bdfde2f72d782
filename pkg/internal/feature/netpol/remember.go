package netpol

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
)

// The bridge's external_ids that name the isolated pods, for an agent that starts without
// the API server. Later releases read them.
const (
	labelIngress = "plait-isolated-ingress"
	labelEgress  = "plait-isolated-egress"
)

// isolation is the values of those labels: addresses, with commas between them.
type isolation struct {
	ingress, egress string
}

func isolationOf(labels map[string]string) isolation {
	return isolation{ingress: labels[labelIngress], egress: labels[labelEgress]}
}

func setIsolationLabels(p flows.Policies, wants *engine.Wants) {
	wants.SetLabel(labelIngress, joinAddresses(p.Isolated[flows.Ingress]))
	wants.SetLabel(labelEgress, joinAddresses(p.Isolated[flows.Egress]))
}

// policies returns those that isolate the pods, and allow nothing.
func (i isolation) policies(audit bool) flows.Policies {
	p := flows.Policies{Audit: audit}
	p.Isolated[flows.Ingress] = splitAddresses(i.ingress)
	p.Isolated[flows.Egress] = splitAddresses(i.egress)
	return p
}

func joinAddresses(addrs []netip.Addr) string {
	texts := make([]string, len(addrs))
	for i, addr := range addrs {
		texts[i] = addr.String()
	}
	return strings.Join(texts, ",")
}

func splitAddresses(list string) (addrs []netip.Addr) {
	for text := range strings.SplitSeq(list, ",") {
		if addr, err := netip.ParseAddr(text); err == nil {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// The owners of the flows that stand in for the policies until those are known.
var (
	adoptedDropsOwner = engine.Owner{Kind: "the isolation that was found"}
	adoptedRulesOwner = engine.Owner{Kind: "the policy rules that were found"}
)

// Adopt keeps the rules that the switch holds, until the policies are known.
// If it has lost them, the pods that the bridge names stay closed.
func (n *netpol) Adopt(in *engine.Inputs, found []openflow.Flow, wants *engine.Wants) {
	n.adoptHostTable(found, wants)
	if n.loaded {
		return
	}
	n.inherited = len(found) > 0
	audit := in.Settings.NetworkPolicy == config.PolicyAudit
	remembered := isolationOf(in.Bridge.Labels).policies(audit)
	remembered.AllInSwitch = true
	in.Isolated = remembered.Isolated[flows.Ingress]

	taken := map[openflow.Key]bool{}
	for _, pass := range flows.HostJudgesFlows() {
		taken[pass.Key()] = true
	}
	var drops, rules []openflow.Flow
	for _, flow := range slices.Concat(remembered.Flows(), found) {
		if !flows.OfPolicies(flow) || taken[flow.Key()] {
			continue
		}
		taken[flow.Key()] = true
		if flows.KindOf(flow.Cookie) == flows.KindPolicy {
			rules = append(rules, flow)
		} else {
			drops = append(drops, flow)
		}
	}
	wants.SetEssential(adoptedDropsOwner, drops)
	wants.SetFlows(adoptedRulesOwner, rules)
}

// adoptHostTable lets the host go on judging if it did so far, until the switch can take over.
// The first release has only one of the flows that show it.
func (n *netpol) adoptHostTable(found []openflow.Flow, wants *engine.Wants) {
	hostJudges := slices.ContainsFunc(flows.HostJudgesFlows(), func(pass openflow.Flow) bool {
		return slices.Contains(found, pass)
	})
	n.handover.set(hostJudges) // the next compile has the last word
	n.flows.leaveToHost(hostJudges, wants)
	n.changed.Raise()
}
