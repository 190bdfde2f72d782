package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// watcher is a run of plaitctl watch.
type watcher struct {
	*lab.Process
	t *testing.T
}

// startWatch returns once the watch has begun.
func startWatch(t *testing.T, h *lab.Host, args string) watcher {
	t.Helper()
	command := append([]string{"KUBECONFIG=/dev/null", lab.Program("plaitctl"), "watch"}, strings.Fields(args)...)
	w := watcher{Process: h.Start("env", command...), t: t}
	w.await("Watching ", func() {})
	return w
}

// await does something again and again, until a line of the output fits a pattern.
func (w watcher) await(pattern string, do func()) {
	w.t.Helper()
	line := regexp.MustCompile("(?m)" + pattern)
	lab.Eventually(w.t, "the watch shows "+pattern, func() error {
		lab.Must(w.t, w.Running())
		if line.MatchString(w.Log()) {
			return nil
		}
		do()
		return fmt.Errorf("it has shown:\n%.4000s", w.Log())
	})
}

func (w watcher) mustLack(parts ...string) {
	w.t.Helper()
	for _, part := range parts {
		lab.Must(w.t, lab.Expect(!strings.Contains(w.Log(), part), "the watch shows %q:\n%s", part, w.Log()))
	}
}

// sending returns a function that sends so many datagrams from a new port, and waits for no answer.
func sending(t *testing.T, from *lab.Host, to netip.AddrPort, count int) func() {
	return func() {
		conn, err := from.Dial("udp", 0, to)
		lab.Must(t, err)
		defer conn.Close()
		for range count {
			_, _ = conn.Write([]byte("a secret")) // an earlier one may have been refused
		}
	}
}

// inOneBurst keeps the programs that handle the packets from slowing their sender.
// On an emulated processor they would, to less than the rate that a meter lets through.
func inOneBurst(t *testing.T, send func()) func() {
	if !lab.Slow() {
		return send
	}
	return func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		lab.Must(t, unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_FIFO, Priority: 1}, 0))
		send()
		lab.Must(t, unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_NORMAL}, 0))
	}
}

// unusedAddress returns one in east's subnet. The given pods send to it without asking for its MAC.
func unusedAddress(pods ...*lab.Pod) netip.AddrPort {
	for _, pod := range pods {
		pod.Run("ip route add 10.244.1.99 via 10.244.1.1")
	}
	return netip.MustParseAddrPort("10.244.1.99:9")
}

// fromWorkstation returns the flags with which plaitctl reaches all nodes from the underlay.
func fromWorkstation(l *lab.Lab) string {
	return fmt.Sprintf(" --kubeconfig %s --via %s", l.API.Kubeconfig, l.Via())
}

// awaitPast waits until plaitctl watch --since has a line that fits a pattern, and returns its output.
func awaitPast(t *testing.T, h *lab.Host, args, pattern string) (out string) {
	t.Helper()
	lab.Eventually(t, "the history has "+pattern, func() error {
		out = ctl(t, h, "watch --since 1h "+args, 0)
		return lab.Expect(regexp.MustCompile("(?m)"+pattern).MatchString(out), "it has:\n%.4000s", out)
	})
	return out
}

// meteredCopies returns how many packets have come to the meters of a topic.
func meteredCopies(t *testing.T, n *lab.Node, topic flows.Topic) (packets uint64) {
	t.Helper()
	conn, err := n.OpenFlow(api.Bridge)
	lab.Must(t, err)
	defer conn.Close()
	counts, err := conn.MeterCounts(lab.Context(t))
	lab.Must(t, err)
	for id, count := range counts {
		if of, isOfCopies := flows.TopicOf(id); isOfCopies && of == topic {
			packets += count.Packets
		}
	}
	return packets
}

const onlyWebReachesDB = `{podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: web}}}]}]}`

