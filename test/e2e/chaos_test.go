package e2e

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

var soak = flag.Duration("soak", 0, "go on with the chaos test for this long, and check that the agent does not grow")

// chaos is two nodes under faults. The agent on the second is never restarted, so that a leak shows.
type chaos struct {
	*lab.Lab
	t        *testing.T
	random   *rand.Rand
	gates    []*lab.Gate
	phantoms map[string]lab.Member
	// pods come and go. They are the members, whom a policy isolates from all but each other.
	pods [2][]*lab.Pod
	made int
	// guests stay, one on each node. The policy lets the invited one call the members.
	guests  [2]*lab.Pod
	invited int
	// service leads to members.
	service []netip.AddrPort
}

func TestChaosLeavesEachNodeAsAFreshOneWouldBe(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, Families: lab.DualStack})
	c := &chaos{Lab: l, t: t, random: lab.Random(t), phantoms: map[string]lab.Member{}}
	c.invite(0)
	c.service = c.API.Service("members", "")
	for i, name := range []string{"east", "west"} {
		n := c.AddNode(name)
		c.gates = append(c.gates, n.Gate())
		c.Register(n.Member)
		n.StartAgent()
		n.WaitReady()
		c.guests[i] = c.schedule(n, fmt.Sprint("guest-", i))
		c.addPod(i)
	}
	var sizes []map[string]float64
	for round, end := 0, time.Now().Add(*soak); round < 6 || time.Now().Before(end); round++ {
		for range 8 {
			c.disturb(c.random.IntN(2))
		}
		c.verify()
		c.Nodes[1].WaitStatus("has all its watches, if its size is to be judged", func(s api.Status) error {
			return lab.Expect(*soak == 0 || !strings.Contains(fmt.Sprint(s.Warnings), "API server"), "it warns %q", s.Warnings)
		})
		sizes = append(sizes, size(c.Nodes[1]))
		t.Logf("round %d is right; the agent on west has %v", round, sizes[round])
	}
	if *soak > 0 {
		mustStayFlat(t, sizes)
	}
}

// invite writes the policy.
func (c *chaos) invite(guest int) {
	const members = `podSelector: {matchLabels: {app: member}}`
	c.invited = guest
	c.API.Policy("default/members", fmt.Sprintf(`{%s, egress: [{to: [{%[1]s}]}],
  ingress: [{from: [{%[1]s}, {podSelector: {matchLabels: {app: guest-%d}}}]}]}`, members, guest))
}

func (c *chaos) serve(pods []*lab.Pod) {
	var endpoints []lab.Endpoint
	for _, pod := range pods {
		endpoints = append(endpoints, pod.Endpoint())
	}
	c.API.Endpoints("members", endpoints...)
}

func (c *chaos) addPod(node int) {
	c.pods[node] = append(c.pods[node], c.schedule(c.Nodes[node], "member"))
}

// schedule starts a pod of an app, and repeats its ADD for as long as a kubelet is told to.
func (c *chaos) schedule(n *lab.Node, appName string) *lab.Pod {
	c.made++
	name := fmt.Sprint("default/pod-", c.made)
	lab.Must(c.t, c.API.PodObject(name, n.Name, app(appName)))
	n.WaitReady()
	pod := n.Sandbox(name)
	lab.Eventually(c.t, "a pod is added", func() error {
		err := pod.Add()
		if err != nil && !errors.Is(err, lab.ErrNoConf) { // which a fault may have just removed
			lab.Must(c.t, lab.Holds(err.Error(), "try again later"))
		}
		return err
	})
	pod.Serve()
	lab.Must(c.t, c.API.PodStatus(name, pod.Addresses...))
	return pod
}

// disturb does one thing to a node, and does not wait for what follows from it.
func (c *chaos) disturb(node int) {
	n, pods := c.Nodes[node], c.pods[node]
	switch choice := c.random.IntN(14); {
	case choice < 4:
		faults := lab.Faults(pods[c.random.IntN(len(pods))])
		fault := faults[c.random.IntN(len(faults))]
		c.t.Logf("%s: %s", n.Name, fault.Name)
		_, _ = n.Try("sh", "-c", fault.Command) // an earlier fault may have taken its object away
	case choice < 6:
		c.churn()
	case choice == 6 && len(pods) < 4:
		c.gates[node].Mend()
		c.addPod(node)
	case choice <= 7 && len(pods) > 1:
		c.t.Logf("%s: %s leaves", n.Name, pods[0])
		if c.pods[node] = pods[1:]; c.random.IntN(2) == 0 {
			_ = pods[0].Del() // it fails while a fault has the conflist
		}
		pods[0].Vanish()
		c.API.Delete(lab.PodPath("default/" + pods[0].Name))
	case choice == 8 && node == 0:
		c.t.Logf("%s: the agent is killed", n.Name)
		n.Agent.Stop(syscall.SIGKILL)
		n.StartAgent()
	case choice == 9:
		c.t.Logf("%s: ovs-vswitchd is killed", n.Name)
		n.Vswitchd.Stop(syscall.SIGKILL)
		n.StartVswitchd()
	case choice == 10:
		c.t.Logf("%s: ovsdb-server is killed", n.Name)
		n.Database.Stop(syscall.SIGKILL)
		n.StartDatabase()
	case choice == 11:
		c.t.Logf("the policy invites the guest on %s", c.Nodes[1-c.invited].Name)
		c.invite(1 - c.invited)
	case choice == 12:
		c.t.Logf("the members' Service leads to those on %s alone", n.Name)
		c.serve(pods)
	default:
		c.t.Logf("%s: the API server is out of reach", n.Name)
		c.gates[node].Cut()
	}
}

