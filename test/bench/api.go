package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/plait-net/plait/test/lab"
)

// api has the agent read 5,000 Nodes from a real API server.
func (b *bench) api() {
	l := lab.Start(b, lab.Spec{Kubernetes: true, Flags: debug}, "east")
	n, members := l.Nodes[0], lab.Phantoms(0, peers)
	linkToAPI(l, n)
	l.Register(members[:50]...)
	amongFew := show("one join among 50, from event until committed", "ms", b.loneJoins(l, 50))
	n.Agent.Stop(syscall.SIGTERM)
	l.Register(members[50:]...)
	b.starts(l, members)

	n.StartAgent()
	amongMany := show("one join among 5,000, from event until committed", "ms", b.loneJoins(l, peers))
	before, busy := n.Status().Counters, b.busy(n.Agent)
	l.API.Heartbeat(members...)
	busy = b.busy(n.Agent) - busy
	b.join(n, peers+1, func() { l.Register(lab.Phantom(peers)) }) // after which all updates have been seen
	after := n.Status().Counters
	show("5,000 status updates: the agent's processor time for each", "µs", samples{1000 * busy / peers})
	sent := after.FlowChanges - before.FlowChanges - 2 + after.Transactions - before.Transactions
	b.report.atMost("5,000 status updates, messages sent to OVS", float64(sent), 0)

	n.Agent.Stop(syscall.SIGTERM)
	floor := show("a one-peer bundle among 5,000, pre-encoded", "ms", b.onePeerBundles(n))
	b.report.ratioAtMost("one join among 5,000, ms, over a one-peer bundle", amongMany, floor, 1.5)
	b.report.ratioAtMost("one join among 5,000, ms, over the same among 50", amongMany, amongFew, 1.5)
}

func (b *bench) loneJoins(l *lab.Lab, present int) (took samples) {
	n, joining := l.Nodes[0], lab.Phantom(peers)
	for range 3 * b.rounds {
		n.WaitPeers(present)
		took = append(took, b.join(n, present+1, func() { l.Register(joining) }))
		l.Unregister(joining.Name)
	}
	n.WaitPeers(present)
	return took
}

// list returns the milliseconds that it takes to download a collection, which must have at least so many bytes.
func (b *bench) list(l *lab.Lab, path string, least int64) (took float64) {
	b.quiet(l.Nodes[0], l.API.Server)
	ctx := lab.Context(b)
	return timed(func() {
		request := l.API.Client.Get().AbsPath(path).Param("resourceVersion", "0")
		stream, err := request.SetHeader("Accept", runtime.ContentTypeProtobuf).Stream(ctx)
		lab.Must(b, err)
		defer stream.Close()
		size, err := io.Copy(io.Discard, stream)
		lab.Must(b, err)
		lab.Must(b, lab.Expect(size >= least, "the list has only %d bytes", size))
	})
}

// stream is list for the events with which a watch begins under WatchList. They cost the server more than a list does.
func (b *bench) stream(l *lab.Lab, path string, objects int) (took float64) {
	b.quiet(l.Nodes[0], l.API.Server)
	ctx := lab.Context(b)
	return timed(func() {
		request := l.API.Client.Get().AbsPath(path).Param("watch", "true").Param("allowWatchBookmarks", "true")
		request.Param("sendInitialEvents", "true").Param("resourceVersionMatch", "NotOlderThan")
		stream, err := request.SetHeader("Accept", runtime.ContentTypeProtobuf).Stream(ctx)
		lab.Must(b, err)
		defer stream.Close()
		events := bufio.NewReaderSize(stream, 32<<10)
		for range objects {
			var size uint32
			lab.Must(b, binary.Read(events, binary.BigEndian, &size))
			_, err := events.Discard(int(size))
			lab.Must(b, err)
		}
	})
}

// readingMethods has the two ways in which an agent gets its first objects.
var readingMethods = []struct {
	name      string
	watchList bool
}{{"with a list", false}, {"with WatchList", true}}

// listed returns how many bytes of a resource the API server has sent in lists.
func (b *bench) listed(l *lab.Lab, resource string) (bytes float64) {
	text, err := l.API.Client.Get().AbsPath("/metrics").DoRaw(lab.Context(b))
	lab.Must(b, err)
	for line := range strings.Lines(string(text)) {
		listsIt := strings.Contains(line, `resource="`+resource+`"`) && strings.Contains(line, `verb="LIST"`)
		if strings.HasPrefix(line, "apiserver_response_sizes_sum{") && listsIt {
			bytes += b.number(line, `\} (\S+)`)
		}
	}
	return bytes
}

