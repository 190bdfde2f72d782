package inspect

import (
	"cmp"
	"net/netip"
	"regexp"
	"slices"
	"strconv"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

// glossary has the names for the numbers in flows: tables, ports, cookies and the ids of rules.
type glossary struct {
	openflow.Names
	// owners has the name of each pod, peer and Service, by the cookie of its flows.
	owners          map[openflow.Cookie]string
	policies        []api.Policy
	policyByRule    map[uint32]*api.Policy
	clusterPolicies clusterPolicies
	podNames        map[netip.Addr]string

	// Each of these is set if names of its kind could not be had.
	policiesErr error
	podsErr     error
	peersErr    error
	servicesErr error
}

// glossary gathers the names that can be had, except those of Services, which may be very many.
// It works without the agent, and then has fewer.
func (n *node) glossary() *glossary {
	g := &glossary{
		Names:           n.bridgeNames(),
		owners:          map[openflow.Cookie]string{},
		policyByRule:    map[uint32]*api.Policy{},
		clusterPolicies: n.clusterPolicies(),
		podNames:        map[netip.Addr]string{},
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

// ownerErrors returns the value of Reply.OwnerErrors for the flows of a switch.
func (g *glossary) ownerErrors(entries []openflow.Entry) map[string]string {
	texts := map[string]string{}
	errs := map[string]error{KindPolicy: g.policiesErr, KindPod: g.podsErr, KindPeer: g.peersErr, KindService: g.servicesErr}
	if slices.ContainsFunc(entries, func(entry openflow.Entry) bool { return ofTiers(entry.Cookie) }) {
		errs[KindClusterPolicy] = g.clusterPolicies.err
	}
	for kind, err := range errs {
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
		name := cmp.Or(pod.Name, address.String())
		g.owners[flows.PodCookie(address)] = name
		for _, address := range pod.Addresses {
			g.podNames[address] = name
			g.owners[sizeLimitCookie(netip.PrefixFrom(address, address.BitLen()))] = name
		}
	}
}

func (g *glossary) addPeers(peers []api.Node) {
	for _, peer := range peers {
		for _, subnet := range peer.Subnets {
			g.owners[flows.PeerCookie(subnet)] = peer.Name
			g.owners[sizeLimitCookie(subnet)] = peer.Name
		}
	}
}

func sizeLimitCookie(destination netip.Prefix) openflow.Cookie {
	return flows.SizeLimit{Destination: destination}.Flows()[0].Cookie
}

// addServices takes the result of a request for Services.
func (g *glossary) addServices(services []api.Service, err error) {
	g.servicesErr = err
	for _, service := range services {
		g.owners[flows.ServiceCookie(service.UID)] = service.Name
	}
}

// learnedCookie matches an action that learns a flow. Its group is that flow's cookie.
var learnedCookie = regexp.MustCompile(`learn\([^)]*cookie=(0x[0-9a-f]+)`)

// addLearned gives the flows that a Service's flow learns the same owner.
func (g *glossary) addLearned(cookie openflow.Cookie, actions string) {
	if flows.KindOf(cookie) != flows.KindService {
		return
	}
	if groups := learnedCookie.FindStringSubmatch(actions); groups != nil {
		learned, _ := strconv.ParseUint(groups[1], 0, 64)
		g.owners[openflow.Cookie(learned)] = g.owners[cookie]
	}
}

func isLearned(cookie openflow.Cookie) bool { return flows.KindOf(cookie) == flows.KindLearned }

var kindNames = map[flows.Kind]string{
	flows.KindPipeline:  KindPipeline,
	flows.KindDrop:      KindDrop,
	flows.KindPeer:      KindPeer,
	flows.KindPod:       KindPod,
	flows.KindPolicy:    KindPolicy,
	flows.KindTier:      KindClusterPolicy,
	flows.KindService:   KindService,
	flows.KindLearned:   KindLearned,
	flows.KindCopy:      KindCopy,
	flows.KindSizeLimit: KindSizeLimit,
	flows.KindOperator:  KindOperator,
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
	if name := g.clusterPolicies.nameOf(cookie); name != "" {
		return KindClusterPolicy, name
	}
	kind = cmp.Or(kindNames[flows.KindOf(cookie)], KindForeign)
	return kind, g.owners[cookie]
}
