// Package nft keeps nftables tables of the inet and netdev families, through netlink. It runs no
// nft program: one version of that can crash on the sets that another has made.
package nft

import (
	"slices"

	"github.com/google/nftables"
)

// Table is a table as it should be.
type Table struct {
	Chains []*Chain
	Sets   []Set
	// Counters names the counters that rules refer to. They go on counting when the table is replaced.
	Counters []string
	// LogChains come with sets and a counter of their own.
	LogChains []LogChain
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
	// Device is for the netdev family.
	Device string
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
	c.Rules = append(c.Rules, Rule{comment: comment, expressions: All(parts...)})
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
		slices.Equal(a.Counters, b.Counters) &&
		slices.Equal(a.LogChains, b.LogChains)
}