func TestTrafficIsWatchedByNameWithItsVerdictAndReason(t *testing.T) {
	s := openShop(t)
	toDB := s.API.Service("db", "")
	toNobody := s.API.Service("empty", "")
	s.API.Endpoints("db", s.db.Endpoint())
	s.east.WaitEndpoints("db", s.db.Endpoint())
	s.API.Policy("shop/db-from-web", onlyWebReachesDB)
	expect(t, "the policy is in force", allowed(s.web.Host, toDB[0]), denied(s.probe.Host, to(s.db, 0)))

	t.Log("with nobody watching, a drop is kept and an allowed call is not copied")
	out := awaitPast(t, s.Underlay, fromWorkstation(s.Lab),
		`west  dropped    ops/probe -> shop/db  TCP \d+ .*ingress_policy \[shop/db-from-web\]: a NetworkPolicy isolates`)
	lab.Must(t, lab.Holds(out, "east, west  the agent has kept drops only since"))
	lab.Must(t, lab.Expect(!strings.Contains(out, "multicast"), "it shows what interfaces send by themselves:\n%s", out))
	lab.Must(t, lab.Expect(meteredCopies(t, s.east, flows.TopicConnection) == 0, "new connections were copied"))
	counted := sumOfSeries(t, s.west, `plait_namespace_dropped_packets_total\{pod_namespace="shop",reason="ingress_policy"\}`)
	lab.Must(t, lab.Expect(counted > 0, "no drop is counted for the namespace:\n%s", metrics(s.west)))
	awaitPast(t, s.Underlay, "--port 80"+fromWorkstation(s.Lab), `dropped    ops/probe -> shop/db`) // db's endpoint

	t.Log("a call between nodes is one line, with what each node knows")
	w := startWatch(t, s.Underlay, "-o wide"+fromWorkstation(s.Lab))
	for family, frontend := range toDB {
		w.await(fmt.Sprintf(`west  allowed    shop/web \(%s\) -> shop/db \(%s\)  UDP 8080 .* via Service default/db:80  `+
			`\(ingress: Accept by NetworkPolicy shop/db-from-web rule 1\)$`,
			s.web.Addresses[family], s.db.Addresses[family]), sending(t, s.web.Host, frontend, 1))
		w.await(fmt.Sprintf(`west  dropped    ops/probe \(%s\) -> shop/db .* via Service default/db:80  ingress_policy`,
			s.probe.Addresses[family]), sending(t, s.probe.Host, frontend, 1))
	}
	w.await(`east  allowed    node east \S+ -> shop/web \S+  TCP`, func() { _ = s.east.Handshake(to(s.web, 0)) })
	w.await(`east  allowed    shop/web \S+ -> 192.0.2.1  UDP 9 `, sending(t, s.web.Host, netip.AddrPortFrom(lab.Router, 9), 1))

	t.Log("each way to drop has its reason")
	w.await(`dropped    shop/web \S+ -> Service default/empty \S+  UDP 80 .* no_endpoint`, sending(t, s.web.Host, toNobody[1], 1))
	unused := unusedAddress(s.web, s.probe)
	w.await(`dropped    shop/web \S+ -> 10.244.1.99 on east .* no_route`, sending(t, s.web.Host, unused, 1))
	forged := udpFrame(flows.GatewayMAC(), s.probe.MAC("eth0"), to(s.web, 0), to(s.db, 0), "forged")
	wire := s.probe.Tap("eth0")
	w.await(fmt.Sprintf(`dropped    ops/probe \(%s\) -> shop/db .* spoofed`, s.web.Addresses[0]), func() { wire.Send(forged) })
	lab.Must(t, s.API.PodObject("shop/starting", "east", app("web")))
	starting := s.east.Pod("shop/starting")
	w.await(`dropped    shop/starting .* address_unreported \[shop/db-from-web\].*postStart`,
		sending(t, starting.Host, to(s.db, 0), 1))
	if lab.KernelDatapath() { // which reassembles this into more than an OpenFlow message can hold
		conn, err := s.probe.Dial("udp", 0, netip.AddrPortFrom(s.db.Addresses[0], 9))
		lab.Must(t, err)
		defer conn.Close()
		w.await(`dropped    ops/probe \S+ -> shop/db \S+  UDP 9 `, func() { _, _ = conn.Write(make([]byte, 65450)) })
	}

	t.Log("a meter that leaves copies out drops none of the packets that pass")
	ctl(t, s.east.Host, "pause 10m", 0)
	shared := flows.TopicConnection.OwnMeters()[0] - 1
	s.east.Ofctl("mod-meter", fmt.Sprintf("meter=%d,pktps,burst,stats,band=type=drop,rate=1,burst_size=1", shared))
	w.await(`^# \S+  east  \d+ left out: more connections were opened`, func() {
		for range 5 {
			lab.Must(t, attempt([]string{"udp"}, []call{allowed(s.web.Host, toDB[0]), allowed(s.web.Host, to(s.probe, 1))}))
		}
	})
	ctl(t, s.east.Host, "pause 0", 0)

	t.Log("a pod that floods hides no other pod's drops")
	flood := inOneBurst(t, sending(t, s.probe.Host, unused, 300))
	w.await(`^# \S+  east  \d+ from ops/probe left out: more packets were dropped`, flood)
	for port := uint16(100); port < 110; port++ {
		flood()
		sending(t, s.web.Host, netip.AddrPortFrom(unused.Addr(), port), 1)()
		w.await(fmt.Sprintf(`dropped    shop/web .* UDP %d `, port), func() {})
	}
	w.mustLack("secret", "lost its connection")

	t.Log("the copies of connections end with the last watch")
	w.Stop(syscall.SIGKILL)
	for _, n := range s.Nodes {
		lab.Eventually(t, "only drops are copied", func() error {
			return lab.Expect(!strings.Contains(n.Ofctl("dump-flows"), "0xff->"), "%s", n.Ofctl("dump-flows", "table=70"))
		})
	}
}

