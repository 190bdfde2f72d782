package cluster

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	"github.com/plait-net/plait/pkg/internal/config"
)

var checkSettings = config.Settings{
	ClusterCIDRs: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("fd00::/16")},
	WidestIPv4:   16,
	WidestIPv6:   48,
}

func TestCheckListsEveryFaultOnceAtItsLine(t *testing.T) {
	const text = `- name: east
  address: 192.0.2.11
  subnets: [10.244.1.0/24]
- name: west
  address: 192.0.2.11
  subnets:
    - fd00:1::/64
    - 10.244.1.128/25
- name: north
  address: 192.0.2.13/24
  subnets: [172.16.0.0/31]
  mac: none
- name: east
  address: 2001:db8::1
  subnets: [10.244.4.0]
- name: south
  addr: 192.0.2.15
- {name: wide, address: 10.244.1.9, subnets: 10.0.0.0/8}
- {name: sound, address: 192.0.2.17, subnets: 10.244.7.0/24}
`
	want := []string{
		`no node is named "wets"; the closest names are "west"`,
		`line 5: node "west": it claims the address 192.0.2.11 of node "east"`,
		`line 7: node "west": its subnet fd00:1::/64 needs an MTU of at least 1280, but mtu is 1200`,
		`line 8: node "west": its subnet 10.244.1.128/25 overlaps 10.244.1.0/24 of the older node "east"`,
		`line 10: "192.0.2.13/24" is not an IP address`,
		`line 11: node "north": its subnet 172.16.0.0/31 has no room`,
		`line 11: node "north": its subnet 172.16.0.0/31 lies outside the cluster CIDR`,
		`line 12: "none" is not a MAC address`,
		`line 13: node "east" is listed twice; keep this one or that in line 1`,
		`line 14: node "east": its address 2001:db8::1 is of another family`,
		`line 15: "10.244.4.0" is not a subnet`,
		`line 16: node "south": it has no address`,
		`line 16: node "south": it has no pod subnet`,
		`line 17: unknown key "addr" in a node`,
		`line 18: node "wide": its address 10.244.1.9 lies in the subnet of the older node "east"`,
		`line 18: node "wide": its subnet 10.0.0.0/8 covers the address 10.244.1.9 of node "wide"`,
		`line 18: node "wide": its subnet 10.0.0.0/8 is wider than /16`,
		`line 18: node "wide": its subnet 10.0.0.0/8 overlaps 10.244.1.0/24`,
	}
	settings := checkSettings
	settings.MTU = 1200
	_, faults := CheckFile([]byte(text), "wets", settings)
	if len(faults) != len(want) {
		t.Fatalf("there are %d faults in place of %d: %q", len(faults), len(want), faults)
	}
	for i, fault := range faults {
		if !strings.HasPrefix(fault.Error(), want[i]) || fault.Hint == "" {
			t.Errorf("%q should be %q", fault, want[i])
		}
	}
}

// someAgentObjects reports whether the agent on any of some nodes refuses a file, or leaves a node out.
func someAgentObjects(text string, names []string) bool {
	for _, name := range names {
		nodes, err := ParseFile([]byte(text), name)
		if err != nil {
			return true
		}
		v := NewView(name, func() {})
		v.Replace(nodes)
		v.Settle(RulesOf(checkSettings, nil))
		if v.InOverlay() < len(nodes) {
			return true
		}
	}
	return false
}

func TestCheckPassesExactlyTheFilesThatAllAgentsTakeWhole(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	// pick mostly returns a value that is sound and the node's own.
	pick := func(sound string, others ...string) string {
		if random.IntN(6) > 0 {
			return sound
		}
		return others[random.IntN(len(others))]
	}
	verdicts := map[bool]int{}
	for range 2000 {
		var text string
		var names []string
		for i := range 3 {
			name := pick(fmt.Sprint("n", i), "n0", "N1")
			address := pick(fmt.Sprint("192.0.2.", i+1), "192.0.2.2", "10.244.1.5", "10.9.0.1", "2001:db8::1", "127.0.0.1", "")
			subnets := pick(fmt.Sprintf("10.244.%d.0/24", i), "10.244.0.0/23", "10.244.2.0/25", "10.9.0.0/24", "10.0.0.0/9",
				"172.16.0.0/24", "'fd00::/64'", "10.1.0.0/24, 10.2.0.0/24", "")
			text += fmt.Sprintf("- {name: %s, address: %q, subnets: [%s]}\n", name, address, subnets)
			names = append(names, name)
		}
		_, faults := CheckFile([]byte(text), "", checkSettings)
		objects := someAgentObjects(text, names)
		if objects != (len(faults) > 0) {
			t.Fatalf("some agent objects: %t; the faults are %q, for\n%s", objects, faults, text)
		}
		verdicts[objects]++
	}
	if verdicts[true] < 200 || verdicts[false] < 200 {
		t.Errorf("the files are too one-sided: %v", verdicts)
	}
}

func TestOwnNodeIsFoundInAnyLetterCase(t *testing.T) {
	const both = "[{name: West}, {name: WEST}]"
	for _, c := range []struct{ text, self, spelling, names string }{
		{"[{name: east}, {name: WEST-01}]", "west-01", "WEST-01", "east west-01"},
		{"[{name: west-01}]", "WEST-01", "west-01", "WEST-01"},
		{both, "WEST", "WEST", "West WEST"},
		{both, "west", "west", ""},
	} {
		nodes, _ := ParseFile([]byte(c.text), c.self)
		var names []string
		for _, n := range nodes {
			names = append(names, n.Name)
		}
		if spelling := SpellingInFile([]byte(c.text), c.self); strings.Join(names, " ") != c.names || spelling != c.spelling {
			t.Errorf("for %s, %s gives the nodes %q and the spelling %s", c.self, c.text, names, spelling)
		}
	}
}
