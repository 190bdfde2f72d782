package hostproxy

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/service"
	"github.com/plait-net/plait/test/lab"
)

// listing returns the node's ruleset as nft prints it, with its sets, chains and elements in order.
func (r *rig) listing() []string {
	r.t.Helper()
	text := strings.TrimSuffix(r.node.Run("nft list ruleset 2>&1"), "\n}")
	_, text, _ = strings.Cut(text, "\n")
	blocks := strings.Split(text, "\n\n")
	for i, block := range blocks {
		head, rest, hasElements := strings.Cut(block, "elements = {")
		if hasElements {
			list, _, _ := strings.Cut(rest, "}")
			elements := strings.Split(strings.Join(strings.Fields(list), " "), ", ")
			slices.Sort(elements)
			blocks[i] = head + strings.Join(elements, "\n")
		}
	}
	slices.Sort(blocks)
	return blocks
}

// randomService takes its frontends from a few keys, but none that is taken.
func randomService(random *rand.Rand, name string, taken map[service.Key]bool) *service.Served {
	served := &service.Served{Name: name, Affinity: []uint32{0, 0, 10, 86400}[random.IntN(4)]}
	for range random.IntN(4) {
		a := bothFamilies[random.IntN(2)]
		protocol := []flows.Protocol{flows.TCP, flows.UDP, flows.SCTP}[random.IntN(3)]
		f := service.Frontend{Backends: randomBackends(random, a.pod)}
		if random.IntN(3) == 0 {
			f.Outside = randomBackends(random, a.pod)
		}
		for range random.IntN(3) {
			f.Key = service.Key{Address: netip.AddrPortFrom(a.service, uint16(1+random.IntN(3))), Protocol: protocol}
			f.SourceRanges = nil
			if random.IntN(3) == 0 {
				f.SourceRanges = []netip.Prefix{netip.PrefixFrom(a.outside, 20+random.IntN(2)).Masked()}
			}
			if !taken[f.Key] {
				taken[f.Key] = true
				served.Frontends = append(served.Frontends, f)
			}
		}
	}
	return served
}

func randomBackends(random *rand.Rand, addr netip.Addr) *service.Backends {
	b := &service.Backends{}
	count := []int{0, 1, 2, 3, fewEndpoints + 1}[random.IntN(5)]
	for _, port := range random.Perm(count + 1)[:count] {
		b.Endpoints = append(b.Endpoints, netip.AddrPortFrom(addr, uint16(port+1)))
	}
	b.Drop = count == 0 && random.IntN(2) == 0
	return b
}

func TestChangesGiveTheSameTableAsAWholeWrite(t *testing.T) {
	changed, rewritten, random := newRig(t), newRig(t), lab.Random(t)
	changed.keep()
	all := map[string]*service.Served{}
	for round := range 40 {
		for range 1 + random.IntN(6) {
			name := fmt.Sprint("default/", random.IntN(5))
			delete(all, name)
			taken := map[service.Key]bool{}
			for _, other := range all {
				for _, f := range other.Frontends {
					taken[f.Key] = true
				}
			}
			if random.IntN(5) > 0 {
				all[name] = randomService(random, name, taken)
			}
			changed.Set(name, all[name])
		}
		changed.change()

		// Every other write goes over the table of the round before.
		if round%2 == 0 {
			rewritten.node.Run("nft flush ruleset")
		}
		rewritten.restart()
		for name, served := range all {
			rewritten.Set(name, served)
		}
		rewritten.keep()
		if diff := cmp.Diff(rewritten.listing(), changed.listing()); diff != "" {
			t.Fatalf("in round %d:\n%s", round, diff)
		}
	}
}

func TestOutsideChangesAreRepaired(t *testing.T) {
	r := newRig(t)
	r.keep(tcpService("default/web", "10.96.0.1:80", whoEndpoints(2)...))
	want := r.listing()
	for damage, logged := range map[string]string{
		"flush ruleset": "",
		"add table inet plait-services { flags dormant; }":                             "",
		"delete element inet plait-services all-frontends-ip { 10.96.0.1 . tcp . 80 }": ", after a change to all-frontends-ip",
		"insert rule inet plait-services output accept":                                ", after a change to output",
	} {
		r.touched.Store(false)
		r.node.Run("nft '%s'", damage)
		r.waitForEvents()
		if !r.touched.Load() {
			t.Errorf("the table does not tell of %q", damage)
		}
		out, rewritten := r.keep()
		wantOut := keep.Outcome{Changes: []string{"wrote nftables table inet plait-services" + logged}}
		if diff := cmp.Diff(wantOut, out) + cmp.Diff(want, r.listing()); diff != "" || !rewritten {
			t.Errorf("after %q, rewritten is %t:\n%s", damage, rewritten, diff)
		}
	}
}

func TestTableThatWasChangedWhileNoAgentRanIsReplaced(t *testing.T) {
	r := newRig(t)
	sticky := stickyService(100, whoEndpoints(2))
	r.keep(sticky)
	want := r.listing()
	for _, damage := range []string{
		"add table inet plait-services { flags dormant; }",
		"add chain inet plait-services more { type filter hook output priority 0; policy drop; }",
		"insert rule inet plait-services output tcp dport { 80, 81 } drop",
	} {
		r.node.Run("nft '%s'", damage)
		r.restart()
		r.keep(sticky)
		if diff := cmp.Diff(want, r.listing()); diff != "" {
			t.Errorf("after %q:\n%s", damage, diff)
		}
	}
}

