package e2e

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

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
	pods     [2][]*lab.Pod
	phantoms map[string]lab.Member
	made     int
}

func TestChaosLeavesEachNodeAsAFreshOneWouldBe(t *testing.T) {
	t.Parallel()
	c := &chaos{Lab: lab.New(t, lab.Spec{Kubernetes: true, Families: lab.DualStack}), t: t, random: lab.Random(t), phantoms: map[string]lab.Member{}}
	for i, name := range []string{"east", "west"} {
		n := c.AddNode(name)
		c.gates = append(c.gates, n.Gate())
		c.Register(n.Member)
		n.StartAgent()
		n.WaitReady()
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

func (c *chaos) addPod(node int) {
	c.made++
	c.Nodes[node].WaitReady()
	pod := c.Nodes[node].Sandbox(fmt.Sprint("pod-", c.made))
	lab.Eventually(c.t, "a pod is added", func() error {
		err := pod.Add()
		if err != nil && !errors.Is(err, lab.ErrNoConf) { // which a fault may have just removed
			lab.Must(c.t, lab.Holds(err.Error(), "try again later"))
		}
		return err
	})
	pod.Serve()
	c.pods[node] = append(c.pods[node], pod)
}

// disturb does one thing to a node, and does not wait for what follows from it.
func (c *chaos) disturb(node int) {
	n, pods := c.Nodes[node], c.pods[node]
	switch choice := c.random.IntN(12); {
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

// verify waits until each node has what a fresh one is given, and all pods reach each other.
func (c *chaos) verify() {
	for i, n := range c.Nodes {
		c.gates[i].Mend()
		// An agent that starts beside another program's route cannot know that it replaced ours, and leaves it.
		n.Run("ip route flush root 10.0.0.0/8 via %s", lab.Router)
		waitRoutes(c.t, n, append(slices.Collect(maps.Values(c.phantoms)), c.Nodes[1-i].Member)...)
		n.WaitStatus("has its pods", func(s api.Status) error {
			return lab.Expect(s.Ready && s.Pods == len(c.pods[i]) && len(n.Leases()) == 2*s.Pods, "it has %d, and the leases %v; %s", s.Pods, n.Leases(), s.Reason)
		})
		waitState(c.t, n, n.Name+" is as a fresh node", c.fresh(n, c.pods[i]))
	}
	all := slices.Concat(c.pods[:]...)
	for _, from := range all {
		for _, to := range all {
			if from != to {
				from.Call(lab.Echo(to.Addresses[c.random.IntN(2)]))
			}
		}
	}
}

// fresh returns the state of a new machine in a lab of its own, which has the
// node's name, its peers, and pods of the same names and addresses.
func (c *chaos) fresh(n *lab.Node, pods []*lab.Pod) (state []string) {
	var s lab.Script
	if s.Run(func() {
		l := lab.New(&s, lab.Spec{Families: lab.DualStack})
		twin := l.AddBareNode(n.Name)
		twin.Addresses, twin.Member = n.Addresses, n.Member
		twin.StartDatabase()
		twin.StartVswitchd()
		twin.Connect()
		l.Register(append(slices.Collect(maps.Values(c.phantoms)), c.Nodes[0].Member, c.Nodes[1].Member)...)
		for _, pod := range pods {
			// The next addresses are those after the last ones given.
			twin.Run("mkdir -p %s; cd %[1]s; echo %s >last_reserved_ip.0; echo %s >last_reserved_ip.1", lab.LeaseDir, pod.Addresses[0].Prev(), pod.Addresses[1].Prev())
			twin.StartAgent()
			twin.WaitReady()
			double := twin.Sandbox(pod.Name)
			double.Runtime.ContainerID = pod.ContainerID
			lab.Must(&s, double.Add())
			twin.Agent.Stop(syscall.SIGTERM)
		}
		var err error
		state, err = twin.State()
		lab.Must(&s, err)
	}) != 0 {
		c.t.Fatal("the fresh node failed")
	}
	return state
}

// allowance is how much each figure may rise from one round to another without a leak.
var allowance = map[string]float64{"go_goroutines": 5, "process_open_fds": 5, "go_memstats_next_gc_bytes": 2 << 20, "go_threads": 10}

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