func (c *chaos) churn() {
	for range 10 {
		m := lab.Phantom(c.random.IntN(40))
		if _, exists := c.phantoms[m.Name]; exists && c.random.IntN(2) == 0 {
			c.Unregister(m.Name)
			delete(c.phantoms, m.Name)
			continue
		}
		m.Address = lab.Phantom(100 + c.random.IntN(100)).Address
		c.Register(m)
		c.phantoms[m.Name] = m
	}
}

// verify waits until each node has what a fresh one is given, all members reach each other, and the policy holds.
func (c *chaos) verify() {
	c.serve(slices.Concat(c.pods[:]...))
	for i, n := range c.Nodes {
		c.gates[i].Mend()
		// An agent that starts beside another program's route cannot know that it replaced ours, and leaves it.
		n.Run("ip route flush root 10.0.0.0/8 via %s", lab.Router)
		waitRoutes(c.t, n, append(slices.Collect(maps.Values(c.phantoms)), c.Nodes[1-i].Member)...)
		pods := append([]*lab.Pod{c.guests[i]}, c.pods[i]...)
		n.WaitStatus("has its pods", func(s api.Status) error {
			leases := n.Leases()
			right := s.Ready && s.Pods == len(pods) && len(leases) == 2*s.Pods
			return lab.Expect(right, "it has %d, and the leases %v; %s", s.Pods, leases, s.Reason)
		})
		c.waitAsFresh(n, pods)
	}
	all := slices.Concat(c.pods[:]...)
	for _, from := range all {
		for _, to := range all {
			if from != to {
				from.Call(lab.Echo(to.Addresses[c.random.IntN(2)]))
			}
		}
	}
	c.verifyPolicy()
}

// verifyPolicy waits until the members admit the invited guest and no other, and reach neither a guest nor the outside.
func (c *chaos) verifyPolicy() {
	outside := lab.Echo(c.Underlay.Addresses[c.random.IntN(2)])
	var calls []call
	for i, guest := range c.guests {
		calls = append(calls, allowed(guest.Host, to(c.guests[1-i], c.random.IntN(2))), allowed(guest.Host, outside))
	}
	for _, pod := range slices.Concat(c.pods[:]...) {
		family := c.random.IntN(2)
		calls = append(calls,
			allowed(pod.Host, c.service[family]),
			allowed(c.guests[c.invited].Host, to(pod, family)), denied(c.guests[1-c.invited].Host, to(pod, family)),
			denied(pod.Host, to(c.guests[c.random.IntN(2)], family)), denied(pod.Host, outside))
	}
	expect(c.t, "the policy's verdicts hold", calls...)
}

// waitAsFresh waits until a node has the state of a new machine in a lab of its own,
// which has the node's name, its API server, and pods of the same names and addresses.
func (c *chaos) waitAsFresh(n *lab.Node, pods []*lab.Pod) {
	var s lab.Script
	if s.Run(func() {
		twin := lab.New(&s, lab.Spec{Families: lab.DualStack}).AddBareNode(n.Name)
		twin.Addresses, twin.Member = n.Addresses, n.Member
		twin.StartDatabase()
		twin.StartVswitchd()
		twin.Connect()
		twin.GateTo(c.API)
		for _, pod := range pods {
			if twin.Agent != nil {
				twin.Agent.Stop(syscall.SIGTERM)
			}
			// The next addresses are those after the last ones given.
			twin.Run("mkdir -p %s; cd %[1]s; echo %s >last_reserved_ip.0; echo %s >last_reserved_ip.1",
				lab.LeaseDir, pod.Addresses[0].Prev(), pod.Addresses[1].Prev())
			twin.StartAgent()
			twin.WaitReady()
			double := twin.Sandbox(pod.Name)
			double.Runtime.ContainerID = pod.ContainerID
			lab.Must(&s, double.Add())
		}
		lab.Eventually(&s, n.Name+" is as a fresh node", func() error {
			want, freshErr := twin.State()
			have, err := n.State()
			diff := cmp.Diff(want, have)
			return errors.Join(freshErr, err, lab.Expect(diff == "", "-fresh +have:\n%.3000s", diff))
		})
	}) != 0 {
		c.t.Fatalf("the comparison of %s with a fresh node failed", n.Name)
	}
}

// allowance is how much each figure may rise from one round to another without a leak.
var allowance = map[string]float64{
	"go_goroutines": 5, "process_open_fds": 5, "go_memstats_next_gc_bytes": 2 << 20, "go_threads": 10,
}

func size(n *lab.Node) map[string]float64 {
	served, size := metrics(n), map[string]float64{}
	for name := range allowance {
		size[name], _ = strconv.ParseFloat(regexp.MustCompile(`(?m)^` + name + ` (\S+)`).FindStringSubmatch(served)[1], 64)
	}
	return size
}

// mustStayFlat compares the second quarter of the rounds, when the agent is warm, with the last.
func mustStayFlat(t *testing.T, sizes []map[string]float64) {
	quarter := len(sizes) / 4
	for name, allowed := range allowance {
		median := func(rounds []map[string]float64) float64 {
			var values []float64
			for _, size := range rounds {
				values = append(values, size[name])
			}
			slices.Sort(values)
			return values[len(values)/2]
		}
		early, late := median(sizes[quarter:2*quarter]), median(sizes[len(sizes)-quarter:])
		t.Logf("%s: %.0f early, %.0f late", name, early, late)
		if late > early+allowed {
			t.Errorf("%s grew by more than %.0f", name, allowed)
		}
	}
}