// start runs an agent, and returns the milliseconds until its log has each of the lines.
// It checks the way in which the agent has read a large resource.
func (b *bench) start(l *lab.Lab, resource string, watchList bool, lines ...string) (took []float64) {
	n, listed := l.Nodes[0], b.listed(l, resource)
	b.quiet(n, l.API.Server)
	began := time.Now()
	n.StartAgentWithEnv(fmt.Sprint("KUBE_FEATURE_WatchListClient=", watchList))
	for _, line := range lines {
		took = append(took, milliseconds(b.logged(n, 0, line).Sub(began)))
	}
	const fewBytes = 1 << 20 // the agent also lists its own Node and Pods alone
	streamed := b.listed(l, resource)-listed < fewBytes
	lab.Must(b, lab.Expect(streamed == watchList,
		"WatchList is %t, but the agent did the opposite; is etcd recent enough?", watchList))
	return took
}

func (b *bench) starts(l *lab.Lab, members []lab.Member) {
	n := l.Nodes[0]
	floorOnce := b.floorOf(n, members)
	var floor, list, stream samples
	var cold, coldReady, memory, again, againMemory [2]samples
	changed := 0
	for range b.rounds {
		floor, list = append(floor, floorOnce()), append(list, b.list(l, "/api/v1/nodes", 8000*peers))
		stream = append(stream, b.stream(l, "/api/v1/nodes", peers))
		for i, method := range readingMethods {
			n.Run("env -u KUBECONFIG %s uninstall", lab.Program("plaitd"))
			took := b.start(l, "nodes", method.watchList, fmt.Sprintf(`committed a bundle.*"peers": %d\}`, peers), "ready")
			cold[i], coldReady[i] = append(cold[i], took[0]), append(coldReady[i], took[1])
			memory[i] = append(memory[i], b.peak(n))
			b.verify(n, members, true)
			n.Agent.Stop(syscall.SIGTERM)

			again[i] = append(again[i], b.start(l, "nodes", method.watchList, "ready")[0])
			againMemory[i] = append(againMemory[i], b.peak(n))
			changed += n.Status().Counters.FlowChanges
			n.Agent.Stop(syscall.SIGTERM)
		}
	}
	floorTime := show("5,000 peers: the floor", "ms", floor)
	reading := []float64{
		show("reading 5,000 Nodes with a list", "ms", list),
		show("reading 5,000 Nodes with WatchList", "ms", stream),
	}
	for i, method := range readingMethods {
		how := method.name
		inSwitch := show("cold start "+how+", from exec until in the switch", "ms", cold[i])
		b.report.ratioAtMost("cold start "+how+", ms, over reading + floor", inSwitch, reading[i]+floorTime, 1.25)
		if method.watchList {
			b.report.ratioAtMost("the same, over a plain list + floor", inSwitch, reading[0]+floorTime, 1.25)
		}
		ready := show("cold start "+how+", until ready", "ms", coldReady[i])
		readyAgain := show("restart "+how+", until ready", "ms", again[i])
		b.report.ratioAtMost("restart "+how+", ms, over a cold start", readyAgain, ready, 1)
		b.report.atMost("cold start "+how+", peak memory, MiB", show("cold start "+how+", peak memory", "MiB", memory[i]), 35)
		b.report.atMost("restart "+how+", peak memory, MiB", show("restart "+how+", peak memory", "MiB", againMemory[i]), 50)
	}
	b.report.atMost("restart, flows changed", float64(changed), 0)
}

// linkToAPI gives a node a link of its own to the API server. Its uplink is a userspace bridge,
// which would take more processor time for a long list than the server and the agent together.
func linkToAPI(l *lab.Lab, n *lab.Node) {
	l.Underlay.Run(`ip link add api up type veth peer name api netns %s
		ip address add 203.0.113.0/31 dev api`, n.Path())
	n.Run(`ip link set api up
		ip address add 203.0.113.1/31 dev api
		ip route add %s via 203.0.113.0`, lab.Router)
}
