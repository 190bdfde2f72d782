package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// budget is one of a node's limits, and each policy's share of it.
type budget struct {
	what  string
	limit int
	used  map[*Policy]int
	total int
}

func newBudget(what string, limit int) *budget {
	return &budget{what: what, limit: limit, used: map[*Policy]int{}}
}

func (b *budget) add(p *Policy, amount int) {
	b.used[p] += amount
	b.total += amount
}

// farOver tells whoever counts to stop. What is counted by then shows whom to refuse first.
func (b *budget) farOver() bool { return b.total > 2*b.limit }

// shed returns the policies to refuse, so that the rest are within the limit.
func (b *budget) shed() map[*Policy]error {
	if b.total <= b.limit {
		return nil
	}
	cause := fmt.Errorf("the policies of this node's pods come to over %d %s, and it has a large share", b.limit, b.what)
	refused := map[*Policy]error{}
	left := b.total
	for p := range b.byShare {
		refused[p] = cause
		left -= b.used[p]
		if left <= b.limit {
			break
		}
	}
	return refused
}

// byShare yields the policies in the order in which they are refused: each time the largest of the
// namespace that has the most left, so that no tenant crowds out another with many small ones.
func (b *budget) byShare(yield func(*Policy) bool) {
	type share struct {
		total int
		// policies has the largest first.
		policies []*Policy
	}
	var shares []*share
	byNamespace := map[string]*share{}
	largestFirst := func(p, q *Policy) int { return cmp.Or(cmp.Compare(b.used[q], b.used[p]), byName(p, q)) }
	for _, p := range slices.SortedFunc(maps.Keys(b.used), largestFirst) {
		if byNamespace[p.namespace] == nil {
			byNamespace[p.namespace] = &share{}
			shares = append(shares, byNamespace[p.namespace])
		}
		s := byNamespace[p.namespace]
		s.total += b.used[p]
		s.policies = append(s.policies, p)
	}
	for len(shares) > 0 {
		s := slices.MaxFunc(shares, func(s, t *share) int { return cmp.Compare(s.total, t.total) })
		largest := s.policies[0]
		if s.total == 0 || !yield(largest) {
			return
		}
		s.policies = s.policies[1:]
		s.total -= b.used[largest]
		shares = slices.DeleteFunc(shares, func(s *share) bool { return len(s.policies) == 0 })
	}
}
