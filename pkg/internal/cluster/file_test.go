package cluster

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

const nodesFile = `# two hosts
- name: east
  address: 192.0.2.11
  subnets: ["fd00:1::/64", 10.244.1.7/24] # any order
- name: west
  address: 2001:db8::12
  subnets: 10.244.2.0/24
`

func TestNodesFileReadsTheSameInEachSpelling(t *testing.T) {
	want := []Node{
		node("east", 0, "192.0.2.11", "10.244.1.0/24", "fd00:1::/64"),
		node("west", 1, "2001:db8::12", "10.244.2.0/24"),
	}
	for _, text := range []string{
		nodesFile, "\ufeff" + nodesFile, strings.ReplaceAll(nodesFile, "\n", "\r\n"), "---\n" + nodesFile + "---\n",
		strings.Replace(nodesFile, `["fd00:1::/64", 10.244.1.7/24]`, "fd00:1::/64, 10.244.1.0/24", 1),
		"\t[\n\t{\"name\":\"east\",\"address\":\"192.0.2.11\",\"subnets\":[\"10.244.1.0\\/24\",\"fd00:1::/64\"]},\n" +
			"\t{\"name\":\"west\",\"address\":\"2001:db8::12\",\"subnets\":[\"10.244.2.0/24\"]}\n]\n\t",
	} {
		if nodes, err := ParseFile([]byte(text), "east"); err != nil || !slices.EqualFunc(nodes, want, Node.equal) {
			t.Errorf("%q gives %v, %v", text, nodes, err)
		}
	}
}

func FuzzParseFile(f *testing.F) {
	f.Add([]byte(nodesFile))
	f.Add([]byte("- &a {name: east, subnets: [10.0.0.0/8]}\n- {<<: *a, name: b}"))
	f.Fuzz(func(t *testing.T, data []byte) {
		nodes, err := ParseFile(data, "east")
		if _, faults := CheckFile(data, "east", checkSettings); err != nil && len(faults) == 0 {
			t.Fatalf("the check passes a file that the agent refuses: %v", err)
		}
		if err != nil {
			return
		}
		v := NewView("east", func() {})
		v.Replace(nodes)
		routes := table{}
		routes.apply(t, v)
		for subnet := range routes {
			if subnet != subnet.Masked() || subnet.Bits() < rules.WidestIPv4 {
				t.Fatalf("%s is routed", subnet)
			}
		}
	})
}

func TestFileOf50000DualStackNodesIsAccepted(t *testing.T) {
	const count = 50_000
	entries := make([]string, count)
	for i := range entries {
		const format = `{"name": "node-%d", "address": "2001:db8::%[1]x", "subnets": ["10.%d.%d.0/24", "fd00:%[1]x::/64"]}`
		entries[i] = fmt.Sprintf(format, i, i/256, i%256)
	}
	nodes, err := ParseFile([]byte("["+strings.Join(entries, ",\n")+"]"), "node-0")
	if err != nil || len(nodes) != count {
		t.Errorf("it gives %d nodes: %v", len(nodes), err)
	}
}

func TestFileWithTooManyValuesIsRefusedUnparsed(t *testing.T) {
	for _, item := range []string{"a,", "- a\n", "-\r", "-\u2028", "? a\n", "a: b\n", "[", "{", "#\n\n"} {
		// The parser would stop at the first character, with another error.
		text := "@" + strings.Repeat(item, 1_000_000)
		if _, err := ParseFile([]byte(text), "east"); err == nil || !strings.Contains(err.Error(), "too many values") {
			t.Errorf("a million times %q gives %v", item, err)
		}
	}
}
