package policy

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/plait-net/plait/flows"
)

// DeferTime is how long running pods keep their policies while new ones wait for the list of all Pods.
// After that the new ones hold without those peers.
const DeferTime = time.Minute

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
}

func (n Node) equal(other Node) bool {
	samePod := func(a, b Local) bool {
		return a.Name == b.Name && a.UID == b.UID && slices.Equal(a.Addresses, b.Addresses)
	}
	return slices.Equal(n.Subnets, other.Subnets) && slices.EqualFunc(n.Pods, other.Pods, samePod)
}

// Update is the result of a Compile.
type Update struct {
	// Policies is as it is now. Changed is false if its flows are as before, and BlocksChanged if its BlockFlows are.
	Policies               flows.Policies
	Changed, BlocksChanged bool
	// Members has the rules of each address whose flows may differ.
	Members map[netip.Addr][]*flows.Rule
	// Problems says, for each policy that is not wholly in force here, what is wrong with it.
	Problems []string

	// NeedsPods is true while a rule needs the Pods of the whole cluster.
	// MayNeedPods is true while a policy exists that once did on this node.
	NeedsPods, MayNeedPods bool
	// Waiting has the addresses of the local pods whose policies wait for that list.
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
	// candidates remembers the rules that may have peers in a namespace.
	candidates map[string][]candidate
	needsPods  bool
	waiting    []netip.Addr
	problems   []string
}

// Compile works out what has changed. While it lacks a list that it needs for every pod,
// it changes nothing and returns ErrNotLoaded, with NeedsPods set.
func (s *Store) Compile(node Node) (Update, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.hasLists() {
		return Update{}, ErrNotLoaded
	}
	before := s.compiled
	mayDefer := s.waitingSince.IsZero() || time.Since(s.waitingSince) < DeferTime
	u := Update{Since: s.since}
	u.Changed = s.rulesStale || !node.equal(before.node) || mayDefer != s.deferring
	s.deferring = mayDefer
	for {
		if u.Changed {
			next := s.compileRules(node)
			// At the start, no pod has policies to keep meanwhile.
			if len(next.waiting) > 0 && before.rules == nil {
				return Update{NeedsPods: true}, ErrNotLoaded
			}
			s.replaceRules(next)
		}
		members, withinLimit := s.findMembers()
		if withinLimit {
			u.Members = s.replaceMembers(members)
			break
		}
		u.Changed = true // a policy has been refused
	}
	s.finish(&u, &before)
	return u, nil
}

// hasLists reports whether it can be said which policies select which local pods.
func (s *Store) hasLists() bool {
	if s.policies.objects == nil {
		return false
	}
	return len(s.policies.objects) == 0 || s.own.objects != nil && s.namespaces.objects != nil
}

func (s *Store) finish(u *Update, before *compiled) {
	c := &s.compiled
	s.rulesStale = false
	s.since = time.Time{}
	switch {
	case len(c.waiting) == 0:
		s.waitingSince = time.Time{}
	case s.waitingSince.IsZero():
		s.waitingSince = time.Now()
	}
	if u.Changed {
		u.BlocksChanged = !sameBlocks(before, c)
		for _, p := range slices.SortedFunc(maps.Keys(c.isolated), byName) {
			if problem := s.problemOf(p); problem != "" {
				c.problems = append(c.problems, problem)
			}
		}
	}
	u.Policies = c.policies
	u.Problems = c.problems
	u.NeedsPods = c.needsPods
	u.MayNeedPods = len(s.neededPods) > 0
	u.Waiting = c.waiting
	u.HostVersion = s.hostVersion
}

func (s *Store) compileRules(node Node) compiled {
	c := compiled{
		node:       node,
		local:      map[netip.Addr]*localPod{},
		isolated:   map[*Policy][]netip.Addr{},
		expanded:   map[*Policy]bool{},
		hosts:      map[netip.Addr][]uint32{},
		candidates: map[string][]candidate{},
	}
	pods := s.selectPods(node)
	s.enforceWrittenLimits(pods)
	for p := range s.targetsOf(pods) {
		if s.needsPods(p) {
			c.needsPods = true
			s.neededPods[p.name] = true
		}
	}
	if s.all.objects == nil {
		c.waiting = s.awaitPods(pods, s.deferring)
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
	}
	return c
}

func (c *compiled) addPod(pod *localPod) {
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
	s.touchDifferences(old, &next)
	s.touchDifferences(&next, old)
	if len(old.isolated) > 0 || len(next.isolated) > 0 {
		s.hostVersion++
	}
	s.compiled = next
}

// touchDifferences touches the addresses that concern the pods and rules which one has, and the other lacks.
func (s *Store) touchDifferences(one, other *compiled) {
	// For more rules than this, one look at every address is quicker than a search for each rule's peers.
	const mostSearches = 16
	for addr, pod := range one.local {
		if twin := other.local[addr]; twin == nil || twin.Name != pod.Name || !twin.equal(pod.Pod) {
			s.touch(addr)
		}
	}
	searches := 0
	for id, r := range one.rules {
		if twin := other.rules[id]; twin != nil && twin.grant == r.grant && twin.named == r.named {
			continue
		}
		if len(r.grant.peers) > 0 {
			searches++
		}
		if searches > mostSearches {
			s.membersStale = true
		}
		s.touchPeers(r, one)
	}
}

// sameBlocks reports whether two sets of rules have the same BlockFlows, without the cost of making those.
func sameBlocks(a, b *compiled) bool {
	type use struct {
		id         uint32
		grant      *grant
		ipv4, ipv6 bool
	}
	uses := func(c *compiled) (all []use) {
		for _, r := range c.policies.Rules {
			if len(r.Blocks) > 0 || len(r.ExceptBlocks) > 0 {
				ipv4, ipv6 := slices.ContainsFunc(r.Pods, netip.Addr.Is4), slices.ContainsFunc(r.Pods, netip.Addr.Is6)
				all = append(all, use{id: r.ID, grant: c.rules[r.ID].grant, ipv4: ipv4, ipv6: ipv6})
			}
		}
		return all
	}
	return a.rules != nil && a.policies.Bands() == b.policies.Bands() && slices.Equal(uses(a), uses(b))
}
