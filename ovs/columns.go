package ovs

import (
	"encoding/json"
	"slices"

	"github.com/plait-net/plait/ovs/ovsdb"
)

// members is a column that may have many values. It decodes the diffs of ovsdb.ApplyDiffs.
type members[T comparable] []T

func (m *members[T]) UnmarshalJSON(b []byte) error {
	var changed ovsdb.Set[T]
	if err := json.Unmarshal(b, &changed); err != nil {
		return err
	}
	// No value is twice in a diff, so only the members from before it need a look.
	var come []T
	for _, value := range changed {
		if i := slices.Index(*m, value); i >= 0 {
			*m = slices.Delete(*m, i, i+1)
		} else {
			come = append(come, value)
		}
	}
	*m = append(*m, come...)
	return nil
}

// pairs is a column of keys and values. It decodes the diffs of ovsdb.ApplyDiffs.
type pairs[K ~string | ~int, V comparable] map[K]V

func (p *pairs[K, V]) UnmarshalJSON(b []byte) error {
	var changed ovsdb.Map[K, V]
	if err := json.Unmarshal(b, &changed); err != nil {
		return err
	}
	if *p == nil {
		*p = pairs[K, V]{}
	}
	for key, value := range changed {
		if old, exists := (*p)[key]; exists && old == value {
			delete(*p, key)
		} else {
			(*p)[key] = value
		}
	}
	return nil
}