func TestWatchFiltersOutlastsRestartsAndShowsWhatAuditModeWouldDrop(t *testing.T) {
	s := openShop(t)
	unused := unusedAddress(s.web, s.probe)
	echo := strconv.Itoa(lab.EchoPort)

	t.Log("filters, on one node that has to ask the API server for names")
	byNamespace := startWatch(t, s.east.Host, "-n ops")
	byPod := startWatch(t, s.east.Host, "--pod shop/cache")
	byPort := startWatch(t, s.east.Host, "--port "+echo)
	onlyDrops := startWatch(t, s.east.Host, "--dropped -o json")
	calls := func() {
		sending(t, s.web.Host, unused, 1)()
		sending(t, s.web.Host, to(s.db, 0), 1)()
		sending(t, s.web.Host, to(s.cache, 0), 1)()
		sending(t, s.web.Host, to(s.twin, 1), 1)()
	}
	byNamespace.await(`east  forwarded  shop/web -> ops/web  UDP `+echo+`$`, calls)
	byPod.await(`shop/web -> shop/cache`, calls)
	byPort.await(`shop/web -> shop/db`, calls)
	onlyDrops.await(`^\{.*no_route.*\}$`, calls)
	byNamespace.mustLack("shop/db", "no_route")
	byPod.mustLack("shop/db", "no_route")
	byPort.mustLack("no_route")
	onlyDrops.mustLack("forwarded")
	var event api.Event
	lab.Must(t, json.Unmarshal([]byte(regexp.MustCompile(`(?m)^\{.*no_route.*`).FindString(onlyDrops.Log())), &event))
	lab.Must(t, lab.Expect(event.Source.Name == "shop/web" && event.Destination.Port == 9 && event.Verdict == api.VerdictDropped,
		"the JSON reads as %+v", event))

	t.Log("a Deployment stands for its later pods too")
	spec := `metadata: {name: web}, spec: {selector: {matchLabels: {app: web}},
  template: {metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: none}]}}}`
	lab.Must(t, s.API.Apply("/apis/apps/v1/namespaces/shop/deployments", "web", "apps/v1", "Deployment", spec))
	byWorkload := startWatch(t, s.Underlay, "-n shop --pod deploy/web"+fromWorkstation(s.Lab))
	lab.Must(t, s.API.PodObject("shop/web-2", "west", app("web")))
	replica := s.west.Pod("shop/web-2") // its status has no address yet
	byWorkload.await(`shop/web-2 -> shop/db`, func() {
		sending(t, s.cache.Host, to(s.db, 0), 1)()
		sending(t, replica.Host, to(s.db, 0), 1)()
	})
	byWorkload.mustLack("shop/cache -> ")
	byWorkload.Stop(syscall.SIGINT)

	t.Log("a filter says what it cannot judge")
	s.API.Policy("shop/closed", `{podSelector: {matchLabels: {app: cache}}, policyTypes: [Ingress]}`)
	expect(t, "the policy is in force", denied(s.east.Pod("ops/unlisted").Host, to(s.cache, 0)))
	awaitPast(t, s.west.Host, "-n ops", `^# .* left out: they have a pod that cannot be named`)

	t.Log("a watch says what it has missed while the switch or the agent was away, and goes on")
	s.east.Vswitchd.Stop(syscall.SIGKILL)
	s.east.StartVswitchd()
	byPort.await(`(?s)lost its connection to the switch.*shop/web -> shop/db`, calls)
	s.east.RestartAgent(syscall.SIGKILL)
	byPort.await(`(?s)not watched for now.*shop/web -> shop/db`, calls)
	awaitPast(t, s.east.Host, "", `^# .* the agent has kept drops only since`)
	for _, w := range []watcher{byNamespace, byPod, byPort, onlyDrops} {
		w.Stop(syscall.SIGINT)
	}

	t.Log("audit mode shows new connections at any time, and those that are open while someone watches")
	s.probe.MustReach(s.db.Addresses...)
	stream := s.probe.Stream(to(s.db, 0))
	s.west.RestartAgent(syscall.SIGTERM, "--audit-namespaces=shop")
	s.API.Policy("shop/db-from-web", onlyWebReachesDB)
	audited := `west  audited    ops/probe -> shop/db  %s ` + echo + ` .*ingress_policy \[shop/db-from-web\]`
	w := startWatch(t, s.west.Host, "--dropped")
	w.await(fmt.Sprintf(audited, "TCP"), func() {})
	w.Stop(syscall.SIGINT)
	expect(t, "it passes", allowed(s.probe.Host, to(s.db, 0)))
	awaitPast(t, s.west.Host, "", fmt.Sprintf(audited, "UDP"))
	lab.Must(t, stream.Stop())
}

