package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// tcpdump returns its lines for the packets of a file that fit a filter. It fails on a file that ends within a record.
func tcpdump(h *lab.Host, path, filter string) ([]string, error) {
	out, err := h.Try("sh", "-c", `tcpdump -Z root -e -n -tt -r - "$1" <"$0" 2>"$0.err" || ! cat "$0.err"`, path, filter)
	return strings.FieldsFunc(out, func(r rune) bool { return r == '\n' }), err
}

// hasPackets returns an error unless tcpdump finds so many packets that fit a filter.
func hasPackets(h *lab.Host, path, filter string, count int) error {
	lines, err := tcpdump(h, path, filter)
	if err != nil {
		return err
	}
	return lab.Expect(len(lines) == count, "want %d packets for %q, and got %d: %q", count, filter, len(lines), lines)
}

// packetSockets lists the inodes of a node's packet sockets.
func packetSockets(n *lab.Node) string {
	return n.Run("awk '{print $NF}' /proc/net/packet | sort")
}

// streamsOn lists the processes that serve a stream of plaitctl's on a node.
func streamsOn(t *testing.T, n *lab.Node) (found []string) {
	node, err := os.Stat(n.Path())
	lab.Must(t, err)
	processes, err := filepath.Glob("/proc/[0-9]*")
	lab.Must(t, err)
	for _, process := range processes {
		// Other processes may end meanwhile.
		command, _ := os.ReadFile(process + "/cmdline")
		namespace, err := os.Stat(process + "/ns/net")
		if err == nil && os.SameFile(node, namespace) && strings.HasSuffix(string(command), "plaitctl\x00stream\x00") {
			found = append(found, process)
		}
	}
	return found
}

func waitForEnd(t *testing.T, p *lab.Process, status int) {
	t.Helper()
	lab.Eventually(t, "plaitctl ends", func() error { return lab.Expect(p.Running() != nil, "it runs") })
	lab.Must(t, lab.Holds(p.Running().Error(), fmt.Sprint("exit status ", status)))
}

// workstation ── via ──> west
// web ── east ══ tunnel ══ west ── db, cache
func TestTrafficOfAPodIsCapturedUntilTheClientOrThePodGoes(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	west, workstation := l.Nodes[1], l.Underlay
	cache := west.Pod("cache")
	web.WaitPing(cache.Addresses[0])
	showLink := func() string { return west.Run("ip -d link show %s", db.Link()) }
	sockets, link := packetSockets(west), showLink()
	nothingIsLeft := func() {
		t.Helper()
		lab.Eventually(t, "the node has no trace of a capture", func() error {
			streams, now := streamsOn(t, west), packetSockets(west)
			return lab.Expect(len(streams) == 0 && now == sockets, "it has the processes %v and the sockets %q", streams, now)
		})
	}
	via := l.Via()
	start := func(file string, flags ...string) (*lab.Process, string) {
		t.Helper()
		path := filepath.Join(l.Dir(), file)
		args := []string{"KUBECONFIG=/dev/null", lab.Program("plaitctl"), "--via", via, "--node", "west"}
		args = append(args, "capture", "db", "-w", path)
		client := workstation.Start("env", append(args, flags...)...)
		lab.Eventually(t, "the capture begins", func() error { return lab.Holds(client.Log(), "capturing default/db on west") })
		return client, path
	}
	ping := func(to *lab.Pod) { web.Run("ping -q -c 3 -i 0.01 -W 30 -s 1000 %s", to.Addresses[0]) }

	t.Log("It has each packet of that pod once, as soon as it comes, and Ctrl-C ends it.")
	whole, wholePath := start("whole.pcap")
	limited, limitedPath := start("limited.pcap", "--port", fmt.Sprint(lab.EchoPort), "-c", "2", "-s", "42")
	if streams, now := streamsOn(t, west), showLink(); len(streams) != 2 || packetSockets(west) == sockets || now != link {
		t.Errorf("during two captures the node has the processes %v, and the link was\n%s\nand is\n%s", streams, link, now)
	}
	ping(cache)
	ping(db)
	_, err := web.Ask("udp", lab.Echo(db.Addresses[0]))
	lab.Must(t, err)
	lab.Eventually(t, "the last packet is in the file", func() error { return hasPackets(workstation, wholePath, "udp", 2) })
	lab.Must(t, syscall.Kill(-whole.PID(), syscall.SIGINT)) // to its whole group, as from a terminal
	waitForEnd(t, whole, 0)
	lab.Must(t, lab.Holds(whole.Log(), "the last packets before Ctrl-C may be missing"))
	lines, err := tcpdump(workstation, wholePath, "")
	lab.Must(t, err)
	lab.Must(t, lab.Holds(whole.Log(), fmt.Sprintf("packets captured: %d, left out by the kernel: 0", len(lines))))
	lab.Must(t, hasPackets(workstation, wholePath, "icmp[0] == 8 and len == 1042 and ip[1027] >= 0", 3))
	lab.Must(t, hasPackets(workstation, wholePath, "icmp[0] == 0 and src "+db.Addresses[0].String(), 3))
	lab.Must(t, lab.Holds(workstation.Run("stat -c %%a %s", wholePath), "600"))

	t.Log("A port, a count and a snap length limit it.")
	waitForEnd(t, limited, 0)
	lab.Must(t, hasPackets(workstation, limitedPath, "udp and len > 42", 2))
	const fileHeader, recordHeader = 24, 16
	lab.Must(t, lab.Holds(workstation.Run("stat -c %%s %s", limitedPath), fmt.Sprint(fileHeader+2*(recordHeader+42))))

	t.Log("A client that is stuck does not hold up the pod, and one that is killed leaves nothing.")
	stuck, _ := start("stuck.pcap")
	stuck.Signal(syscall.SIGSTOP)
	const moreThanAllBuffers = 8 * 10_000_000 // bits
	web.Transfer(db.Host, db.Addresses[0], moreThanAllBuffers)
	stuck.Stop(syscall.SIGKILL)
	idle, _ := start("idle.pcap")
	idle.Stop(syscall.SIGKILL)
	nothingIsLeft()

	t.Log("It ends with the pod.")
	last, lastPath := start("last.pcap")
	ping(db)
	lab.Must(t, db.Del())
	waitForEnd(t, last, 0)
	lab.Must(t, lab.Holds(last.Log(), "pod default/db has gone"))
	lab.Must(t, hasPackets(workstation, lastPath, "icmp", 6))
}

