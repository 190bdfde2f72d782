package policy

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
)

// TierUpdate is what a Compile says of the cluster policies.
type TierUpdate struct {
	// Flows has those of each part that may differ. A part that has gone has none.
	Flows map[Part][]openflow.Flow
	// Gated has, for each direction, the local addresses that some rule is for. Denied has those that one can deny.
	Gated, Denied [2][]netip.Addr
}

// tiers compiles the cluster policies. It does so in two steps: which local pods each one selects,
// and, once the lists that those policies need are there, their flows.
type tiers struct {
	// What has changed since the first step was last taken.
	staleSubjects map[netip.Addr]bool
	stalePolicies map[string]bool
	// selected has its result: the policies that select a pod here, by name.
	selected map[string]selection

	// What has changed since the second step was last taken.
	staleSelections map[string]bool
	nodesStale      bool
	// terms is what the policies in levels were placed under.
	terms    tierTerms
	levels   levels
	peers    peerTables
	problems []string
}

// tierTerms is what bears on all policies' flows.
type tierTerms struct {
	subnets           []netip.Prefix
	servicesForbidden bool
	// lacking has the lists that the policies have had to go without.
	lacking lists
}

func newTiers() tiers {
	return tiers{
		staleSubjects:   map[netip.Addr]bool{},
		stalePolicies:   map[string]bool{},
		selected:        map[string]selection{},
		staleSelections: map[string]bool{},
		levels:          newLevels(),
		peers:           newPeerTables(),
	}
}

// compileTiers adds the cluster policies to an update. While a list that they need is missing, those in the switch
// stay, since without their peers the new ones would cut connections that they allow. All pods wait meanwhile.
func (s *Store) compileTiers(node Node, u *Update) {
	t := &s.tiers
	needs := s.selectSubjects(s.compiled.local)
	lacking := s.lacking(needs, node)
	lacksLabels := len(t.selected) > 0 && (s.own.objects == nil || s.namespaces.objects == nil)
	waits := lacking != lists{} || lacksLabels
	if waits {
		u.Waiting = slices.Concat(u.Waiting, t.waiting(s.compiled.local, node.Impatient))
	}
	if waits && !node.Impatient {
		u.Tiers.Flows = s.holdTiers(node)
	} else {
		u.Tiers.Flows = s.placeTiers(node, lacking)
	}
	u.NeedsPeers = needs.pods || len(t.peers.inUse) > 0
	u.NeedsPods = u.NeedsPods || u.NeedsPeers
	u.NeedsNodes = needs.nodes
	for _, d := range directions {
		u.Tiers.Gated[d] = slices.SortedFunc(maps.Keys(t.levels.gated[d]), netip.Addr.Compare)
		u.Tiers.Denied[d] = slices.SortedFunc(maps.Keys(t.levels.denied[d]), netip.Addr.Compare)
	}
	u.Problems = slices.Concat(t.problems, u.Problems)
}

// placeTiers is the second step. It returns the flows of the parts that may differ.
func (s *Store) placeTiers(node Node, lacking lists) map[Part][]openflow.Flow {
	t := &s.tiers
	t.setTerms(tierTerms{subnets: node.Subnets, servicesForbidden: node.ServicesForbidden, lacking: lacking})
	anySelection := len(t.staleSelections) > 0
	toAdd := t.removeOutdated()
	changed := s.followPeers(node, t.peerDirections())
	for _, p := range toAdd {
		t.levels.add(t.newPlacement(p), t.peers.identities, s.nodes.objects)
		t.levels.shed() // at once, so that memory stays within the limit too
	}
	if anySelection {
		t.problems = t.findProblems()
	}
	t.makeStaleParts(changed)
	return changed
}

// holdTiers stands in for the second step. The policies that are in the switch stay, and follow their pods and peers.
func (s *Store) holdTiers(node Node) map[Part][]openflow.Flow {
	t := &s.tiers
	for name, p := range t.levels.byName {
		t.staleSelections[name] = true
		t.levels.setSubjects(p, s.subjectsOf(p.ClusterPolicy, s.compiled.local))
	}
	changed := s.followPeers(node, t.peers.inUse)
	t.makeStaleParts(changed)
	return changed
}