func TestWatchIsPrivatePlainAndFreeWhenTurnedOff(t *testing.T) {
	_, east := single(t, lab.Spec{Flags: []string{withoutCopies}})
	web, free := limitedPod(t, east, "shop/web"), east.Pod("free")
	drop := sending(t, web.Host, unusedAddress(web, free), 1)
	lab.Eventually(t, "a drop is counted", func() error {
		drop()
		return lab.Expect(sumOfSeries(t, east, `plait_dropped_packets_total\{reason="no_route"\}`) > 0, "none is")
	})
	lab.Must(t, lab.Expect(meteredCopies(t, east, flows.TopicDrop) == 0, "drops were copied"))
	ctl(t, east.Host, "watch --since 1h", 0, "dropHistory is false", "No such drop")

	w := startWatch(t, east.Host, "--dropped")
	w.await(`shop/web -> 10.244.1.99 on east  UDP 9  no_route`, drop)
	ctl(t, east.Host, "trace shop/web 10.244.1.99", 1, "no pod or peer has", "plaitctl watch shows such packets")
	diagnose(t, east, "", "")
	web.Load(free.Host, free.Addresses[0], 2*egressLimit)
	w.await(`dropped    shop/web -> \?  \d+ packets .*bandwidth_limit: the pod has exceeded its egress bandwidth`, func() {})

	t.Log("the meters and the flows are repaired")
	east.Ofctl("del-meter", fmt.Sprint("meter=", flows.FirstMeter))
	east.WaitLog("put back", fmt.Sprintf("controller(meter_id=%d)", flows.FirstMeter))
	w.await(`UDP 10  no_route`, sending(t, free.Host, netip.MustParseAddrPort("10.244.1.99:10"), 1))

	t.Log("the port of the metrics serves none of it")
	for _, route := range []string{"watch", "connections"} {
		status := east.Run("curl -s -o /dev/null -w '%%{http_code}' --data '{}' http://127.0.0.1:9795/v1/%s", route)
		lab.Must(t, lab.Expect(status == "404", "%s answers %s there", route, status))
	}

	ctl(t, east.Host, "watch --since 0s", 2, "--since must be")
	ctl(t, east.Host, "watch --port 70000", 2, "--port")
	ctl(t, east.Host, "watch --since 1h --pod shop/wbe", 0, "closest names are", "shop/web")
	east.Agent.Stop(syscall.SIGTERM)
	for _, args := range []string{"watch", "watch --since 1h"} {
		ctl(t, east.Host, args, 2, "the Plait agent does not answer")
	}
}
