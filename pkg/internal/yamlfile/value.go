package yamlfile

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/plait-net/plait/pkg/internal/nearest"
)

// The tags that the parser gives to null and to the key "<<".
const (
	nullTag  = "!!null"
	mergeTag = "!!merge"
)

// Value is a scalar, list or mapping of a document. The zero Value is absent.
//
// If a value is not what one of its methods asks for, the method records a fault in the
// document, and returns false or nothing. The parameter "what" names the value in that fault.
type Value struct {
	node     *yaml.Node
	document *Document
}

// valueOf returns the value of a node, or the one that it is an alias of.
func (d *Document) valueOf(node *yaml.Node) Value {
	if node.Alias != nil {
		node = node.Alias
	}
	return Value{node: node, document: d}
}

// Absent reports whether the value is missing or null.
func (v Value) Absent() bool { return v.node == nil || v.node.Tag == nullTag }

// Line returns the value's line in the file, or 0 if it is missing.
func (v Value) Line() int {
	if v.node == nil {
		return 0
	}
	return v.document.fileLine(v.node.Line)
}

// Refuse records a fault of a value that is not missing.
func (v Value) Refuse(problem, hint string) {
	v.document.Add(Fault{Line: v.Line(), Problem: problem, Hint: hint})
}

// Text returns a scalar, or "" if it is absent.
func (v Value) Text(what string) (string, bool) {
	switch {
	case v.Absent():
		return "", true
	case v.node.Kind != yaml.ScalarNode:
		v.Refuse(what+" must be a single value", "write it on the line of its key, without brackets, braces or a dash")
		return "", false
	case strings.ContainsRune(v.node.Value, utf8.RuneError):
		v.Refuse(what+" has bytes that are not UTF-8", "save the file as UTF-8")
		return "", false
	}
	return Plain(v.node.Value), true
}

// List returns the items of a list.
func (v Value) List(what string) []Value {
	switch {
	case v.Absent():
		return nil
	case v.node.Kind != yaml.SequenceNode:
		hint := "begin each item with a dash and a space"
		if inner := v.node.Content; len(inner) == 2 && inner[1].Kind == yaml.SequenceNode {
			hint = fmt.Sprintf("remove the key %.80q above it", inner[0].Value)
		}
		v.Refuse(what+" must be a list", hint)
		return nil
	}
	items := make([]Value, len(v.node.Content))
	for i, n := range v.node.Content {
		items[i] = v.document.valueOf(n)
	}
	return items
}

// Word is a scalar in a list.
type Word struct {
	Text string
	Value
}

// Words returns the scalars of a list, and whether it has nothing else. A lone scalar counts as a list of one.
func (v Value) Words(what string) (words []Word, ok bool) {
	switch {
	case v.Absent():
		return nil, true
	case v.node.Kind == yaml.MappingNode:
		v.Refuse(what+" must be a list", "write it as [first, second]")
		return nil, false
	}
	items := []Value{v}
	if v.node.Kind == yaml.SequenceNode {
		items = v.List(what)
	}
	for _, item := range items {
		if text, isText := item.Text("an item of " + what); isText {
			words = append(words, Word{Text: text, Value: item})
		}
	}
	return words, len(words) == len(items)
}

// Field is one entry of a mapping.
type Field struct {
	Key string
	Value
}

// Fields returns the entries of a mapping in order, followed by those that it merges in with "<<".
// If any keys are given, no others are allowed, and the file may have them in any letter case.
func (v Value) Fields(what string, keys ...string) (fields []Field, ok bool) {
	switch {
	case v.Absent():
		return nil, true
	case v.node.Kind != yaml.MappingNode:
		v.Refuse(what+" must be a mapping of keys to values", "write key: value, with a space after the colon")
		return nil, false
	}
	var merged []Field
	seenAt := map[string]int{}
	// The parser lists each key followed by its value.
	for pair := range slices.Chunk(v.node.Content, 2) {
		key := v.document.valueOf(pair[0])
		value := v.document.valueOf(pair[1])
		written, isText := key.Text("a key")
		if !isText {
			continue
		}
		name, known := spelling(written, keys)
		if !known && key.node.Tag != mergeTag {
			key.Refuse(fmt.Sprintf("unknown key %.80q in %s", name, what), unknownKeyHint(name, value, keys))
			continue
		}
		if line, seen := seenAt[name]; seen {
			key.Refuse(fmt.Sprintf("key %.80q appears twice", name), fmt.Sprintf("keep this one or that in line %d", line))
			continue
		}
		seenAt[name] = key.Line()

		if key.node.Tag == mergeTag {
			merged = value.mergedFields(what, keys)
		} else {
			fields = append(fields, Field{Key: name, Value: value})
		}
	}
	// The mapping's own entries win over merged ones, and earlier merged ones over later.
	for _, field := range merged {
		if _, seen := seenAt[field.Key]; !seen {
			seenAt[field.Key] = field.Line()
			fields = append(fields, field)
		}
	}
	return fields, true
}

// spelling returns a key as it is spelled among the allowed ones, and whether it is allowed. Without any, all are.
func spelling(written string, allowed []string) (string, bool) {
	for _, key := range allowed {
		if strings.EqualFold(key, written) {
			return key, true
		}
	}
	return written, len(allowed) == 0
}

func unknownKeyHint(name string, value Value, allowed []string) string {
	wrapsAllowedKey := slices.ContainsFunc(allowed, func(key string) bool { return child(value.node, key) != nil })
	switch {
	case wrapsAllowedKey || value.node.Style == yaml.LiteralStyle:
		return "remove this key: what is below it belongs one level up"
	case strings.HasPrefix(name, "//"):
		return "begin a comment with #"
	case strings.ContainsAny(name, ":="):
		return "write key: value, with a space after the colon"
	}
	return "the nearest is " + nearest.Names(name, allowed, 1)
}

// mergedFields returns the entries behind a "<<", whose value is a mapping or a list of mappings.
func (v Value) mergedFields(what string, keys []string) []Field {
	mappings := []Value{v}
	if v.node.Kind == yaml.SequenceNode {
		mappings = v.List(what)
	}
	var fields []Field
	for _, mapping := range mappings {
		more, _ := mapping.Fields(what, keys...)
		fields = append(fields, more...)
	}
	return fields
}
