package nft

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// Set is a named set or map with the addresses of one family.
type Set struct {
	name   string
	family Family
	kind   setKind
	// elements is in the order of element.compare.
	elements []element
}

type setKind uint8

const (
	kindRanges setKind = iota
	kindPairs
	kindChains
)

// element is one entry of a set. By the set's kind, it is the range from
// first to second, the pair of the two, or the chain that first leads to.
type element struct {
	first  netip.Addr
	second netip.Addr
	chain  string
}

func (e element) compare(other element) int {
	if e.first != other.first {
		return e.first.Compare(other.first)
	}
	return cmp.Or(e.second.Compare(other.second), cmp.Compare(e.chain, other.chain))
}

// setName returns the name of the family's one of two sets that are alike.
func (f Family) setName(name string) string { return name + "-" + f.String() }

func newSet(name string, family Family, kind setKind, elements []element) Set {
	slices.SortFunc(elements, element.compare)
	return Set{
		name:     family.setName(name),
		family:   family,
		kind:     kind,
		elements: slices.Compact(elements),
	}
}

// Ranges returns a set of those prefixes that are of the family. They may overlap.
func Ranges(name string, family Family, prefixes []netip.Prefix) Set {
	elements := make([]element, 0, len(prefixes))
	for _, prefix := range prefixes {
		if prefix.IsValid() && FamilyOf(prefix.Addr()) == family {
			r := netipx.RangeOfPrefix(prefix)
			elements = append(elements, element{first: r.From(), second: r.To()})
		}
	}
	set := newSet(name, family, kindRanges, elements)
	set.elements = joinRanges(set.elements)
	return set
}

// joinRanges takes them in order, and joins those that overlap or touch. The kernel refuses ranges that overlap.
func joinRanges(ranges []element) []element {
	joined := ranges[:0]
	for _, next := range ranges {
		last := len(joined) - 1
		switch {
		case last < 0 || joined[last].second.Less(next.first.Prev()):
			joined = append(joined, next)
		case joined[last].second.Less(next.second):
			joined[last].second = next.second
		}
	}
	return joined
}

// RangesOf returns a set of those addresses that are of the family.
func RangesOf(name string, family Family, addresses *netipx.IPSet) Set {
	var elements []element
	for _, r := range addresses.Ranges() {
		if FamilyOf(r.From()) == family {
			elements = append(elements, element{first: r.From(), second: r.To()})
		}
	}
	return newSet(name, family, kindRanges, elements)
}

// SelfPairs returns a set in which each address of the family is paired with itself.
func SelfPairs(name string, family Family, addrs []netip.Addr) Set {
	var elements []element
	for _, addr := range addrs {
		if FamilyOf(addr) == family {
			elements = append(elements, element{first: addr, second: addr})
		}
	}
	return newSet(name, family, kindPairs, elements)
}

// ChainMap returns a map that leads each address of the family to a chain.
func ChainMap(name string, family Family, chains map[netip.Addr]string) Set {
	var elements []element
	for addr, chain := range chains {
		if FamilyOf(addr) == family {
			elements = append(elements, element{first: addr, chain: chain})
		}
	}
	return newSet(name, family, kindChains, elements)
}

// without returns the elements of s that other lacks.
func (s Set) without(other Set) []element {
	rest := make([]element, 0, max(len(s.elements)-len(other.elements), 0))
	others := other.elements
	for _, e := range s.elements {
		for len(others) > 0 && others[0].compare(e) < 0 {
			others = others[1:]
		}
		if len(others) == 0 || others[0] != e {
			rest = append(rest, e)
		}
	}
	return rest
}
