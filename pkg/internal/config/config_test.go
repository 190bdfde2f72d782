package config

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func parseFlags(t testing.TB, args ...string) *Flags {
	t.Helper()
	flags, set := &Flags{}, pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.Register(set)
	flags.RegisterShared(set)
	if err := set.Parse(append(args, "--config=settings.yaml", "--state-dir="+t.TempDir())); err != nil {
		t.Fatal(err)
	}
	return flags
}

// start stands for an agent that starts with a file, on a node with pods or without.
func start(t *testing.T, flags *Flags, pods bool, text string) (*Manager, State) {
	t.Helper()
	m, err := NewManager(flags, func() bool { return pods })
	if err != nil {
		t.Fatal(err)
	}
	m.SetFile([]byte(text), nil)
	state := m.State(true)
	if err := m.Save(); err != nil {
		t.Fatal(err)
	}
	return m, state
}

const example = `# all nodes
mtu: 1400
logLevel: warn
masqueradeExempt: [10.0.0.0/8]
profiles:
  - name: edge
    nodeSelector: {site: edge}
    mtu: 1300
    masquerade: false
    logLevel: debug
  - name: slow-edge
    nodeSelector: {site: edge, link: slow}
    mtu: 1280
`

func TestFlagsOverrideProfilesWhichOverrideTheFile(t *testing.T) {
	for _, text := range []string{example, "\ufeff" + strings.ReplaceAll(example, "\n", "\r\n")} {
		m, _ := start(t, parseFlags(t, "--log-level=error"), false, text)
		for want, labels := range map[string]map[string]string{
			"1400 true error []":                nil,
			"1300 false error [edge]":           {"site": "edge", "link": "fast"},
			"1280 false error [edge slow-edge]": {"site": "edge", "link": "slow"},
		} {
			m.SetLabels(labels)
			s := m.State(true)
			if fmt.Sprint(s.MTU, s.Masquerade, s.LogLevel, s.Profiles) != want || len(s.MasqueradeExempt) != 1 {
				t.Errorf("the labels %v give %+v in place of %s", labels, s, want)
			}
		}
	}
}

func TestBadFileIsRefusedWithItsLineAndTheLastGoodOneStays(t *testing.T) {
	bomb := "a: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := range 12 {
		bomb += fmt.Sprintf("b%d: &a%d [%s]\n", i, i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 9))
	}
	flags := parseFlags(t)
	_, good := start(t, flags, true, example)
	for text, want := range map[string]string{
		"mtu: 1400\nmasqerade: no":         `line 2: unknown key "masqerade" in the file; the nearest is "masquerade"`,
		"mtu: 14":                          `line 1: mtu cannot be "14"; it must be a whole number from 576`,
		"mtu: [1400]":                      "line 1: mtu must be a single value",
		"mtu: 1400\nmtu: 1300":             `line 2: key "mtu" appears twice`,
		"mtu: 1400\n---\nmtu: 1300":        "line 3: a second document",
		"tunnel: gre\ntunnelPort: 4000":    "GRE has no port",
		"underlay: 'eth0; reboot'":         "must be an interface name",
		"confirm: [mtu=1400]":              "confirm takes entries such as tunnel=gre",
		"auditNamespaces: [shop, Ops]":     `line 1: auditNamespaces cannot be "Ops"; "Ops" is not the name of a namespace`,
		"auditNamespaces: ['*']":           `"*" is not the name of a namespace`,
		"- mtu":                            "must be a mapping",
		"mtu: 'a\n":                        "unexpected end of stream",
		"profiles: [{name: a, mtu: 1400}]": "needs a nodeSelector",
		"profiles:\n- {name: a, nodeSelector: {a: b}, tunnel: gre}": "line 2: tunnel must be the same on all nodes",
		"profiles: &a [*a]": "aliases expand",
		bomb:                "aliases expand",
	} {
		_, s := start(t, flags, true, text)
		refused := s.Refused != nil && strings.Contains(s.Refused.Error(), want)
		if !refused || !s.Usable || s.Hash() != good.Hash() {
			t.Errorf("%.60q gives %+v, where it should be refused with %q", text, s, want)
		}
	}
	if _, s := start(t, parseFlags(t), false, "mtu: 14"); s.Usable {
		t.Error("a bad file is usable though there has never been a good one")
	}
}

func TestChangeThatCouldSplitTheClusterWaitsForARestartAndUnderPodsForConfirmation(t *testing.T) {
	flags := parseFlags(t, "--nodes-file=nodes.yaml")
	expect := func(when string, s State, tunnel Tunnel, pending string) {
		t.Helper()
		text := strings.Join(s.Pending, "")
		rightPending := strings.HasSuffix(text, pending) && (pending == "") == (text == "")
		if s.Tunnel != tunnel || !rightPending {
			t.Errorf("%s, the tunnel is %s and %q is pending", when, s.Tunnel, s.Pending)
		}
	}
	m, _ := start(t, flags, false, "")
	m.SetFile([]byte("{tunnel: gre, confirm: tunnel=gre}"), nil)
	expect("while the agent runs", m.State(true), VXLAN, "when the agent restarts")
	_, s := start(t, flags, true, "tunnel: gre")
	expect("under pods", s, VXLAN, `confirm: ["tunnel=gre"]`)
	_, s = start(t, flags, true, "{tunnel: gre, confirm: [tunnel=geneve]}")
	expect("with another change confirmed", s, VXLAN, `confirm: ["tunnel=gre"]`)
	_, s = start(t, flags, true, "{tunnel: gre, confirm: [tunnel=gre]}")
	expect("once confirmed", s, GRE, "")
	_, s = start(t, flags, false, "tunnel: geneve")
	expect("without pods", s, Geneve, "")
}

