package yamlfile

import (
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/plait-net/plait/pkg/internal/nearest"
)

// The tags that the parser gives to null and to the key "<<".
const (
	nullTag  = "!!null"
	mergeTag = "!!merge"
)

// Value is a scalar, list or mapping of a document. The zero Value is absent.
// The parameter "what" of its methods names the value in errors.
type Value struct {
	node *yaml.Node
}

// valueOf returns the value of a node, or the one that it is an alias of.
func valueOf(node *yaml.Node) Value {
	if node.Alias != nil {
		return Value{node: node.Alias}
	}
	return Value{node: node}
}

// Absent reports whether the value is missing or null.
func (v Value) Absent() bool { return v.node == nil || v.node.Tag == nullTag }

// Errorf returns an error that names the value's line.
func (v Value) Errorf(format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	if v.node == nil {
		return err
	}
	return fmt.Errorf("line %d: %w", v.node.Line, err)
}

// Text returns a scalar as it is written, or "" if it is absent.
func (v Value) Text(what string) (string, error) {
	switch {
	case v.Absent():
		return "", nil
	case v.node.Kind != yaml.ScalarNode:
		return "", v.Errorf("%s must be a single value", what)
	}
	return v.node.Value, nil
}

// List returns the items of a list.
func (v Value) List(what string) ([]Value, error) {
	switch {
	case v.Absent():
		return nil, nil
	case v.node.Kind != yaml.SequenceNode:
		return nil, v.Errorf("%s must be a list", what)
	}
	items := make([]Value, len(v.node.Content))
	for i, n := range v.node.Content {
		items[i] = valueOf(n)
	}
	return items, nil
}

// Texts returns a list of scalars. A lone scalar counts as a list of one.
func (v Value) Texts(what string) ([]string, error) {
	if !v.Absent() && v.node.Kind == yaml.ScalarNode {
		return []string{v.node.Value}, nil
	}
	items, err := v.List(what)
	if err != nil {
		return nil, err
	}
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i], err = item.Text("each item of " + what)
		if err != nil {
			return nil, err
		}
	}
	return texts, nil
}

// Field is one entry of a mapping.
type Field struct {
	Key string
	Value
}

// Fields returns the entries of a mapping in order, followed by those that it
// merges in with "<<". If any keys are given, no others are allowed.
func (v Value) Fields(what string, keys ...string) ([]Field, error) {
	switch {
	case v.Absent():
		return nil, nil
	case v.node.Kind != yaml.MappingNode:
		return nil, v.Errorf("%s must be a mapping of keys to values", what)
	}
	var fields, merged []Field
	seen := map[string]bool{}
	// The parser lists each key followed by its value.
	for pair := range slices.Chunk(v.node.Content, 2) {
		key := valueOf(pair[0])
		value := valueOf(pair[1])
		name, err := key.Text("a key")
		if err != nil {
			return nil, err
		}
		if seen[name] {
			return nil, key.Errorf("key %.80q appears twice", name)
		}
		seen[name] = true

		if key.node.Tag == mergeTag {
			merged, err = value.mergedFields(what, keys)
			if err != nil {
				return nil, err
			}
			continue
		}
		if len(keys) > 0 && !slices.Contains(keys, name) {
			return nil, key.Errorf("unknown key %.80q in %s; the nearest is %s", name, what, nearest.Names(name, keys, 1))
		}
		fields = append(fields, Field{Key: name, Value: value})
	}
	// The mapping's own entries win over merged ones, and earlier merged ones over later.
	for _, field := range merged {
		if !seen[field.Key] {
			seen[field.Key] = true
			fields = append(fields, field)
		}
	}
	return fields, nil
}

// mergedFields returns the entries behind a "<<", whose value is a mapping or a list of mappings.
func (v Value) mergedFields(what string, keys []string) ([]Field, error) {
	mappings, err := v.List(what)
	if err != nil {
		mappings = []Value{v}
	}
	var fields []Field
	for _, mapping := range mappings {
		more, err := mapping.Fields(what, keys...)
		if err != nil {
			return nil, err
		}
		fields = append(fields, more...)
	}
	return fields, nil
}
