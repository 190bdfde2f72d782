package ovs

import (
	"encoding/json"

	"github.com/plait-net/plait/ovs/ovsdb"
)

// members is a column that may have many values. It decodes the diffs of ovsdb.ApplyDiffs.
type members[T comparable] map[T]bool

func (m *members[T]) UnmarshalJSON(b []byte) error {
	var changed ovsdb.Set[T]
	if err := json.Unmarshal(b, &changed); err != nil {
		return err
	}
	if *m == nil {
		*m = members[T]{}
	}
	for _, value := range changed {
		if (*m)[value] {
			delete(*m, value)
		} else {
			(*m)[value] = true
		}
	}
	return nil
}

// only returns the value of a column that has exactly one.
func (m members[T]) only() (value T, ok bool) {
	for value = range m {
		break
	}
	return value, len(m) == 1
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
