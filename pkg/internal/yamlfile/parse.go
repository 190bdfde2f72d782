// Package yamlfile reads the YAML or JSON files that users write, strictly and
// with line numbers in its errors, and follows them as they change.
package yamlfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/plait-net/plait/pkg/internal/nearest"
)

// Value is a scalar, list or mapping of a document. The zero Value is absent.
type Value struct {
	node *yaml.Node
}

// fromJSON rewrites what valid JSON allows and the YAML parser does not: tabs
// between values, and some characters and escapes within strings. Lines stay as they are.
func fromJSON(data []byte) []byte {
	out := make([]byte, 0, len(data))
	for len(data) > 0 {
		n := 1
		switch data[0] {
		case '\t':
			out = append(out, ' ')
		case '"':
			for ; data[n] != '"'; n++ {
				if data[n] == '\\' {
					n++
				}
			}
			n++
			var text string
			_ = json.Unmarshal(data[:n], &text)
			out = strconv.AppendQuoteToASCII(out, text)
		default:
			out = append(out, data[0])
		}
		data = data[n:]
	}
	return out
}

// Parse reads one document. That of an empty file is absent.
func Parse(data []byte, limits Limits) (Value, error) {
	if err := limits.checkText(data); err != nil {
		return Value{}, err
	}
	if data = bytes.TrimPrefix(data, []byte("\ufeff")); json.Valid(data) {
		data = fromJSON(data)
	}
	var root Value
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	for {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return root, nil
		} else if err != nil {
			return Value{}, explain(err, data)
		}
		if err := limits.checkAliases(&document); err != nil {
			return Value{}, err
		}
		switch value := resolve(document.Content[0]); {
		case value.Absent():
		case !root.Absent():
			return Value{}, value.Errorf("a second document begins here; the file must hold one")
		default:
			root = value
		}
	}
}

// slips are what users paste or type, and the parser's errors do not name.
var slips = []struct {
	pattern *regexp.Regexp
	name    string
}{
	{regexp.MustCompile(`(?m)^ *\t`), "is indented with a tab"},
	{regexp.MustCompile("\u00a0"), "has a no-break space"},
	{regexp.MustCompile("(?m)^```"), "is a Markdown fence"},
}

func explain(err error, data []byte) error {
	text := strings.TrimPrefix(err.Error(), "yaml: ")
	for _, slip := range slips {
		if at := slip.pattern.FindIndex(data); at != nil {
			text += fmt.Sprintf("; line %d %s", 1+bytes.Count(data[:at[0]], []byte("\n")), slip.name)
		}
	}
	return errors.New(text)
}


func resolve(n *yaml.Node) Value {
	if n.Alias != nil {
		return Value{n.Alias}
	}
	return Value{n}
}

// Absent reports whether the value is missing or null.
func (v Value) Absent() bool { return v.node == nil || v.node.Tag == "!!null" }

// Errorf returns an error that names the value's line.
func (v Value) Errorf(format string, args ...any) error {
	if v.node == nil {
		return fmt.Errorf(format, args...)
	}
	return fmt.Errorf("line %d: %w", v.node.Line, fmt.Errorf(format, args...))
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
		items[i] = resolve(n)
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
		if texts[i], err = item.Text("each item of " + what); err != nil {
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
	for pair := range slices.Chunk(v.node.Content, 2) {
		key, value := resolve(pair[0]), resolve(pair[1])
		name, err := key.Text("a key")
		switch {
		case err != nil:
			return nil, err
		case seen[name]:
			return nil, key.Errorf("key %.80q appears twice", name)
		case key.node.Tag == "!!merge":
			if merged, err = value.merged(what, keys); err != nil {
				return nil, err
			}
		case len(keys) > 0 && !slices.Contains(keys, name):
			return nil, key.Errorf("unknown key %.80q in %s; the nearest is %s", name, what, nearest.Names(name, keys, 1))
		default:
			fields = append(fields, Field{name, value})
		}
		seen[name] = true
	}
	for _, f := range merged {
		if !seen[f.Key] {
			fields, seen[f.Key] = append(fields, f), true
		}
	}
	return fields, nil
}

func (v Value) merged(what string, keys []string) (fields []Field, err error) {
	sources, err := v.List(what)
	if err != nil {
		sources = []Value{v}
	}
	for _, source := range sources {
		more, err := source.Fields(what, keys...)
		if err != nil {
			return nil, err
		}
		fields = append(fields, more...)
	}
	return fields, nil
}
