// Package nft keeps nftables tables of the inet family, through netlink. It runs no
// nft program: one version of that can crash on the sets that another has made.
package nft

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"go4.org/netipx"
)

// Table is a table as it should be.
type Table struct {
	Chains []*Chain
	Sets   []Set
	// Counters names the counters that rules refer to. They go on counting when the table is replaced.
	Counters []string
}

// Chain is a list of rules. Without a Hook, only a jump or goto leads to it.
type Chain struct {
	Name  string
	Hook  Hook
	Rules []Rule
}

// Hook is where the kernel calls a chain.
type Hook struct {
	Type     nftables.ChainType
	Number   nftables.ChainHook
	Priority nftables.ChainPriority
}

// Rule is matches and statements, in the kernel's encoding.
type Rule struct {
	comment     string
	expressions Expr
}

// AddChain adds an empty chain, and returns it.
func (t *Table) AddChain(name string, hook Hook) *Chain {
	chain := &Chain{Name: name, Hook: hook}
	t.Chains = append(t.Chains, chain)
	return chain
}

// AddSet adds a set, and returns it.
func (t *Table) AddSet(set Set) Set {
	t.Sets = append(t.Sets, set)
	return set
}

// Add appends a rule. Its comment, which may be empty, is for whoever lists the table.
func (c *Chain) Add(comment string, parts ...Expr) {
	c.Rules = append(c.Rules, Rule{comment, All(parts...)})
}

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

// element is a range from first to second, a pair of the two, or first and its chain.
type element struct {
	first, second netip.Addr
	chain         string
}

func (e element) compare(other element) int {
	return cmp.Or(e.first.Compare(other.first), e.second.Compare(other.second), cmp.Compare(e.chain, other.chain))
}

func newSet(name string, family Family, kind setKind, elements []element) Set {
	slices.SortFunc(elements, element.compare)
	return Set{name + "-" + family.String(), family, kind, slices.Compact(elements)}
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
	var elements []element
	for _, r := range merged.Ranges() {
		elements = append(elements, element{first: r.From(), second: r.To()})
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
func (s Set) without(other Set) (rest []element) {
	for _, e := range s.elements {
		if _, found := slices.BinarySearchFunc(other.elements, e, element.compare); !found {
			rest = append(rest, e)
		}
	}
	return rest
}

// sameShape reports whether two tables differ at most in the elements of their sets.
func sameShape(a, b *Table) bool {
	sameChain := func(a, b *Chain) bool {
		return a.Name == b.Name && a.Hook == b.Hook && slices.Equal(a.Rules, b.Rules)
	}
	sameSet := func(a, b Set) bool {
		return a.name == b.name && a.kind == b.kind
	}
	return slices.EqualFunc(a.Chains, b.Chains, sameChain) &&
		slices.EqualFunc(a.Sets, b.Sets, sameSet) &&
		slices.Equal(a.Counters, b.Counters)
}
