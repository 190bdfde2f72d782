package policy

import (
	"encoding/binary"
	"net/netip"
	"slices"
)

// ruleSet is the ids of some rules, in order. The many addresses that are peers of the same rules share one.
type ruleSet struct {
	ids []uint32
}

// all takes nil for the empty set.
func (r *ruleSet) all() []uint32 {
	if r == nil {
		return nil
	}
	return r.ids
}

// memberships groups addresses by the rules that they are peers of.
type memberships struct {
	// groups is by the bytes of the ids.
	groups map[string]*membership
	// count is the sum of all addresses' rules.
	count int
	// key is room for one of groups.
	key []byte
}

type membership struct {
	rules     *ruleSet
	addresses []netip.Addr
}

// add takes ids in any order, and some perhaps twice. It may change the slice, but does not keep it.
func (m *memberships) add(addr netip.Addr, ids []uint32) {
	slices.Sort(ids)
	ids = slices.Compact(ids)
	m.key = m.key[:0]
	for _, id := range ids {
		m.key = binary.NativeEndian.AppendUint32(m.key, id)
	}
	group := m.groups[string(m.key)]
	if group == nil {
		group = &membership{rules: &ruleSet{ids: slices.Clone(ids)}}
		m.groups[string(m.key)] = group
	}
	group.addresses = append(group.addresses, addr)
	m.count += len(ids)
}