func TestWithAnAPIServerTheTunnelChangesAtOnceAndIsSavedForARollback(t *testing.T) {
	flags := parseFlags(t)
	m, _ := start(t, flags, true, "")
	const change = "tunnel: geneve\ntunnelPort: 7000\n"
	for _, text := range []string{change, change + "confirm: tunnel=gre"} {
		m.SetFile([]byte(text), nil)
		if s := m.State(true); s.Encapsulation().String() != "geneve:7000" || len(s.Pending) > 0 || s.Refused != nil {
			t.Errorf("%q gives %+v", text, s)
		}
	}
	if fixed := m.saved.Fixed; fixed["tunnel"] != "geneve" || fixed["tunnelPort"] != "7000" {
		t.Errorf("the saved values are %v", fixed)
	}
}

func TestOnlyListedNamespacesAreAuditedAndOnlyUnderEnforcement(t *testing.T) {
	const profile = "\nprofiles: [{name: strict, nodeSelector: {site: edge}, auditNamespaces: []}]"
	for text, want := range map[string][]string{
		"":                                    nil,
		"auditNamespaces: [shop, 2024, shop]": {"2024", "shop"},
		"auditNamespaces: shop, ops":          {"ops", "shop"},
		"auditNamespaces: [shop]" + profile:   nil,
		"{auditNamespaces: [shop], networkPolicy: off}":   nil,
		"{auditNamespaces: [shop], networkPolicy: audit}": {"", "2024", "ops", "shop", "shop2"},
	} {
		m, _ := start(t, parseFlags(t), false, text)
		m.SetLabels(map[string]string{"site": "edge"})
		s := m.State(true)
		isEnforced := func(namespace string) bool { return !s.Audits(namespace) }
		audited := slices.DeleteFunc([]string{"", "2024", "ops", "shop", "shop2"}, isEnforced)
		if s.Refused != nil || !slices.Equal(audited, want) {
			t.Errorf("%q audits %q in place of %q: %v", text, audited, want, s.Refused)
		}
	}
}

// Later releases must read this file as it is.
func TestSavedSettingsOfVersionOneOpen(t *testing.T) {
	flags := parseFlags(t)
	const saved = `{"version":1,"file":"bXR1OiAxNDAw","labels":{"site":"edge"},"fixed":{"tunnel":"gre","underlay":"eth1"}}`
	if err := os.WriteFile(flags.SavedFile(), []byte(saved), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, s := start(t, flags, true, "broken"); s.MTU != 1400 || s.Tunnel != GRE || s.Underlay != "eth1" {
		t.Errorf("the settings are %+v", s)
	}
}

func FuzzSettingsFile(f *testing.F) {
	f.Add([]byte(example))
	f.Add([]byte("auditNamespaces: [shop, ops]"))
	f.Add([]byte(`{"tunnel": "gre", "confirm": ["clusterCIDR=10.0.0.0/8"], ` +
		`"profiles": [&p {name: a, nodeSelector: {a: b}}, {<<: *p, name: b}]}`))
	flags := parseFlags(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		parsed, faults := flags.parse(data)
		for _, fault := range faults {
			if fault.Problem == "" || fault.Hint == "" || fault.Line < 0 {
				t.Fatalf("a fault is incomplete: %+v", fault)
			}
		}
		if len(faults) > 0 {
			return
		}
		for _, p := range parsed.profiles {
			if conflicts := flags.conflicts(flags.layOver(parsed, p)); len(conflicts) > 0 {
				t.Fatalf("profile %q is accepted with %v", p.name, conflicts)
			}
		}
		settings, _ := flags.resolve(parsed, nil)
		var again Settings
		layer(settings.Values()).applyTo(&again)
		if again.Hash() != settings.Hash() {
			t.Fatalf("%+v reads back as %+v", settings, again)
		}
	})
}

// allocatedMiB returns how much memory f allocates in all, which is at least its peak.
func allocatedMiB(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return (after.TotalAlloc - before.TotalAlloc) >> 20
}

func TestHugeFileIsRefusedBeforeItTakesMemory(t *testing.T) {
	longText := strings.Repeat("::/0 ", 10_000)
	for want, text := range map[string]string{
		"larger than the limit of 1 MiB": "x: [" + strings.Repeat("a,", 2_000_000) + "]",
		"too many values":                "x: [" + strings.Repeat("a,", 500_000) + "]",
		"aliases expand":                 "masqueradeExempt: [&a '" + longText + "'" + strings.Repeat(", *a", 100) + "]",
	} {
		data := []byte(text)
		var err error
		allocated := allocatedMiB(func() {
			_, faults := parseFile(data)
			err = faults.Err()
		})
		if err == nil || !strings.Contains(err.Error(), want) || allocated > 8 {
			t.Errorf("%.30q takes %d MiB and gives %.200v, where it should be refused with %q", text, allocated, err, want)
		}
	}
}

func TestFileWithAProfileForEachOf5000NodesIsAccepted(t *testing.T) {
	var text strings.Builder
	text.WriteString("profiles:\n- &first {name: first, nodeSelector: {a: b}, mtu: 1400, masquerade: false}\n")
	for i := range 5000 {
		fmt.Fprintf(&text, "- <<: *first\n  name: node-%d # a comment\n  nodeSelector: {kubernetes.io/hostname: node-%[1]d}\n", i)
	}
	if _, faults := new(Flags).parse([]byte(text.String())); len(faults) > 0 {
		t.Error(faults.Err())
	}
}
