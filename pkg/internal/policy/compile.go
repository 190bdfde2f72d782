package policy

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/plait-net/plait/flows"
)

// Local is a pod that is attached to this node.
type Local struct {
	// Name is namespace/name, or "" if it is no Pod.
	Name string
	// UID is "" if it is not known.
	UID       string
	Addresses []netip.Addr
}

// Node is this node as it is now. Within its subnets, its own pods alone say who has an address.
type Node struct {
	Subnets []netip.Prefix
	Pods    []Local
	// Impatient is true once the wait for the list of all Pods has lasted too long.
	// Policies that need it then hold without those peers, for running pods too.
	Impatient bool

	// The rest matters only to cluster policies.
	// PeerSubnets returns those of the other nodes. PeersVersion is 0 until they are known, and rises when they may differ.
	PeerSubnets  func() []netip.Prefix
	PeersVersion int
	// The switch does not see where a call to a Service leads while ServicesPending is true, since their list
	// has yet to arrive, or while ServicesForbidden is.
	ServicesPending, ServicesForbidden bool
}

// equal reports whether the NetworkPolicies come to the same on both.
func (n Node) equal(other Node) bool {
	samePod := func(a, b Local) bool {
		return a.Name == b.Name && a.UID == b.UID && slices.Equal(a.Addresses, b.Addresses)
	}
	return n.Impatient == other.Impatient &&
		slices.Equal(n.Subnets, other.Subnets) &&
		slices.EqualFunc(n.Pods, other.Pods, samePod)
}

// Members is some addresses, and all the rules that they are peers of.
type Members struct {
	Addresses []netip.Addr
	Rules     []*flows.Rule
}

// Update is the result of a Compile.
type Update struct {
	// Policies is as it is now. Changed is false if its flows are as before,
	// and the other two if its BlockFlows or its PortFlows are.
	Policies                             flows.Policies
	Changed, BlocksChanged, PortsChanged bool
	// Members has the addresses whose flows may differ.
	Members []Members
	Tiers   TierUpdate
	// Problems says what is wrong with the policies that are not wholly in force here.
	Problems []string

	// NeedsPods is true while a rule needs the Pods of the whole cluster.
	// MayNeedPods is true while a policy exists that once did on this node.
	NeedsPods, MayNeedPods bool
	// NeedsNodes and MayNeedNodes are the same for the Nodes. NeedsPeers is true while Node.PeerSubnets matters.
	NeedsNodes, MayNeedNodes, NeedsPeers bool
	// Waiting has the addresses of the local pods whose policies wait for one of those lists.
	Waiting []netip.Addr

	HostVersion int
	// Since is when the first of the events arrived.
	Since time.Time
}

// compiled is the rules of a node.
type compiled struct {
	node  Node
	local map[netip.Addr]*localPod
	// isolated has the addresses of the pods that each policy isolates here.
	isolated map[*Policy][]netip.Addr
	// expanded has the policies whose rules are in force.
	expanded map[*Policy]bool
	rules    map[uint32]*rule
	policies flows.Policies
	// hosts has the rules with an ipBlock of one address.
	hosts map[netip.Addr][]uint32
	// podPeers has the grants whose peers are pods, with their rules.
	podPeers []*podPeers
	// namespaces has those of the local pods.
	namespaces map[string]bool
	// namesEgressPorts is true if the rules follow from the named ports in the cluster.
	namesEgressPorts bool
	needsPods        bool
	waiting          []netip.Addr
	problems         []string
}

// Compile works out what has changed.
//
// The first needs every list that the node's policies need, since its result replaces the flows that an
// earlier agent left. Until then it returns ErrNotLoaded, and says what it needs and who is Waiting.
func (s *Store) Compile(node Node) (Update, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.compiled
	isFirst := before.rules == nil
	if isFirst && !s.hasFirstLists() {
		return Update{}, ErrNotLoaded
	}
	changed := s.rulesStale || !node.equal(before.node)
	if changed {
		next := s.compileRules(node)
		if isFirst {
			if u := s.firstNeeds(&next); len(u.Waiting) > 0 {
				return u, ErrNotLoaded
			}
		}
		s.replaceRules(next)
	}
	members, exceeded := s.findMembers()
	for exceeded != nil {
		s.enforce(exceeded)
		s.replaceRules(s.compileRules(node))
		changed = true
		members, exceeded = s.findMembers()
	}

	c := &s.compiled
	u := Update{Changed: changed, Members: s.replaceMembers(members), Since: s.since}
	s.rulesStale = false
	s.since = time.Time{}
	if changed {
		u.BlocksChanged = !sameUses(&before, c, hasBlocks)
		u.PortsChanged = !sameUses(&before, c, hasPorts)
		c.problems = s.problems()
	}
	u.Policies = c.policies
	u.Problems = c.problems
	u.NeedsPods = c.needsPods
	u.Waiting = c.waiting
	u.HostVersion = s.hostVersion
	s.compileTiers(node, &u)
	u.MayNeedPods = len(s.neededPods) > 0
	u.MayNeedNodes = len(s.neededNodes) > 0
	return u, nil
}

// firstNeeds returns the lists that the first rules need, and the addresses that wait for one.
func (s *Store) firstNeeds(first *compiled) Update {
	for name := range s.clusterPolicies.objects {
		s.tiers.stalePolicies[name] = true
	}
	needs := s.selectSubjects(first.local)
	u := Update{NeedsPods: first.needsPods || needs.pods, NeedsNodes: needs.nodes, NeedsPeers: needs.pods, Waiting: first.waiting}
	if s.lacking(needs, first.node) != (lists{}) {
		u.Waiting = slices.Collect(maps.Keys(first.local))
	}
	return u
}

