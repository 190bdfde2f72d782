package netpol

import (
	"net/netip"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// The owners of the policies' flows. Only those of isolation drop, so without any of the others less is allowed.
var (
	bypassOwner = engine.Owner{Kind: "what passes all policies"}
	hostOwner   = engine.Owner{Kind: "what the host judges"}
	rulesOwner  = engine.Owner{Kind: "the policies' rules"}
	portsOwner  = engine.Owner{Kind: "the policies' ports"}
	blocksOwner = engine.Owner{Kind: "the policies' ipBlocks"}
)

var directions = []flows.Direction{flows.Ingress, flows.Egress}

// memberKind is that of the owners which stand for one address each.
const memberKind = "the policies' peer"

// switchRules knows which flows the engine has been asked for.
type switchRules struct {
	// The flows of isolation were made for this scope and these pods.
	audit       auditScope
	podsVersion int

	isolation guards
	// leftToHost is true while the switch passes what the host judges.
	leftToHost bool
}

// leaveToHost has the switch pass what goes through the host, or else judge that too.
func (r *switchRules) leaveToHost(leave bool, wants *engine.Wants) {
	if leave == r.leftToHost {
		return
	}
	r.leftToHost = leave
	var passes []openflow.Flow
	if leave {
		passes = flows.HostJudgesFlows()
	}
	wants.SetFlows(hostOwner, passes)
}

// clear withdraws those that the first update of a store would not replace.
func (r *switchRules) clear(wants *engine.Wants) {
	wants.RemoveFlows(memberKind)
	wants.SetFlows(adoptedDropsOwner, nil)
	wants.SetFlows(adoptedRulesOwner, nil)
}

func (r *switchRules) apply(update policy.Update, audit auditScope, in *engine.Inputs, wants *engine.Wants) {
	p := update.Policies
	if update.Changed {
		wants.SetFlows(bypassOwner, p.BypassFlows())
		wants.SetFlows(rulesOwner, p.RuleFlows())
		setIsolationLabels(p, wants)
	}
	if update.PortsChanged {
		wants.SetFlows(portsOwner, p.PortFlows())
	}
	if update.BlocksChanged {
		wants.SetFlows(blocksOwner, p.BlockFlows())
	}
	if update.Changed || audit != r.audit || in.PodsVersion != r.podsVersion {
		r.audit = audit
		r.podsVersion = in.PodsVersion
		r.isolation.set("the isolation of", isolationFlows(p), in.Pods, wants)
	}
	for _, members := range update.Members {
		for addr, all := range p.Members(members.Addresses, members.Rules) {
			wants.SetFlows(engine.OwnerAt(memberKind, addr), all)
		}
	}
}

// directionOf returns the direction whose table a policy's flow is in.
func directionOf(flow openflow.Flow) flows.Direction {
	if egress := (flows.Policies{}).IsolationFlow(flows.Egress, netip.IPv4Unspecified()); flow.Table == egress.Table {
		return flows.Egress
	}
	return flows.Ingress
}

func isolationFlows(p flows.Policies) map[netip.Addr][]openflow.Flow {
	byAddress := map[netip.Addr][]openflow.Flow{}
	for _, d := range directions {
		for _, addr := range p.Isolated[d] {
			byAddress[addr] = append(byAddress[addr], p.IsolationFlow(d, addr))
		}
	}
	return byAddress
}
