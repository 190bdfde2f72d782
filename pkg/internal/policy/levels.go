package policy

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"maps"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
)

// The limits of a node on cluster policies, which docs/limits.md states.
const (
	// mostTierMatches counts each rule's subjects, networks, node addresses, namespaces, workloads and ports.
	mostTierMatches = 500_000
	// mostInLevel keeps the conjunctions of a shared flow within what one flow can hold.
	mostInLevel = 1_000
	// crowdSlot is shared by the policies past that limit. They all deny everything, so their rules may share ids.
	crowdSlot = flows.TierSlots - 1
)

// levels has the cluster policies that are in the switch, and notes which of their flows must be made anew.
type levels struct {
	// mostMatches is mostTierMatches, but in tests.
	mostMatches int

	byName map[string]*placement
	// byLevel has each level's in the order of their slots.
	byLevel map[level][]*placement
	stale   map[levelPart]bool

	// gated counts, for each direction and address, the policies that have rules for it, and denied those that can deny.
	gated, denied [2]map[netip.Addr]int
}

func newLevels() levels {
	return levels{
		mostMatches: mostTierMatches,
		byName:      map[string]*placement{},
		byLevel:     map[level][]*placement{},
		stale:       map[levelPart]bool{},
		gated:       [2]map[netip.Addr]int{{}, {}},
		denied:      [2]map[netip.Addr]int{{}, {}},
	}
}

// add takes a placement that has its selection and its flaws, and works out the rest.
func (l *levels) add(p *placement, known identities, nodes map[string]LabelledNode) {
	p.slot = l.freeSlot(p.ClusterPolicy)
	if p.slot == crowdSlot {
		p.refused = cmp.Or(p.refused, fmt.Errorf("over %d policies of its tier and priority select pods here", mostInLevel))
	}
	for _, r := range p.rules {
		p.addMatches(r)
	}
	p.selectNodes(nodes)
	p.peers = map[flows.Identity][]peerUse{}
	if !l.selectAllPeers(p, known) {
		l.add(&placement{selection: p.selection, refused: l.errTooLarge()}, known, nodes)
		return
	}
	p.weigh()

	l.byName[p.name] = p
	at, _ := slices.BinarySearchFunc(l.byLevel[p.level], p.slot, compareSlot)
	l.byLevel[p.level] = slices.Insert(l.byLevel[p.level], at, p)
	l.account(p, +1)
}

func (l *levels) remove(p *placement) {
	delete(l.byName, p.name)
	l.byLevel[p.level] = slices.DeleteFunc(l.byLevel[p.level], func(other *placement) bool { return other == p })
	if len(l.byLevel[p.level]) == 0 {
		delete(l.byLevel, p.level)
	}
	l.account(p, -1)
}

func compareSlot(p *placement, slot uint16) int { return cmp.Compare(p.slot, slot) }

// at returns the policy that has a slot, or nil.
func (l *levels) at(place level, slot uint16) *placement {
	if i, found := slices.BinarySearchFunc(l.byLevel[place], slot, compareSlot); found {
		return l.byLevel[place][i]
	}
	return nil
}

// freeSlot goes by the hash of the policy's name, so that an agent which restarts gives it the same.
func (l *levels) freeSlot(p *ClusterPolicy) uint16 {
	if taken, _ := slices.BinarySearchFunc(l.byLevel[p.level], crowdSlot, compareSlot); taken >= mostInLevel {
		return crowdSlot
	}
	hash := fnv.New32a()
	hash.Write([]byte(p.name))
	slot := uint16(hash.Sum32() % crowdSlot)
	for l.at(p.level, slot) != nil {
		slot = (slot + 1) % crowdSlot
	}
	return slot
}

// selectAllPeers stops once the policy alone is past the node's limit, and then returns false.
func (l *levels) selectAllPeers(p *placement, known identities) bool {
	if !p.needs.pods {
		return true
	}
	for _, namespace := range known.namespaces {
		p.selectPeers(namespace, namespace.workloads)
		if p.peerUses > l.mostMatches {
			return false
		}
	}
	return true
}

func (l *levels) errTooLarge() error {
	return fmt.Errorf("the cluster policies of this node's pods come to over %d matches, and it has a large share", l.mostMatches)
}

