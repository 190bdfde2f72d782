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

// shed returns the policies to refuse, so that the rest are within the limit. It takes the
// largest of the namespace that uses the most, so that no tenant crowds out another with many small ones.
func (b *budget) shed() map[*Policy]error {
	if b.total <= b.limit {
		return nil
	}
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

	cause := fmt.Errorf("the policies of this node's pods come to over %d %s, and it has a large share", b.limit, b.what)
	refused := map[*Policy]error{}
	for left := b.total; left > b.limit; {
		s := slices.MaxFunc(shares, func(s, t *share) int { return cmp.Compare(s.total, t.total) })
		largest := s.policies[0]
		refused[largest] = cause
		s.policies = s.policies[1:]
		s.total -= b.used[largest]
		left -= b.used[largest]
	}
	return refused
}
