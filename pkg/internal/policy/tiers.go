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
	subjectsStale bool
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
	subnets         []netip.Prefix
	servicesUnknown bool
	// lacking has the lists that the policies have had to go without.
	lacking lists
}

// lists is a set of those that are watched only while a rule needs them.
type lists struct {
	pods, nodes bool
}

func (a lists) with(b lists) lists { return lists{pods: a.pods || b.pods, nodes: a.nodes || b.nodes} }
func (a lists) without(b lists) lists {
	return lists{pods: a.pods && !b.pods, nodes: a.nodes && !b.nodes}
}

// needs returns the lists that the policy's rules take their peers from.
func (p *ClusterPolicy) needs() (needs lists) {
	for _, r := range p.rules {
		if p.refusal == nil && r.flaw == nil {
			needs = needs.with(lists{pods: len(r.pods) > 0, nodes: len(r.nodes) > 0})
		}
	}
	return needs
}

func newTiers() tiers {
	return tiers{
		stalePolicies:   map[string]bool{},
		selected:        map[string]selection{},
		staleSelections: map[string]bool{},
		levels:          newLevels(),
		peers:           newPeerTables(),
	}
}

// selectSubjects is the first step. It takes the local pods, and returns the lists that their policies need.
func (s *Store) selectSubjects(local map[netip.Addr]*localPod) (needs lists) {
	t := &s.tiers
	if t.subjectsStale {
		for name := range s.clusterPolicies.objects {
			t.stalePolicies[name] = true
		}
		t.subjectsStale = false
	}
	for name := range t.stalePolicies {
		t.staleSelections[name] = true
		delete(t.selected, name)
		p := s.clusterPolicies.objects[name]
		if subjects := s.subjectsOf(p, local); len(subjects) > 0 {
			t.selected[name] = selection{ClusterPolicy: p, subjects: subjects}
			s.noteNeeds(name, p.needs())
		}
	}
	clear(t.stalePolicies)
	for _, p := range t.selected {
		needs = needs.with(p.needs())
	}
	return needs
}

// subjectsOf takes nil for a policy that has gone.
func (s *Store) subjectsOf(p *ClusterPolicy, local map[netip.Addr]*localPod) map[netip.Addr]subject {
	subjects := map[netip.Addr]subject{}
	for addr, pod := range local {
		if p == nil || pod.Namespace == "" {
			continue
		}
		if selects, mightSelect := p.subject.selects(s.namespaces.objects[pod.Namespace].Labels, pod.Labels); mightSelect {
			subjects[addr] = subject{ports: pod.Ports, unsure: !selects}
		}
	}
	return subjects
}

// lacking returns those of some lists that have not arrived.
func (s *Store) lacking(needs lists, node Node) lists {
	return needs.without(lists{
		pods:  s.all.objects != nil && s.namespaces.objects != nil && node.PeersVersion != 0,
		nodes: s.nodes.objects != nil,
	})
}

// placeTiers is the second step. It returns the flows of the parts that may differ.
func (s *Store) placeTiers(node Node, lacking lists) map[Part][]openflow.Flow {
	t := &s.tiers
	changed := map[Part][]openflow.Flow{}
	t.setTerms(tierTerms{subnets: node.Subnets, servicesUnknown: node.ServicesUnknown, lacking: lacking})
	placedAny := len(t.staleSelections) > 0
	toAdd := t.removeOutdated()

	t.levels.followIdentities(s.updatePeerTables(node, t.peerDirections(), changed))
	if t.nodesStale {
		t.levels.followNodes(s.nodes.objects)
		t.nodesStale = false
	}
	for _, p := range toAdd {
		t.levels.add(t.newPlacement(p), t.peers.identities, s.nodes.objects)
		t.levels.shed() // at once, so that memory stays within the limit too
	}
	if len(t.levels.stale) > 0 && t.levels.shed() || placedAny {
		t.problems = t.findProblems()
	}

	for part := range t.levels.stale {
		changed[part.name()] = part.flows(t.levels.byLevel[part.level], node.Subnets)
	}
	t.levels.stale = map[levelPart]bool{}
	return changed
}

// setTerms has all policies placed anew if the terms have changed.
func (t *tiers) setTerms(next tierTerms) {
	old := t.terms
	if slices.Equal(old.subnets, next.subnets) && old.servicesUnknown == next.servicesUnknown && old.lacking == next.lacking {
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
		if old != nil && !old.retry && old.ClusterPolicy == next.ClusterPolicy && old.hasUnsure() == next.hasUnsure() {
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

var errLacksList = errors.New("the list of all Pods or Nodes, which its peers are in, has not arrived from the API server")

func (t *tiers) newPlacement(s selection) *placement {
	p := &placement{selection: s, refused: s.refusal}
	if needs := s.needs(); needs.without(t.terms.lacking) != needs {
		p.refused = cmp.Or(p.refused, errLacksList)
	}
	if t.terms.servicesUnknown {
		p.egressFlaw = errServicesUnknown
	}
	return p
}

// peerDirections returns those in which a rule has pods for peers.
func (t *tiers) peerDirections() (inUse []flows.Direction) {
	for _, d := range directions {
		selectsPods := func(r *clusterRule) bool { return r.direction == d && r.flaw == nil && len(r.pods) > 0 }
		for _, p := range t.selected {
			if p.refusal == nil && slices.ContainsFunc(p.rules, selectsPods) {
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

// compileTiers adds the cluster policies to an update. While a list that they need is missing, they stay as they are,
// since without their peers they would cut connections that they allow. All pods wait meanwhile.
func (s *Store) compileTiers(node Node, u *Update) {
	t := &s.tiers
	needs := s.selectSubjects(s.compiled.local)
	lacking := s.lacking(needs, node)
	u.NeedsPods = u.NeedsPods || needs.pods
	u.NeedsNodes = needs.nodes
	u.NeedsPeers = needs.pods

	lacksLabels := len(t.selected) > 0 && (s.own.objects == nil || s.namespaces.objects == nil)
	if lacking != (lists{}) || lacksLabels {
		u.Waiting = slices.Concat(u.Waiting, t.waiting(s.compiled.local, node.Impatient))
	}
	if node.Impatient || lacking == (lists{}) && !lacksLabels {
		u.Tiers.Flows = s.placeTiers(node, lacking)
	}
	for _, d := range directions {
		u.Tiers.Gated[d] = slices.SortedFunc(maps.Keys(t.levels.gated[d]), netip.Addr.Compare)
		u.Tiers.Denied[d] = slices.SortedFunc(maps.Keys(t.levels.denied[d]), netip.Addr.Compare)
	}
	u.Problems = slices.Concat(t.problems, u.Problems)
}

// waiting returns the addresses that wait for a list. Once the policies hold without it, only their own pods do.
func (t *tiers) waiting(local map[netip.Addr]*localPod, impatient bool) (addrs []netip.Addr) {
	for addr := range local {
		isSubject := false
		for _, p := range t.selected {
			_, selected := p.subjects[addr]
			isSubject = isSubject || selected
		}
		if isSubject || !impatient {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
