package flows

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"
	"sort"

	of "github.com/plait-net/plait/ovs/openflow"
)

// ExceptBlock is a range of addresses with holes in it. It costs a few flows for each hole,
// where the prefixes around a hole would cost up to one for each bit of its length.
//
// A first lookup in the policy table finds the longest prefix of any ExceptBlock that holds the
// peer's address, and puts its number into a register. In the second, rules match ranges of those numbers.
type ExceptBlock struct {
	CIDR netip.Prefix
	// Except has prefixes within CIDR. All prefixes are masked.
	Except []netip.Prefix
}

// addExceptBlocks adds the clauses of one direction's ExceptBlocks, and returns the flows of the first lookup.
func (p Policies) addExceptBlocks(c *clauses, d Direction) []of.Flow {
	var numbers numbering
	for _, block := range p.exceptBlocks(d) {
		numbers = append(numbers, block.CIDR)
		numbers = append(numbers, block.Except...)
	}
	slices.SortFunc(numbers, byAddress)
	numbers = slices.Compact(numbers)

	register := d.blockRegister()
	for rule, block := range p.exceptBlocks(d) {
		for _, allowed := range numbers.spansOf(block) {
			for term := range cover(register, allowed.first, allowed.last) {
				c.add(rule, clausePeers, of.Where(term))
			}
		}
	}
	r := &rules{cookie: KindPolicy.Cookie()}
	for i, prefix := range numbers {
		unnumbered := d.peer(prefix, register.Is(0), state(0, of.CTReply))
		number := of.Set(register.Is(uint64(i + 1)))
		r.add(d.table(), priorityLongestPrefix+uint16(prefix.Bits()), unnumbered, of.Do(number, of.Resubmit(d.table())))
	}
	return r.flows
}

// exceptBlocks yields those of a direction's rules, but for families that a rule's pods lack.
func (p Policies) exceptBlocks(d Direction) iter.Seq2[*Rule, ExceptBlock] {
	return func(yield func(*Rule, ExceptBlock) bool) {
		for i := range p.Rules {
			rule := &p.Rules[i]
			if rule.Direction != d || len(rule.ExceptBlocks) == 0 {
				continue
			}
			served := rule.families()
			for _, block := range rule.ExceptBlocks {
				if slices.Contains(served, familyOf(block.CIDR.Addr())) && !yield(rule, block) {
					return
				}
			}
		}
	}
}

// numbering has prefixes in the order of byAddress. Each one's number is its index plus one.
type numbering []netip.Prefix

// byAddress puts each prefix right before those within it.
func byAddress(a, b netip.Prefix) int {
	return cmp.Or(a.Addr().Compare(b.Addr()), cmp.Compare(a.Bits(), b.Bits()))
}

// span is a range of numbers.
type span struct {
	first, last uint64
}

// within returns the numbers of a prefix and of those within it.
func (n numbering) within(prefix netip.Prefix) span {
	index, _ := slices.BinarySearchFunc(n, prefix, byAddress)
	count := sort.Search(len(n)-index, func(i int) bool { return !prefix.Contains(n[index+i].Addr()) })
	return span{first: uint64(index + 1), last: uint64(index + count)}
}

// spansOf returns the numbers that stand for a block's addresses.
func (n numbering) spansOf(block ExceptBlock) (allowed []span) {
	rest := n.within(block.CIDR)
	for _, except := range slices.SortedFunc(slices.Values(block.Except), byAddress) {
		hole := n.within(except)
		if hole.first > rest.first {
			allowed = append(allowed, span{first: rest.first, last: hole.first - 1})
		}
		rest.first = max(rest.first, hole.last+1)
	}
	if rest.first <= rest.last {
		allowed = append(allowed, rest)
	}
	return allowed
}
