package netpol

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// The bridge's external_ids that name the isolated pods, for an agent that starts without
// the API server. Later releases read them.
const (
	labelIngress = "plait-isolated-ingress"
	labelEgress  = "plait-isolated-egress"
)

// deniedLabels are the same for the pods that a cluster policy can deny, by direction.
var deniedLabels = [2]string{flows.Ingress: "plait-denied-ingress", flows.Egress: "plait-denied-egress"}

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
func (i isolation) policies() flows.Policies {
	var p flows.Policies
	p.Isolated[flows.Ingress] = splitAddresses(i.ingress)
	p.Isolated[flows.Egress] = splitAddresses(i.egress)
	return p
}

// among leaves out the addresses that none of the pods has.
func (i isolation) among(local []pods.Pod) isolation {
	held := addressesOf(local)
	isFree := func(addr netip.Addr) bool { return !slices.Contains(held, addr) }
	return isolation{
		ingress: joinAddresses(slices.DeleteFunc(splitAddresses(i.ingress), isFree)),
		egress:  joinAddresses(slices.DeleteFunc(splitAddresses(i.egress), isFree)),
	}
}

func addressesOf(local []pods.Pod) (addrs []netip.Addr) {
	for _, pod := range local {
		addrs = append(addrs, pod.Addresses...)
	}
	return addrs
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
	n.adopted = &adoption{remembered: isolationOf(in.Bridge.Labels), found: found, refusals: refusalsAmong(found)}
	// The first release does not keep these labels, so beside its flows they date from before a rollback.
	outdated := ofFirstRelease(found)
	for d, label := range deniedLabels {
		if outdated {
			wants.SetLabel(label, "")
			continue
		}
		n.adopted.denied[d] = splitAddresses(in.Bridge.Labels[label])
	}
	n.audit.follow(in)
	n.adopted.standIn(n.audit, in, wants)
}

// adoption is what an earlier agent has left.
type adoption struct {
	remembered isolation
	denied     [2][]netip.Addr
	found      []openflow.Flow
	// refusals has the keys of those that drop a pod's packets, or audit them.
	refusals map[openflow.Key]bool
}

func refusalsAmong(found []openflow.Flow) map[openflow.Key]bool {
	keys := map[openflow.Key]bool{}
	for _, flow := range found {
		kind := flows.KindOf(flow.Cookie)
		if flows.OfPolicies(flow) && (kind == flows.KindDrop || kind == flows.KindAudit) {
			keys[flow.Key()] = true
		}
	}
	return keys
}

// denials returns those of the tiers that were found, made anew for the audit scope that p has.
// If the switch has lost one, it shuts the gate of that pod, and also returns the flows which that takes.
func (a *adoption) denials(p flows.Policies, local []pods.Pod) (denials []openflow.Flow) {
	for _, d := range directions {
		anyShut := false
		for _, addr := range addressesOf(local) {
			switch denial := p.DenialFlow(d, addr); {
			case a.refusals[denial.Key()]:
				denials = append(denials, denial)
			case slices.Contains(a.denied[d], addr):
				denials = append(denials, denial, flows.ShutGateFlow(d, addr))
				anyShut = true
			}
		}
		if anyShut {
			denials = append(denials, flows.TierBypassFlows(d)...)
		}
	}
	return denials
}

// isolated returns the policies that isolate the remembered pods, and those whose flows were found. The bridge's
// labels are written after the flows, so they may lack some.
func (a *adoption) isolated(local []pods.Pod) flows.Policies {
	p := a.remembered.policies()
	for _, d := range directions {
		for _, addr := range addressesOf(local) {
			if a.refusals[p.IsolationFlow(d, addr).Key()] && !slices.Contains(p.Isolated[d], addr) {
				p.Isolated[d] = append(p.Isolated[d], addr)
			}
		}
	}
	return p
}

// standIn asks for the flows that were found. It makes those that drop anew, since the audit scope may have changed.
func (a *adoption) standIn(audit auditScope, in *engine.Inputs, wants *engine.Wants) {
	remembered := audit.applyTo(a.isolated(in.Pods))
	remembered.AllInSwitch = true
	in.Isolated = union(remembered.Isolated[flows.Ingress], a.denied[flows.Ingress])

	taken := map[openflow.Key]bool{}
	for _, pass := range flows.HostJudgesFlows() {
		taken[pass.Key()] = true
	}
	var drops, rules []openflow.Flow
	for _, flow := range slices.Concat(remembered.Flows(), a.denials(remembered, in.Pods), a.found) {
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

// ofFirstRelease knows that pipeline by its lack of the table for copies, which all later ones have.
func ofFirstRelease(found []openflow.Flow) bool {
	copies := func(flow openflow.Flow) bool { return flows.OnlyCopies(flow.Table, flow.Cookie) }
	return len(found) > 0 && !slices.ContainsFunc(found, copies)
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
