package ovsdb

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
)

// UUID identifies a row.
type UUID string

// MarshalJSON writes the id as an OVSDB uuid atom.
func (u UUID) MarshalJSON() ([]byte, error) { return tag("uuid", string(u)) }

// UnmarshalJSON reads an OVSDB uuid atom.
func (u *UUID) UnmarshalJSON(b []byte) error {
	body, ok := untag(b, "uuid")
	if !ok {
		return fmt.Errorf("%.80s is not a uuid", b)
	}
	return json.Unmarshal(body, (*string)(u))
}

// Ref refers to a row that the same transaction inserts.
type Ref string

// MarshalJSON writes the reference as an OVSDB named-uuid atom.
func (r Ref) MarshalJSON() ([]byte, error) { return tag("named-uuid", string(r)) }

// Set is a column of any number of values. An optional column is a set of at most one.
type Set[T comparable] []T

// MarshalJSON writes an OVSDB set.
func (s Set[T]) MarshalJSON() ([]byte, error) {
	members := []T(s)
	if members == nil {
		members = []T{} // nil would be written as null
	}
	return tag("set", members)
}

// UnmarshalJSON reads an OVSDB set, or the bare atom that stands for a set of one.
func (s *Set[T]) UnmarshalJSON(b []byte) error {
	if body, ok := untag(b, "set"); ok {
		return json.Unmarshal(body, (*[]T)(s))
	}
	*s = make(Set[T], 1)
	return json.Unmarshal(b, &(*s)[0])
}

// One returns the value of an optional column, or the zero value.
func (s Set[T]) One() (value T) {
	if len(s) > 0 {
		value = s[0]
	}
	return value
}

// Has reports whether the set holds value.
func (s Set[T]) Has(value T) bool { return slices.Contains(s, value) }

// Map is a column of keys and values.
type Map[K ~string | ~int, V any] map[K]V

// MarshalJSON writes an OVSDB map.
func (m Map[K, V]) MarshalJSON() ([]byte, error) {
	pairs := make([][2]any, 0, len(m))
	for _, key := range slices.Sorted(maps.Keys(m)) {
		pairs = append(pairs, [2]any{key, m[key]})
	}
	return tag("map", pairs)
}

// UnmarshalJSON reads an OVSDB map.
func (m *Map[K, V]) UnmarshalJSON(b []byte) error {
	body, ok := untag(b, "map")
	if !ok {
		return fmt.Errorf("%.80s is not a map", b)
	}
	var pairs [][2]json.RawMessage
	if err := json.Unmarshal(body, &pairs); err != nil {
		return err
	}
	*m = make(Map[K, V], len(pairs))
	for _, pair := range pairs {
		var key K
		var value V
		if err := json.Unmarshal(pair[0], &key); err != nil {
			return err
		}
		if err := json.Unmarshal(pair[1], &value); err != nil {
			return err
		}
		(*m)[key] = value
	}
	return nil
}

// tag writes the array [name, body], which is how OVSDB marks the type of a value.
func tag(name string, body any) ([]byte, error) {
	return json.Marshal([2]any{name, body})
}

// untag returns body if b is the array [name, body].
func untag(b []byte, name string) (body json.RawMessage, ok bool) {
	isArray := len(b) > 0 && b[0] == '['
	if !isArray {
		return nil, false
	}
	var pair []json.RawMessage
	if err := json.Unmarshal(b, &pair); err != nil || len(pair) != 2 {
		return nil, false
	}
	return pair[1], string(pair[0]) == `"`+name+`"`
}