func TestACaptureOnANodeCountsItsLossesAndRefusesWhatItCannotDo(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	web, db := east.Schedule("default/web", nil), east.Schedule("default/db", nil)
	web.MustReach(db.Addresses...)
	path := filepath.Join(l.Dir(), "db.pcap")
	plaitctl := lab.Program("plaitctl")

	l.API.Create("/api/v1/namespaces/default/pods",
		"{metadata: {name: exporter}, spec: {nodeName: east, hostNetwork: true, containers: [{name: main, image: none}]}}")
	lab.Must(t, l.API.PodStatus("default/exporter", east.Addresses[0]))
	lab.Must(t, l.API.PodObject("default/elsewhere", "east", nil))
	lab.Must(t, l.API.PodStatus("default/elsewhere", db.Addresses...))
	for args, cause := range map[string]string{
		"exporter":      "is on the host network",
		"elsewhere":     "has no link of Plait's on east",
		"dv":            `closest names are "default/db"`,
		"db -s 1000000": "at most 262144",
		"db --for -1s":  "is negative",
		"db -o json":    "--output does not apply",
	} {
		ctl(t, east.Host, fmt.Sprintf("capture %s -w %s --kubeconfig %s", args, path, l.API.Kubeconfig), 2, cause)
	}
	ctl(t, east.Host, "capture db", 2, "-w FILE")
	east.Run("! script -qec '%s capture db -w - --for 1s' %s.log </dev/null", plaitctl, path)
	lab.Must(t, lab.Holds(east.Run("cat %s.log", path), "not fit for a terminal"))
	const withoutRights = "! setpriv --bounding-set -net_raw --inh-caps -net_raw %s capture db -w %s --for 1s 2>&1"
	lab.Must(t, lab.Holds(east.Run(withoutRights, plaitctl, path), "needs root"))
	east.Run("test ! -e %s", path)
	east.WriteFile(path, "precious")
	ctl(t, east.Host, "capture db --for 1s -w "+path, 2, "file exists")
	lab.Must(t, lab.Holds(east.Run("cat %s", path), "precious"))

	t.Log("A pipe gets nothing but the pcap, and a time ends it.")
	flood := web.Flood(db.Addresses[0])
	lab.Must(t, lab.Holds(east.Run("%s capture db -w - -c 4 | tcpdump -Z root -n -r -", plaitctl), "ICMP echo reply"))
	ctl(t, east.Host, "capture db --for 100ms -w "+path+".busy", 0, "packets captured")
	flood.Stop()
	ctl(t, east.Host, "capture db --for 100ms --port 1 -w "+path+".idle", 0, "packets captured: 0,")
	lab.Must(t, hasPackets(east.Host, path+".idle", "", 0))

	t.Log("A second Ctrl-C ends it while nobody reads its output.")
	blocked := east.Start("sh", "-c", `trap : INT; mkfifo "$1"; "$0" capture db -w - 1<>"$1"; exit 0`, plaitctl, path+".fifo")
	lab.Eventually(t, "the capture begins", func() error { return lab.Holds(blocked.Log(), "capturing default/db") })
	web.Transfer(db.Host, db.Addresses[0], 8*1_000_000)
	lab.Eventually(t, "plaitctl ends", func() error {
		_ = syscall.Kill(-blocked.PID(), syscall.SIGINT) // it may have ended just now
		return lab.Expect(blocked.Running() != nil, "it runs")
	})

	t.Log("It works without the agent, and says what a slow client has cost it.")
	east.Agent.Stop(syscall.SIGKILL)
	slow := east.Start(plaitctl, "capture", "db", "-w", path+".slow")
	lab.Eventually(t, "the capture begins", func() error { return lab.Holds(slow.Log(), "capturing default/db") })
	slow.Signal(syscall.SIGSTOP)
	web.Transfer(db.Host, db.Addresses[0], 8*20_000_000)
	slow.Signal(syscall.SIGCONT)
	east.Run("ip link del %s", db.Link())
	waitForEnd(t, slow, 0)
	if !regexp.MustCompile(`captured: [1-9]\d*, left out by the kernel: [1-9]`).MatchString(slow.Log()) {
		t.Errorf("it says:\n%s", slow.Log())
	}
}
