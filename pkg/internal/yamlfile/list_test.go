package yamlfile

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

// describe has all that can be read from a node, with the lines.
func describe(node *yaml.Node) string {
	if node.Alias != nil {
		node = node.Alias
	}
	text := fmt.Sprintf("%d:%s:%q[", node.Line, node.Tag, node.Value)
	for _, inner := range node.Content {
		text += describe(inner)
	}
	return text + "]"
}

func FuzzListReadsInPiecesAsItDoesWhole(f *testing.F) {
	for _, text := range []string{
		"- a: 1\n- b: 2\n\n# comment\n- c:\n  - 3\n",
		"# comment\n---\n- a\n- b\n---\n",
		"- a\n---\n- b\n",
		"- a\n---\nb\n",
		"- a\n...\n- b\n",
		"- \"a\n- b\"\n- c\n",
		"- |\n  a\n- b\n",
		"- &x {a: 1}\n- b\n- *x\n- {<<: *x}\n",
		"nodes:\n- a\n- b\n",
		"- a\n- [b\n- c\n",
		"[{\"a\": 1},\n {\"b\": \"},\"},\n {\"c\": [{}, {}]}]",
		"[{a: 1}, # },\n {b: 2},]",
		"[{a: 1}] # },\n",
		"[{a: 1}, ~] # },\n",
		"[{a: 1}, {b: 2}]: c\n",
		"- a\u0085- b\n- c\n",
		inConfigMap("- a\n- b"),
	} {
		f.Add(text)
	}
	format := Format{Limits: Limits{Size: 1 << 20, Values: 1000}, ConfigMapKey: testFormat.ConfigMapKey}
	f.Fuzz(func(t *testing.T, text string) {
		whole := Parse([]byte(text), format)
		var want, got []string
		for _, item := range whole.Root.List("the file") {
			want = append(want, describe(item.node))
		}
		pieces := parseList([]byte(text), format, 1, func(item Value) { got = append(got, describe(item.node)) })
		if !slices.Equal(pieces.Faults(), whole.Faults()) {
			t.Fatalf("the faults are %v, and not %v", pieces.Faults(), whole.Faults())
		}
		if len(whole.Faults()) == 0 && !slices.Equal(got, want) {
			t.Fatalf("the items are %v, and not %v", got, want)
		}
	})
}

func TestLongListIsReadInPieces(t *testing.T) {
	const count = 10_000
	for _, text := range []string{
		strings.Repeat("- name: east\n", count),
		"[" + strings.Repeat(`{"name": "east"},`, count-1) + `{"name": "east"}]`,
	} {
		if visited, complete := new(Document).visitPieces(text, pieceSize, func(Value) {}); visited != count || !complete {
			t.Errorf("%.20q...: %d items were read in pieces", text, visited)
		}
	}
}