// hasFirstLists reports whether it can be said which policies select which local pods.
func (s *Store) hasFirstLists() bool {
	if s.policies.objects == nil || s.clusterPolicies.objects == nil {
		return false
	}
	return len(s.policies.objects)+len(s.clusterPolicies.objects) == 0 || s.own.objects != nil && s.namespaces.objects != nil
}

func (s *Store) compileRules(node Node) compiled {
	c := compiled{
		node:       node,
		local:      make(map[netip.Addr]*localPod, len(node.Pods)),
		isolated:   map[*Policy][]netip.Addr{},
		expanded:   map[*Policy]bool{},
		hosts:      map[netip.Addr][]uint32{},
		namespaces: map[string]bool{},
	}
	pods := s.selectPods(node)
	s.enforceWrittenLimits(pods)
	for p := range s.targetsOf(pods) {
		if s.needsPods(p) {
			c.needsPods = true
			s.neededPods[p.name] = true
		}
	}
	if s.all.objects == nil || s.namespaces.objects == nil {
		c.waiting = s.awaitPeers(pods, !node.Impatient)
	}
	for _, pod := range pods {
		c.addPod(pod)
	}
	for _, d := range directions {
		slices.SortFunc(c.policies.Isolated[d], netip.Addr.Compare)
	}
	c.addRules(s.buildRules(pods))
	for p := range s.targetsOf(pods) {
		c.expanded[p] = true
		c.namesEgressPorts = c.namesEgressPorts || slices.ContainsFunc(p.expand().grants, (*grant).namesEgressPorts)
	}
	return c
}

func (c *compiled) addPod(pod *localPod) {
	c.namespaces[pod.Namespace] = true
	for _, addr := range pod.Addresses {
		c.local[addr] = pod
	}
	for _, p := range pod.isolatedBy {
		c.isolated[p] = append(c.isolated[p], pod.Addresses...)
	}
	for _, d := range directions {
		if slices.ContainsFunc(pod.isolatedBy, func(p *Policy) bool { return p.isolates[d] }) {
			c.policies.Isolated[d] = append(c.policies.Isolated[d], pod.Addresses...)
		}
	}
}

func (c *compiled) addRules(rules []*rule) {
	c.policies.Rules = make([]flows.Rule, len(rules))
	c.rules = assignIDs(rules, c.policies.Bands())
	c.podPeers = groupByGrant(rules)
	for i, r := range rules {
		c.policies.Rules[i] = r.Rule
		if r.needsPort() {
			continue
		}
		for _, addr := range r.grant.blocks.hosts {
			c.hosts[addr] = append(c.hosts[addr], r.ID)
		}
	}
}

// replaceRules takes new rules. Only the peers of those that have come or gone need another look.
func (s *Store) replaceRules(next compiled) {
	old := &s.compiled
	if !slices.Equal(old.node.Subnets, next.node.Subnets) || old.policies.Bands() != next.policies.Bands() {
		s.membersStale = true
	}
	if !slices.Equal(old.node.Subnets, next.node.Subnets) {
		s.touchAllIdentities()
	}
	s.touchDifferences(old, &next)
	s.touchDifferences(&next, old)
	if len(old.isolated) > 0 || len(next.isolated) > 0 {
		s.hostVersion++
	}
	s.compiled = next
}

// touchDifferences touches the addresses that concern the pods and rules which one has, and the other lacks.
func (s *Store) touchDifferences(one, other *compiled) {
	// For more selectors than this, one look at every address is quicker than a search for each one's pods.
	const mostSearches = 16
	for addr, pod := range one.local {
		if twin := other.local[addr]; twin == nil || twin.Name != pod.Name || !twin.equal(pod.Pod) {
			s.touch(addr)
			s.tiers.staleSubjects[addr] = true
		}
	}
	grants := map[*grant]bool{}
	searches := 0
	for id, r := range one.rules {
		if twin := other.rules[id]; twin != nil && twin.grant == r.grant && twin.named == r.named {
			continue
		}
		if !grants[r.grant] {
			grants[r.grant] = true
			searches += len(r.grant.peers)
		}
		if r.byPortAlone() || searches > mostSearches {
			s.membersStale = true
		}
	}
	if s.membersStale {
		return
	}
	for g := range grants {
		s.touchPeers(g, one)
	}
}

func hasBlocks(r *rule) bool { return len(r.Blocks) > 0 || len(r.ExceptBlocks) > 0 }
func hasPorts(r *rule) bool  { return len(r.Ports) > 0 }

// sameUses reports whether the rules that count are the same in two compiles, but for their pods.
// Their flows for blocks or ports are then the same too, and need not be made again.
func sameUses(a, b *compiled, counts func(*rule) bool) bool {
	type use struct {
		id         uint32
		grant      *grant
		named      NamedPort
		ipv4, ipv6 bool
	}
	uses := func(c *compiled) (all []use) {
		for _, listed := range c.policies.Rules {
			if r := c.rules[listed.ID]; counts(r) {
				ipv4 := slices.ContainsFunc(r.Pods, netip.Addr.Is4)
				ipv6 := slices.ContainsFunc(r.Pods, netip.Addr.Is6)
				all = append(all, use{id: r.ID, grant: r.grant, named: r.named, ipv4: ipv4, ipv6: ipv6})
			}
		}
		return all
	}
	return a.rules != nil && a.policies.Bands() == b.policies.Bands() && slices.Equal(uses(a), uses(b))
}