func TestServicesThatCannotGoInHarmNoOther(t *testing.T) {
	r := newRig(t)
	endpoints := whoEndpoints(1)
	r.keep(tcpService("default/old", "10.96.0.1:80", endpoints...))

	// There are more than the socket has room to object to.
	const rejected = 600
	otherFamily := netip.MustParseAddrPort("[fd00:244::2]:81")
	for i := range rejected {
		name := fmt.Sprintf("default/wrong-%03d", i)
		r.Set(name, tcpService(name, fmt.Sprint("10.96.0.2:", i+1), otherFamily))
	}
	huge := tcpService("default/huge", "10.96.0.3:80", slices.Repeat(endpoints, mostSticky+1)...)
	huge.Affinity = 60
	out, _ := r.keep(huge, tcpService("default/young", "10.96.0.4:80", endpoints...))
	warnings := strings.Join(out.Warnings, "\n")
	lab.Must(t, lab.Holds(warnings, "default/huge has session affinity for pods alone"))
	lab.Must(t, lab.Holds(warnings, "default/wrong-000", "rejects it", "and 593 more"))
	r.who(r.node, "10.96.0.1:80")
	r.who(r.node, "10.96.0.3:80")
	r.who(r.node, "10.96.0.4:80")

	out, rewritten := r.keep(tcpService("default/wrong-000", "10.96.0.2:1", endpoints...))
	if rewritten {
		t.Error("the Services that are left out cause another rewrite")
	}
	lab.Must(t, lab.Holds(strings.Join(out.Warnings, "\n"), "and 592 more"))
	r.who(r.node, "10.96.0.2:1")
}

func TestRemoveDeletesTheTableAndForgetsTheServices(t *testing.T) {
	r := newRig(t)
	r.keep()
	empty := r.listing()
	r.change(tcpService("default/web", "10.96.0.1:80", whoEndpoints(1)...))
	for _, want := range [][]string{{"removed nftables table inet plait-services"}, nil} {
		var out keep.Outcome
		lab.Must(t, r.node.Do(func() error { return r.Remove(&out) }))
		if ruleset := r.node.Run("nft list ruleset"); ruleset != "" || !slices.Equal(out.Changes, want) {
			t.Errorf("Remove says %q, and leaves:\n%s", out.Changes, ruleset)
		}
	}
	if _, rewritten := r.keep(); !rewritten || !slices.Equal(r.listing(), empty) {
		t.Errorf("the next table is not empty, or rewritten is %t", rewritten)
	}
}

// cost calls Keep, and returns its processor time, with the kernel's, and how many bytes it allocates.
func (r *rig) cost(what string) (spent time.Duration, allocated uint64) {
	r.t.Helper()
	var before, after runtime.MemStats
	var start, end unix.Timespec
	var out keep.Outcome
	runtime.ReadMemStats(&before)
	lab.Must(r.t, r.node.Do(func() error {
		_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &start)
		_, err := r.Keep(&out)
		_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &end)
		return err
	}))
	runtime.ReadMemStats(&after)
	spent = time.Duration(end.Nano() - start.Nano())
	allocated = after.TotalAlloc - before.TotalAlloc
	r.t.Logf("%s: %v, %d KiB", what, spent, allocated>>10)
	if len(out.Warnings) > 0 {
		r.t.Errorf("%s: %q", what, out.Warnings)
	}
	return spent, allocated
}

func manyEndpoints(count int) (endpoints []netip.AddrPort) {
	for i := range count {
		endpoints = append(endpoints, netip.AddrPortFrom(netip.MustParseAddr("10.244.1.2"), uint16(10000+i)))
	}
	return endpoints
}

func TestOneChangeAmongManyServicesCostsLittle(t *testing.T) {
	r := newRig(t)
	for i := range 10_000 {
		name := fmt.Sprint("default/", i)
		r.Set(name, tcpService(name, fmt.Sprintf("10.96.%d.%d:80", i/256, i%256), whoEndpoints(5)...))
	}
	whole, allocated := r.cost("10,000 Services")
	if allocated > 15<<20 {
		t.Errorf("the whole table takes %d bytes", allocated)
	}
	r.Set("default/0", tcpService("default/0", "10.96.0.0:80", whoEndpoints(6)...))
	if one, _ := r.cost("one more endpoint"); one > whole/20 {
		t.Errorf("one change takes %v, and the whole table %v", one, whole)
	}
	r.who(r.outside, "10.96.39.15:80")
}

func TestLargestServicesGoIn(t *testing.T) {
	r := newRig(t)
	r.keep()
	fenced := tcpService("default/fenced", "10.96.0.3:80", whoEndpoints(1)...)
	for i := range 19_999 {
		prefix := netip.PrefixFrom(netip.AddrFrom4([4]byte{192, byte(i >> 7), byte(i << 1), 0}), 24)
		fenced.Frontends[0].SourceRanges = append(fenced.Frontends[0].SourceRanges, prefix)
	}
	for _, step := range []struct {
		what   string
		served *service.Served
	}{
		{"20,000 endpoints", tcpService("default/large", "10.96.0.2:80", manyEndpoints(20_000)...)},
		{"the first of them goes", tcpService("default/large", "10.96.0.2:80", manyEndpoints(20_000)[1:]...)},
		{"2,000 endpoints with affinity", stickyService(100, manyEndpoints(2000))},
		{"the first of them goes", stickyService(100, manyEndpoints(2000)[1:])},
		{"19,999 source ranges", fenced},
	} {
		r.Set(step.served.Name, step.served)
		r.cost(step.what)
	}
	r.who(r.outside, "10.96.0.3:80")
}
