package policy

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"maps"
	"net/netip"
	"slices"
	"strings"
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
}

func (n Node) equal(o Node) bool {
	return slices.Equal(n.Subnets, o.Subnets) && slices.EqualFunc(n.Pods, o.Pods, func(a, b Local) bool {
		return a.Name == b.Name && a.UID == b.UID && slices.Equal(a.Addresses, b.Addresses)
	})
}

// rule is a grant as it applies to this node. One with named ports gives a rule for each of their numbers.
type rule struct {
	flows.Rule
	grant *grant
	// port is set for an egress rule whose peers must have that port.
	port NamedPort
}

// compiled is the result of the last Compile that succeeded.
type compiled struct {
	node  Node
	local map[netip.Addr]*Pod
	// selected has the addresses of the pods that each policy isolates here.
	selected map[*Policy][]netip.Addr
	rules    map[uint32]*rule
	policies flows.Policies
	// hosts has the rules with an ipBlock of one address, and candidates the pod selectors that apply in a namespace.
	hosts      map[netip.Addr][]uint32
	candidates map[string][]candidate
	needsPods  bool
	// hostVersion rises whenever ForHost may give another result.
	hostVersion int
}

// Update is what a Compile has changed.
type Update struct {
	// Policies is as it is now. Changed is false if its Flows are as before.
	Policies flows.Policies
	Changed  bool
	// Members has the rules of each address whose flows may differ.
	Members map[netip.Addr][]*flows.Rule
	// NeedsPods is true while a rule needs the Pods of the whole cluster.
	NeedsPods   bool
	HostVersion int
	// Since is when the first of the events arrived.
	Since time.Time
}

// Compile works out what has changed. While it lacks a list that it needs, it
// changes nothing and returns ErrNotLoaded, with NeedsPods set.
func (s *Store) Compile(node Node) (Update, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := &s.compiled
	if s.policies.objects == nil || len(s.policies.objects) > 0 && (s.own.objects == nil || s.namespaces.objects == nil) {
		return Update{}, ErrNotLoaded
	}
	u := Update{Members: map[netip.Addr][]*flows.Rule{}, Since: s.since}
	if s.rulesStale || !node.equal(c.node) {
		next := s.compileRules(node)
		if next.needsPods && s.all.objects == nil {
			return Update{NeedsPods: true}, ErrNotLoaded
		}
		s.adopt(next)
		u.Changed = true
	}
	s.compileMembers(&u)
	s.rulesStale, s.since = false, time.Time{}
	u.Policies, u.NeedsPods, u.HostVersion = c.policies, c.needsPods, c.hostVersion
	return u, nil
}

// adopt takes new rules. Only the peers of those that have come or gone need another look.
func (s *Store) adopt(next compiled) {
	c := &s.compiled
	s.membersStale = s.membersStale || !slices.Equal(c.node.Subnets, next.node.Subnets) || c.policies.Bands() != next.policies.Bands()
	for _, pair := range [...][2]*compiled{{c, &next}, {&next, c}} {
		one, other := pair[0], pair[1]
		for addr, pod := range one.local {
			if twin := other.local[addr]; twin == nil || twin.Name != pod.Name || !twin.equal(pod) {
				s.touch(addr)
			}
		}
		for id, r := range one.rules {
			if twin := other.rules[id]; twin == nil || twin.grant != r.grant || twin.port != r.port {
				s.touchPeers(r, one)
			}
		}
	}
	next.hostVersion = c.hostVersion
	if len(c.selected) > 0 || len(next.selected) > 0 {
		next.hostVersion++
	}
	*c = next
}

