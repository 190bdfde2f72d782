package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

func (b *bench) number(text, pattern string) float64 {
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if match == nil {
		b.Fatalf("nothing matches %s in %.300s", pattern, text)
	}
	value, err := strconv.ParseFloat(match[1], 64)
	lab.Must(b, err)
	return value
}

// readings returns the sum of one of the agent's histograms, in milliseconds, and its count.
func (b *bench) readings(n *lab.Node, histogram string) (sum, count float64) {
	dial := func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", n.Outside(api.DefaultSocket))
	}
	client := http.Client{Timeout: lab.Patience(), Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}
	reply, err := client.Get("http://plaitd/metrics")
	lab.Must(b, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	lab.Must(b, err)
	return 1000 * b.number(string(text), histogram+`_sum (\S+)`), b.number(string(text), histogram+`_count (\S+)`)
}

// join returns the milliseconds from the agent's knowing of a change until it is committed.
func (b *bench) join(n *lab.Node, peers int, change func()) float64 {
	return b.commit(n, "plait_event_to_switch_seconds", peers, change)
}

// commit returns what a histogram reads for the one bundle that a change takes.
func (b *bench) commit(n *lab.Node, histogram string, peers int, change func()) float64 {
	sum, count := b.readings(n, histogram)
	b.quiet(n)
	logged := len(n.Agent.Log())
	change()
	b.logged(n, logged, fmt.Sprintf(`committed a bundle.*"peers": %d\}`, peers))
	after, countAfter := b.readings(n, histogram)
	lab.Must(b, lab.Expect(countAfter == count+1, "the change took %.0f bundles", countAfter-count))
	return after - sum
}

// logged waits for a line past an offset in the agent's log, and returns its time.
// It looks seldom, so as not to take the processor from what is measured.
func (b *bench) logged(n *lab.Node, offset int, pattern string) time.Time {
	line := regexp.MustCompile(`(?m)^(\S+)\t\w+\t` + pattern)
	for deadline := time.Now().Add(lab.Patience()); time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
		if match := line.FindStringSubmatch(n.Agent.Log()[offset:]); match != nil {
			when, err := time.Parse("2006-01-02T15:04:05.000Z0700", match[1])
			lab.Must(b, err)
			return when
		}
	}
	b.Fatalf("the agent never logged %s", pattern)
	return time.Time{}
}

// busy returns the processor time that some processes have used, in milliseconds. It leaves out those that are nil.
func (b *bench) busy(processes ...*lab.Process) (total float64) {
	var threads []string
	for _, p := range processes {
		if p != nil {
			found, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", p.PID()))
			threads = append(threads, found...)
		}
	}
	for _, path := range threads {
		if text, err := os.ReadFile(path); err == nil {
			total += b.number(string(text), `^(\d+)`) / 1e6
		}
	}
	return total
}

// quiet waits until the node's daemons have finished the work of the last round.
func (b *bench) quiet(n *lab.Node, others ...*lab.Process) {
	b.awaitIdle(append(others, n.Vswitchd, n.Agent)...)
}

func (b *bench) awaitIdle(processes ...*lab.Process) {
	lab.Eventually(b, "the node is idle", func() error {
		before := b.busy(processes...)
		time.Sleep(100 * time.Millisecond)
		return lab.Expect(b.busy(processes...)-before < 8, "it is busy")
	})
}

// peak returns the most memory that the agent has had resident, in MiB.
func (b *bench) peak(n *lab.Node) float64 { return b.peakOf(n.Agent) }

func (b *bench) peakOf(p *lab.Process) float64 {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	lab.Must(b, err)
	return b.number(string(text), `VmHWM:\s+(\d+)`) / 1024
}

// verify checks that the switch has exactly the members' flows, and the host a route for the last.
func (b *bench) verify(n *lab.Node, members []lab.Member, routes bool) {
	want := map[string]bool{}
	for _, f := range peerFlows(members) {
		want[f.String()] = true
	}
	for _, e := range n.Entries() {
		if text := e.String(); flows.KindOf(e.Cookie) == flows.KindPeer {
			lab.Must(b, lab.Expect(want[text], "the switch holds %s", text))
			delete(want, text)
		}
	}
	lab.Must(b, lab.Expect(len(want) == 0, "the switch lacks %d flows", len(want)))
	if routes {
		lab.Eventually(b, "each peer has a route", func() error {
			count := strings.Count(n.Run("ip route show proto 112"), "/26")
			return lab.Expect(count == len(members), "%d have", count)
		})
	}
}

// verifyWire checks that the switch sends to so many peers by a wire.
func (b *bench) verifyWire(n *lab.Node, wire flows.Wire, want int) {
	count := 0
	for _, path := range flows.PathsOf(heldFlows(n)) {
		if path.Wire == wire {
			count++
		}
	}
	lab.Must(b, lab.Expect(count == want, "the switch sends to %d peers by wire %d, and not to %d", count, wire, want))
}

func heldFlows(n *lab.Node) (held []openflow.Flow) {
	for _, e := range n.Entries() {
		held = append(held, e.Flow)
	}
	return held
}
