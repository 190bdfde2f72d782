package inspect

import (
	"cmp"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

// glossary has the names for the numbers in flows: tables, ports, cookies and the ids of rules.
type glossary struct {
	openflow.Names
	// owners has the name of each pod and peer, by the cookie of its flows.
	owners       map[openflow.Cookie]string
	policies     []api.Policy
	policyByRule map[uint32]*api.Policy

	// Each of these is set if names of its kind could not be had.
	policiesErr error
	podsErr     error
	peersErr    error
}

// glossary gathers the names that can be had. It works without the agent, and then has fewer.
func (n *node) glossary() *glossary {
	g := &glossary{
		Names:        n.bridgeNames(),
		owners:       map[openflow.Cookie]string{},
		policyByRule: map[uint32]*api.Policy{},
	}
	policies, err := withTimeout(n.ctx, n.agent.Policies)
	g.policiesErr = err
	g.addPolicies(policies)

	pods, err := n.pods()
	g.podsErr = err
	g.addPods(pods)

	// Without the agent's list, peers are known only by their addresses.
	_, membersErr := n.members()
	peers, err := n.peers()
	g.peersErr = cmp.Or(membersErr, err)
	g.addPeers(peers)
	return g
}

// ownerErrors returns the value of Reply.OwnerErrors.
func (g *glossary) ownerErrors() map[string]string {
	texts := map[string]string{}
	for kind, err := range map[string]error{KindPolicy: g.policiesErr, KindPod: g.podsErr, KindPeer: g.peersErr} {
		if err != nil {
			texts[kind] = err.Error()
		}
	}
	return texts
}

// bridgeNames returns the names of the bridge's tables and ports.
func (n *node) bridgeNames() openflow.Names {
	state := n.bridgeState()
	names := openflow.Names{Tables: state.Tables, Ports: map[openflow.Port]string{}}
	if len(names.Tables) == 0 {
		names.Tables = flows.Tables()
	}
	for name, port := range state.Ports {
		names.Ports[port.Number] = name
	}
	return names
}

func (g *glossary) addPolicies(policies []api.Policy) {
	g.policies = policies
	for i, policy := range policies {
		for _, rule := range policy.Rules {
			for _, id := range rule.IDs {
				g.policyByRule[id] = &policies[i]
			}
		}
	}
}

func (g *glossary) addPods(pods []api.Pod) {
	for _, pod := range pods {
		address := pod.Addresses[0]
		g.owners[flows.PodCookie(address)] = cmp.Or(pod.Name, address.String())
	}
}

func (g *glossary) addPeers(peers []api.Node) {
	for _, peer := range peers {
		for _, subnet := range peer.Subnets {
			g.owners[flows.PeerCookie(subnet)] = peer.Name
		}
	}
}

var kindNames = map[flows.Kind]string{
	flows.KindPipeline: KindPipeline,
	flows.KindDrop:     KindDrop,
	flows.KindPeer:     KindPeer,
	flows.KindPod:      KindPod,
	flows.KindPolicy:   KindPolicy,
	flows.KindOperator: KindOperator,
}

// owner returns the values of Flow.Kind and Flow.Owner for a cookie.
func (g *glossary) owner(cookie openflow.Cookie) (kind, owner string) {
	if drop, ok := flows.DropOf(cookie); ok {
		return KindDrop, drop.String()
	}
	if drop, ok := flows.AuditOf(cookie); ok {
		return KindAudit, drop.String()
	}
	if policy := g.policyByRule[flows.RuleOf(cookie)]; policy != nil {
		return KindPolicy, policy.Name
	}
	kind = cmp.Or(kindNames[flows.KindOf(cookie)], KindForeign)
	return kind, g.owners[cookie]
}
