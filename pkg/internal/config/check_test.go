package config

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// mustBe compares faults with the beginnings of their texts.
func mustBe(t *testing.T, faults yamlfile.Faults, want ...string) {
	t.Helper()
	same := len(faults) == len(want)
	for i := 0; same && i < len(want); i++ {
		same = strings.HasPrefix(faults[i].Error(), want[i]) && faults[i].Hint != ""
	}
	if !same {
		t.Errorf("the faults are\n%q\nin place of\n%q", faults, want)
	}
}

const manyFaults = `tunnel: gre
tunnelPort: 4000
masqerade: no
masqueradeExempt:
  - 10.0.0.0
  - 10.1.0.0/16
  - 10.2.0.0/33
clusterCIDR: ["fd00::/48"]
datapath: system
confirm: [mtu=1400]
profiles:
  - name: edge
    nodeSelector: {site: edge}
    mtu: 1200
    userspaceUplink: true
    logLevel: loud
  - name: edge
    tunnel: vxlan
`

func TestCheckListsEveryFaultOnceAtItsLine(t *testing.T) {
	mustBe(t, parseFlags(t).Check([]byte(manyFaults)).Faults,
		"line 2: tunnelPort is set, but GRE has no port",
		`line 3: unknown key "masqerade"`,
		`line 5: masqueradeExempt cannot be "10.0.0.0"`,
		`line 7: masqueradeExempt cannot be "10.2.0.0/33"`,
		`line 10: confirm cannot hold "mtu=1400"`,
		`line 14: in profile "edge", mtu is 1200, but IPv6 needs`,
		`line 15: in profile "edge", userspaceUplink needs`,
		`line 16: logLevel cannot be "loud"`,
		`line 17: profile "edge" needs a nodeSelector`,
		`line 17: there are two profiles named "edge"; rename this one or that in line 12`,
		"line 18: tunnel must be the same on all nodes")

	_, s := start(t, parseFlags(t), false, manyFaults)
	if text := fmt.Sprint(s.Refused); !strings.Contains(text, "line 2: ") || !strings.HasSuffix(text, "lists all 11 faults") {
		t.Errorf("the agent says %s", text)
	}
}

func TestRefusedValueCausesNoSecondFault(t *testing.T) {
	mustBe(t, parseFlags(t).Check([]byte("allocateSubnets: true\nclusterCIDR: 10.244.0.0")).Faults, "line 2: clusterCIDR cannot")
}

func TestFlagsAndFileAreJudgedTogether(t *testing.T) {
	flags := parseFlags(t, "--allocate-subnets")
	if err := flags.Validate(); err != nil {
		t.Errorf("the flag is refused, though the file may have what it needs: %v", err)
	}
	mustBe(t, flags.Check([]byte("clusterCIDR: 10.244.0.0/16")).Faults)
	mustBe(t, flags.Check(nil).Faults, "allocateSubnets needs clusterCIDR")
	_, s := start(t, flags, false, "")
	if s.Usable || !strings.HasPrefix(fmt.Sprint(s.Refused), "settings file settings.yaml: alloc") {
		t.Errorf("the agent has %+v", s)
	}
}

func TestCheckFindsProfilesThatAnAgentRefusesOnlyTogether(t *testing.T) {
	const text = `profiles:
  - {name: edge, nodeSelector: {site: edge}, datapath: system}
  - {name: old, nodeSelector: {site: edge, kernel: old}, userspaceUplink: true}`
	mustBe(t, parseFlags(t).Check([]byte(text)).Faults, `line 3: the nodes of this profile get the profiles ["edge" "old"]`)

	m, _ := start(t, parseFlags(t), false, text)
	m.SetLabels(map[string]string{"site": "edge", "kernel": "old"})
	if refused := m.State(true).Refused; !strings.Contains(fmt.Sprint(refused), "do not fit together") {
		t.Errorf("the agent says %v", refused)
	}
}

func TestSelectorThatNoNodeCanMatchIsAFaultThatTheAgentTolerates(t *testing.T) {
	const text = "mtu: 1400\nprofiles: [{name: edge, nodeSelector: {site:edge}}]"
	const want = `line 2: no Node can have the label "site:edge"`
	mustBe(t, parseFlags(t).Check([]byte(text)).Faults, want)
	if _, s := start(t, parseFlags(t), false, text); s.MTU != 1400 || !strings.Contains(fmt.Sprint(s.Tolerated), want) {
		t.Errorf("the agent has %+v", s)
	}
}

func TestTunnelPortOfAWellKnownServiceIsRefusedUnlessConfirmedOrInForce(t *testing.T) {
	const cause = "line 1: tunnelPort 53 is the port of a well-known service"
	// This is what the first release saves for the file "tunnelPort: 53".
	const savedByFirstRelease = `{"version":1,"file":"dHVubmVsUG9ydDogNTM=","labels":{},"fixed":{"tunnelPort":"53"}}`
	for name, c := range map[string]struct {
		text, saved        string
		bridgePort         int
		refused, tolerated bool
	}{
		"on a new node":         {text: "tunnelPort: 53", refused: true},
		"in place of another":   {text: "tunnelPort: 53", bridgePort: 4789, refused: true},
		"confirmed":             {text: "tunnelPort: 53\nconfirm: tunnelPort=53"},
		"saved":                 {text: "tunnelPort: 53", saved: savedByFirstRelease, tolerated: true},
		"only the bridge knows": {text: "tunnelPort: 53", bridgePort: 53, tolerated: true},
	} {
		flags := parseFlags(t)
		flags.BridgeHasPort = func(port int) bool { return port == c.bridgePort }
		if c.saved != "" {
			if err := os.WriteFile(flags.SavedFile(), []byte(c.saved), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		_, s := start(t, flags, true, c.text)
		refused := strings.Contains(fmt.Sprint(s.Refused), cause)
		tolerated := strings.Contains(fmt.Sprint(s.Tolerated), cause)
		inForce := s.Usable && s.Port() == 53
		if refused != c.refused || tolerated != c.tolerated || inForce == c.refused {
			t.Errorf("%s: the agent has %+v", name, s)
		}
	}
	mustBe(t, parseFlags(t).Check([]byte("tunnelPort: 53")).Faults, cause)
	mustBe(t, parseFlags(t).Check([]byte("tunnelPort: 443")).Faults)
}

func TestSettingOnTheLineOfAMarkdownFenceIsNotLost(t *testing.T) {
	for _, text := range []string{"```encryption: wireguard\nmtu: 1400\n```\n", "```encryption: wireguard```"} {
		if checked := parseFlags(t).Check([]byte(text)); len(checked.Faults) == 0 {
			t.Errorf("%q passes with the encryption %s", text, checked.Settings.Encryption)
		}
	}
}