// followPeers brings the peers of the policies in the switch up to date. It returns the Peer tables' parts that may differ.
func (s *Store) followPeers(node Node, inUse []flows.Direction) map[Part][]openflow.Flow {
	t := &s.tiers
	changed := map[Part][]openflow.Flow{}
	t.levels.followIdentities(s.updatePeerTables(node, inUse, changed))
	if t.nodesStale && s.nodes.objects != nil {
		t.levels.followNodes(s.nodes.objects)
		t.nodesStale = false
	}
	return changed
}

// makeStaleParts adds their flows to changed, once the policies are within the node's limit.
func (t *tiers) makeStaleParts(changed map[Part][]openflow.Flow) {
	if len(t.levels.stale) == 0 {
		return
	}
	if t.levels.shed() {
		t.problems = t.findProblems()
	}
	for part := range t.levels.stale {
		changed[part.name()] = part.flows(t.levels.byLevel[part.level], t.terms.subnets)
	}
	t.levels.stale = map[levelPart]bool{}
}

// setTerms has all policies placed anew if the terms have changed.
func (t *tiers) setTerms(next tierTerms) {
	old := t.terms
	sameLists := old.servicesForbidden == next.servicesForbidden && old.lacking == next.lacking
	if sameLists && slices.Equal(old.subnets, next.subnets) {
		return
	}
	t.terms = next
	for name, p := range t.levels.byName {
		t.levels.remove(p)
		t.staleSelections[name] = true
	}
}

// reconsider gives the policies that this node has refused another chance at the next step, and reports whether there are any.
func (t *tiers) reconsider() (found bool) {
	for name, p := range t.levels.byName {
		if p.refused != nil && p.refusal == nil {
			p.retry = true
			t.staleSelections[name] = true
			found = true
		}
	}
	return found
}

// removeOutdated takes out the policies that have changed or gone, and returns those that must be added, by name.
// A policy stays if only its subjects differ.
func (t *tiers) removeOutdated() (toAdd []selection) {
	for _, name := range slices.Sorted(maps.Keys(t.staleSelections)) {
		old := t.levels.byName[name]
		next, isSelected := t.selected[name]
		if old != nil && !old.retry && old.ClusterPolicy == next.ClusterPolicy {
			t.levels.setSubjects(old, next.subjects)
			continue
		}
		if old != nil {
			t.levels.remove(old)
		}
		if isSelected {
			toAdd = append(toAdd, next)
		}
	}
	clear(t.staleSelections)
	return toAdd
}

var (
	errLacksList         = errors.New("the list of all Pods or Nodes, which its peers are in, has not arrived")
	errLacksServices     = errors.New("the Services have not arrived, so the agent cannot tell where a call leads")
	errServicesForbidden = errors.New("this agent may not read Services, so it cannot tell where a call leads")
)

func (t *tiers) newPlacement(s selection) *placement {
	p := &placement{selection: s, refused: s.refusal}
	lacking := t.terms.lacking
	if s.needs.pods && lacking.pods || s.needs.nodes && lacking.nodes {
		p.refused = cmp.Or(p.refused, errLacksList)
	}
	switch {
	case t.terms.servicesForbidden:
		p.egressFlaw = errServicesForbidden
	case lacking.services:
		p.egressFlaw = errLacksServices
	}
	return p
}

// peerDirections returns those in which a rule has pods for peers.
func (t *tiers) peerDirections() (inUse []flows.Direction) {
	for _, d := range directions {
		for _, p := range t.selected {
			if p.hasPodPeers[d] {
				inUse = append(inUse, d)
				break
			}
		}
	}
	return inUse
}

func (t *tiers) findProblems() (all []string) {
	const most = 20
	for _, p := range t.levels.inOrder() {
		problem := p.problem()
		if problem != "" && len(all) == most {
			return append(all, "more ClusterNetworkPolicies fail closed, wholly or in part")
		}
		if problem != "" {
			all = append(all, problem)
		}
	}
	return all
}