func (s *Store) compileRules(node Node) compiled {
	c := compiled{
		node: node, local: map[netip.Addr]*Pod{}, selected: map[*Policy][]netip.Addr{},
		rules: map[uint32]*rule{}, hosts: map[netip.Addr][]uint32{}, candidates: map[string][]candidate{},
	}
	byNamespace := map[string][]*Pod{}
	for _, local := range node.Pods {
		namespace, _, _ := strings.Cut(local.Name, "/")
		pod := &Pod{Namespace: namespace, Name: local.Name, UID: local.UID, Addresses: local.Addresses}
		if object := s.own.objects[local.Name]; object != nil && (local.UID == "" || local.UID == object.UID) {
			pod.Labels, pod.Ports = object.Labels, object.Ports
		} else if last := s.compiled.local[local.Addresses[0]]; last != nil && last.Name == pod.Name && last.UID == pod.UID {
			pod.Labels, pod.Ports = last.Labels, last.Ports // it outlives its object, as after a forced delete
		}
		byNamespace[namespace] = append(byNamespace[namespace], pod)
		for _, addr := range local.Addresses {
			c.local[addr] = pod
		}
	}
	var relevant []*Policy
	for _, p := range s.policies.objects {
		if len(byNamespace[p.namespace]) > 0 {
			relevant = append(relevant, p)
		}
	}
	// In order of name, so that every start resolves a clash of ids alike.
	slices.SortFunc(relevant, func(a, b *Policy) int { return cmp.Compare(a.name, b.name) })
	for _, p := range relevant {
		var targets []*Pod
		for _, pod := range byNamespace[p.namespace] {
			// A pod whose labels are unknown might be selected, so it is isolated.
			selected := p.pods.selects(pod.Labels)
			if selected {
				targets = append(targets, pod)
			}
			if selected || !pod.Labels.known() {
				c.selected[p] = append(c.selected[p], pod.Addresses...)
			}
		}
		for d, grants := range p.grants {
			if p.isolates[d] {
				c.policies.Isolated[d] = append(c.policies.Isolated[d], c.selected[p]...)
			}
			for _, g := range grants {
				if len(targets) > 0 {
					c.needsPods = c.needsPods || g.needsPods()
					s.compileGrant(&c, g, targets)
				}
			}
		}
	}
	for d := range c.policies.Isolated {
		slices.SortFunc(c.policies.Isolated[d], netip.Addr.Compare)
		c.policies.Isolated[d] = slices.Compact(c.policies.Isolated[d])
	}
	return c
}

func (s *Store) compileGrant(c *compiled, g *grant, targets []*Pod) {
	add := func(port NamedPort, ports []flows.Ports, targets []*Pod) {
		hash := fnv.New32a()
		hash.Write(fmt.Appendf(nil, "%s %d %d %s %d %d", g.policy.name, g.direction, g.index, port.Name, port.Protocol, port.Number))
		r := &rule{grant: g, Rule: flows.Rule{ID: hash.Sum32(), Direction: g.direction, Ports: ports}}
		for r.ID == 0 || c.rules[r.ID] != nil {
			r.ID++
		}
		for _, pod := range targets {
			r.Pods = append(r.Pods, pod.Addresses...)
		}
		if g.direction == flows.Egress {
			r.port = port
		}
		for _, block := range g.blocks {
			switch {
			case r.port.Number != 0: // only pods have named ports
			case block.IsSingleIP():
				c.hosts[block.Addr()] = append(c.hosts[block.Addr()], r.ID)
			default:
				r.Blocks = append(r.Blocks, block)
			}
		}
		c.rules[r.ID], c.policies.Rules = r, append(c.policies.Rules, r.Rule)
	}
	if g.anyPort || len(g.ports) > 0 {
		add(NamedPort{}, g.ports, targets)
	}
	for _, name := range g.names {
		// A name is looked up in the pod that the connection goes to.
		servers := map[uint16][]*Pod{}
		for _, pod := range c.localPods(g.direction, targets) {
			for _, port := range pod.Ports {
				if port.PortName == name && !slices.Contains(servers[port.Number], pod) {
					servers[port.Number] = append(servers[port.Number], pod)
				}
			}
		}
		if g.direction == flows.Egress {
			for _, number := range slices.AppendSeq(slices.Collect(maps.Keys(servers)), maps.Keys(s.numbers[name])) {
				servers[number] = targets
			}
		}
		for _, number := range slices.Sorted(maps.Keys(servers)) {
			add(NamedPort{name, number}, []flows.Ports{{Protocol: name.Protocol, First: number, Last: number}}, servers[number])
		}
	}
}

// localPods returns the pods of this node that a connection under a rule can go to.
func (c *compiled) localPods(d flows.Direction, targets []*Pod) []*Pod {
	if d == flows.Ingress {
		return targets
	}
	return slices.Collect(maps.Values(c.local))
}