// account takes +1 for a policy that has come, and -1 for one that has gone.
func (l *levels) account(p *placement, by int) {
	l.stale[levelPart{level: p.level}] = true
	for id := range p.peers {
		l.stale[levelPart{level: p.level, peer: id}] = true
	}
	l.accountSubjects(p, slices.Collect(maps.Keys(p.subjects)), by)
}

func (l *levels) accountSubjects(p *placement, addrs []netip.Addr, by int) {
	for _, addr := range addrs {
		l.stale[levelPart{level: p.level, subject: addr}] = true
	}
	count := func(counts map[netip.Addr]int) {
		for _, addr := range addrs {
			counts[addr] += by
			if counts[addr] == 0 {
				delete(counts, addr)
			}
		}
	}
	inForce := p.inForce()
	for _, d := range directions {
		if slices.ContainsFunc(inForce, func(m *tierMatch) bool { return m.Direction == d }) {
			count(l.gated[d])
		}
		if slices.ContainsFunc(inForce, func(m *tierMatch) bool { return m.Direction == d && m.Action == flows.Deny }) {
			count(l.denied[d])
		}
	}
}

// setSubjects touches only the flows of those that differ, unless the first unsure one has come or the last has gone.
func (l *levels) setSubjects(p *placement, subjects map[netip.Addr]subject) {
	old, next := p.selection, selection{ClusterPolicy: p.ClusterPolicy, subjects: subjects}
	otherMatches := old.hasUnsure() != next.hasUnsure()
	if otherMatches {
		l.stale[levelPart{level: p.level}] = true
	}
	differing := func(one, other selection) (addrs []netip.Addr) {
		for addr, subject := range one.subjects {
			if twin, exists := other.subjects[addr]; !exists || !twin.equal(subject) || otherMatches {
				addrs = append(addrs, addr)
			}
		}
		return addrs
	}
	l.accountSubjects(p, differing(old, next), -1)
	p.selection = next
	l.accountSubjects(p, differing(next, old), +1)
	p.weigh()
}

// followIdentities has every policy look at the workloads that have come and gone.
func (l *levels) followIdentities(changes identityChanges) {
	added := map[*peerNamespace]map[flows.Identity]*workload{}
	for _, w := range changes.added {
		if added[w.namespace] == nil {
			added[w.namespace] = map[flows.Identity]*workload{}
		}
		added[w.namespace][w.id] = w
	}
	for _, p := range l.byName {
		var touched []flows.Identity
		// Those that have gone come first, since one may have gone and come back.
		for _, w := range changes.removed {
			if p.forgetPeer(w.id) {
				touched = append(touched, w.id)
			}
			if len(w.namespace.workloads) == 0 && p.forgetPeer(w.namespace.id) {
				touched = append(touched, w.namespace.id)
			}
		}
		for namespace, workloads := range added {
			touched = append(touched, p.selectPeers(namespace, workloads)...)
		}
		for _, id := range touched {
			l.stale[levelPart{level: p.level, peer: id}] = true
		}
	}
}

func (l *levels) followNodes(nodes map[string]LabelledNode) {
	for _, p := range l.byName {
		if p.selectNodes(nodes) {
			p.weigh()
			l.stale[levelPart{level: p.level}] = true
		}
	}
}

// shed refuses the largest policies until the rest are within the node's limit, and reports whether it had to.
func (l *levels) shed() (refusedAny bool) {
	for {
		var largest *placement
		total, most := 0, 0
		for _, p := range l.byName {
			weight := p.weight()
			total += weight
			if p.refused == nil && (largest == nil || weight > most || weight == most && p.name < largest.name) {
				largest, most = p, weight
			}
		}
		if total <= l.mostMatches || largest == nil {
			return refusedAny
		}
		l.remove(largest)
		l.add(&placement{selection: largest.selection, refused: l.errTooLarge()}, identities{}, nil)
		refusedAny = true
	}
}

// inOrder returns the policies in the order in which they are applied.
func (l *levels) inOrder() []*placement {
	return slices.SortedFunc(maps.Values(l.byName), func(a, b *placement) int {
		return cmp.Or(a.compare(b.level), cmp.Compare(a.name, b.name))
	})
}
