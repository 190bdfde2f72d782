package nft

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables"

	"github.com/plait-net/plait/test/lab"
)

// The tests run in a network namespace of their own, one at a time.
func TestMain(m *testing.M) { os.Exit(lab.Main(lab.NoPrograms, m.Run)) }

func run(t *testing.T, commands string) string {
	t.Helper()
	cmd := exec.Command("nft", "-f", "-")
	cmd.Stdin = strings.NewReader(commands)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("nft %.200s: %v: %s", commands, err, out)
	}
	return string(out)
}

// dial returns a connection that is being watched, on an empty ruleset.
func dial(t *testing.T) *Conn {
	t.Helper()
	run(t, "flush ruleset")
	conn, err := Dial()
	lab.Must(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if err := conn.Watch(ctx); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(func() {
		cancel()
		watcher.Wait()
		conn.Close()
	})
	return conn
}

func tableWith(prefixes ...netip.Prefix) *Table {
	table := &Table{Counters: []string{"hits"}}
	hook := Hook{Type: nftables.ChainTypeFilter, Number: *nftables.ChainHookOutput, Priority: *nftables.ChainPriorityFilter}
	set := table.AddSet(Ranges("some", IPv4, prefixes))
	table.AddChain("out", hook).Add("a rule", Destination.Set(Is, set), Count("hits"))
	return table
}

func mustSync(t *testing.T, k *Keeper, table *Table, want Result) {
	t.Helper()
	if result, err := k.Sync(table); err != nil || result != want {
		t.Fatalf("Sync gives %d in place of %d: %v", result, want, err)
	}
}

func TestChangedElementsGiveTheSameSetAsAFreshOne(t *testing.T) {
	conn, random := dial(t), lab.Random(t)
	changed, fresh := conn.Keeper("changed", func() {}), conn.Keeper("fresh", func() {})
	mustSync(t, changed, tableWith(), Restored)
	for range 40 {
		// Wide prefixes often touch, overlap, and reach the first and the last address.
		var prefixes []netip.Prefix
		for range random.IntN(8) {
			addr := netip.AddrFrom4([4]byte{byte(random.IntN(256))})
			prefixes = append(prefixes, netip.PrefixFrom(addr, 1+random.IntN(5)).Masked())
		}
		if result, err := changed.Sync(tableWith(prefixes...)); err != nil || result > Updated {
			t.Fatalf("the change to %v gives %d: %v", prefixes, result, err)
		}
		_, err := fresh.Remove()
		lab.Must(t, err)
		mustSync(t, fresh, tableWith(prefixes...), Restored)
		want := strings.Replace(run(t, "list table inet fresh"), "fresh", "changed", 1)
		if diff := cmp.Diff(want, run(t, "list table inet changed")); diff != "" {
			t.Fatalf("after the change to %v:\n%s", prefixes, diff)
		}
	}
}

func TestEachKindOfOutsideChangeIsHeardAndUndone(t *testing.T) {
	var heard atomic.Bool
	k := dial(t).Keeper("ours", func() { heard.Store(true) })
	table := tableWith(netip.MustParsePrefix("10.0.0.0/24"))
	mustSync(t, k, table, Restored)
	want := run(t, "list table inet ours")
	for _, damage := range []string{
		"flush ruleset",
		"flush table inet ours",
		"flush set inet ours some-ip",
		"add element inet ours some-ip { 10.9.0.0/24 }",
		"insert rule inet ours out accept",
		"add chain inet ours out { policy drop; }",
		"add chain inet ours more",
		"add table inet ours { flags dormant; }",
	} {
		heard.Store(false)
		run(t, damage)
		lab.Eventually(t, "the keeper hears of: "+damage, func() error { return lab.Expect(heard.Load(), "it has not") })
		mustSync(t, k, table, Restored)
		if diff := cmp.Diff(want, run(t, "list table inet ours")); diff != "" {
			t.Errorf("after %q:\n%s", damage, diff)
		}
	}
}

func TestOwnAndUnrelatedChangesAreNoDamage(t *testing.T) {
	conn := dial(t)
	var heard atomic.Bool
	k := conn.Keeper("ours", func() {})
	conn.Keeper("marker", func() { heard.Store(true) })
	var many []netip.Prefix
	for i := range 50_000 {
		many = append(many, lab.Phantom(i).Subnets...)
	}
	mustSync(t, k, tableWith(many...), Restored)
	mustSync(t, k, tableWith(many[1:]...), Updated)
	run(t, "add table ip ours; add table inet other; add table inet marker")
	lab.Eventually(t, "all events have come", func() error { return lab.Expect(heard.Load(), "the last has not") })
	mustSync(t, k, tableWith(many[1:]...), Unchanged)
}

func TestTableIsWrittenAnewWhenEventsWereLost(t *testing.T) {
	run(t, "flush ruleset")
	conn, err := Dial()
	lab.Must(t, err)
	defer conn.Close()
	var heard atomic.Bool
	k := conn.Keeper("ours", func() { heard.Store(true) })
	mustSync(t, k, tableWith(), Restored)
	lab.Must(t, conn.events.SetReadBuffer(1))
	run(t, "add table inet busy; add chain inet busy c\n"+strings.Repeat("add rule inet busy c accept\n", 500))
	run(t, "insert rule inet ours out drop")
	go func() { _ = conn.Watch(t.Context()) }()
	lab.Eventually(t, "the keeper hears of the loss", func() error { return lab.Expect(heard.Load(), "it has not") })
	mustSync(t, k, tableWith(), Replaced)
	if listing := run(t, "list table inet ours"); strings.Contains(listing, "drop") {
		t.Errorf("the rule of which no event told is still there:\n%s", listing)
	}
}

func TestChangeWhileNobodyListensCountsAsLostEvents(t *testing.T) {
	conn := dial(t)
	k := conn.Keeper("ours", func() {})
	mustSync(t, k, tableWith(), Restored)
	lab.Must(t, conn.sendUnheard(func() error {
		run(t, "insert rule inet ours out drop")
		_, err := conn.Keeper("other", func() {}).Sync(tableWith())
		return err
	}))
	mustSync(t, k, tableWith(), Replaced)
	if !conn.mustListen {
		t.Error("the next large transaction would go unheard too")
	}
}

func TestRefusedTableChangesNothingAndTheNextGoesIn(t *testing.T) {
	k := dial(t).Keeper("ours", func() {})
	mustSync(t, k, tableWith(), Restored)
	want := run(t, "list table inet ours")
	broken := tableWith()
	for range 3 {
		broken.Chains[0].Add("", Count("missing"))
	}
	if _, err := k.Sync(broken); err == nil || run(t, "list table inet ours") != want {
		t.Fatalf("a rule with a missing counter gives %v, and:\n%s", err, run(t, "list table inet ours"))
	}
	mustSync(t, k, tableWith(), Replaced)
}

func TestCountersGoOnWhenTheTableIsReplaced(t *testing.T) {
	conn := dial(t)
	run(t, "table inet ours { counter hits { packets 7 bytes 0 }; chain old { accept; }; }")
	k := conn.Keeper("ours", func() {})
	_, err := k.Sync(tableWith())
	lab.Must(t, err)
	if counts, err := Counts("ours"); counts["hits"] != 7 {
		t.Errorf("the counters are %v: %v", counts, err)
	}
}

func TestVerifyNamesWhatIsWrong(t *testing.T) {
	for ruleset, want := range map[string]string{
		"":                                   "is missing",
		"table inet ours {}":                 "lost its chains",
		"table inet ours { chain c {}; }":    "lost the rules of chain c",
		"table inet ours { flags dormant; }": "is dormant",
		"table inet ours { chain c { accept; }; }": "<nil>",
	} {
		run(t, "flush ruleset\n"+ruleset)
		lab.Must(t, lab.Holds(fmt.Sprint(Verify("ours")), want))
	}
}

func TestForwardChainThatDropsIsFoundUnlessItLetsTheSenderThrough(t *testing.T) {
	sender := Sender{Link: "plait-tun0", Address: netip.MustParseAddr("10.244.1.2")}
	for _, c := range []struct {
		family, body string
		drops        bool
	}{
		{"inet", "policy drop;", true},
		{"ip", "policy drop; ct state established accept;", true},
		{"inet", "counter log drop;", true},
		{"inet", "reject;", true},
		{"inet", `policy drop; iifname "docker0" accept; iifname { "a", "b" } accept;`, true},
		{"inet", "policy drop; ip saddr 10.245.0.0/16 accept; ip saddr { 10.243.0.0/16, 10.244.2.0/23 } accept;", true},
		{"inet", "policy drop; ip saddr 10.0.0.0/8 drop; ip saddr { 10.0.0.0/8, 127.0.0.0/8 } reject;", true},
		{"inet", "policy drop; jump pods;", false},
		{"inet", "policy drop; ct state vmap { new : goto pods, invalid : drop };", false},
		{"ip6", "policy drop;", false},
		{"inet", "tcp dport 25 drop;", false},
		{"inet", "policy drop; accept;", false},
		{"inet", `policy drop; iifname "plait-tun0" accept;`, false},
		{"inet", `policy drop; iifname "plait*" accept;`, false},
		{"inet", `policy drop; iifname { "eth1", "plait-tun0" } accept;`, false},
		{"inet", "policy drop; ip saddr 10.244.0.0/16 accept;", false},
		{"ip", "policy drop; ip saddr 10.240.0.0/12 accept;", false},
		{"inet", "policy drop; ip saddr { 10.244.0.0/16, 172.16.0.0/12 } accept;", false},
	} {
		// Only some forward chains lead to the chain that knows the sender.
		run(t, fmt.Sprintf(`flush ruleset; table %s wall {
			chain pods { iifname "plait-tun0" accept; }
			chain through { type filter hook forward priority 0; %s }
		}`, c.family, c.body))
		if chains, err := DroppingChains(sender); err != nil || (len(chains) > 0) != c.drops {
			t.Errorf("%s chain { %s } gives %v: %v", c.family, c.body, chains, err)
		}
	}
}
