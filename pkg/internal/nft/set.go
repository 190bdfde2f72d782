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
	return cmp.Or(e.first.Compare(other.first), e.second.Compare(other.second), cmp.Compare(e.chain, other.chain))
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
	// The kernel refuses ranges that overlap, so they are merged first.
	var builder netipx.IPSetBuilder
	for _, prefix := range prefixes {
		if FamilyOf(prefix.Addr()) == family {
			builder.AddPrefix(prefix)
		}
	}
	merged, _ := builder.IPSet() // it leaves out what is invalid
	return RangesOf(name, family, merged)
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
	var rest []element
	for _, e := range s.elements {
		if _, found := slices.BinarySearchFunc(other.elements, e, element.compare); !found {
			rest = append(rest, e)
		}
	}
	return rest
}
