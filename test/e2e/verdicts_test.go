package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/plait-net/plait/test/lab"
)

// steadyProbe sends numbered datagrams from one pod to a port of its own on another. They get
// no answer, so the switch takes each for the beginning of a connection.
type steadyProbe struct {
	connection
	sender, receiver net.Conn
	silent           atomic.Bool
	// arrived is the number of the last sweep that got through.
	arrived atomic.Uint64
}

func newSteadyProbe(t *testing.T, client, server *actor) *steadyProbe {
	t.Helper()
	probe := &steadyProbe{}
	lab.Must(t, server.pod.Do(func() (err error) {
		probe.receiver, err = net.ListenUDP("udp4", nil)
		return err
	}))
	t.Cleanup(func() { _ = probe.receiver.Close() })
	port := probe.receiver.LocalAddr().(*net.UDPAddr).Port
	sender, err := client.pod.Dial("udp", 0, netip.AddrPortFrom(server.addresses[0], uint16(port)))
	lab.Must(t, err)
	t.Cleanup(func() { _ = sender.Close() })
	probe.sender = sender
	probe.connection = connection{client.in(0), server.in(0), "UDP", int32(port)}
	probe.silent.Store(true)
	go probe.receive()
	return probe
}

func (p *steadyProbe) receive() {
	datagram := make([]byte, 8)
	for {
		if _, err := p.receiver.Read(datagram); err != nil {
			return
		}
		p.arrived.Store(be.Uint64(datagram))
	}
}

// steadyProber sends on all probes that are not silent, sweep after sweep, until the test ends.
type steadyProber struct {
	t      *testing.T
	probes []*steadyProbe
	sweep  atomic.Uint64
}

func startSteadyProber(t *testing.T, clients, servers []*actor) *steadyProber {
	t.Helper()
	p := &steadyProber{t: t}
	for _, server := range servers {
		for _, client := range clients {
			p.probes = append(p.probes, newSteadyProbe(t, client, server))
		}
	}
	var sender sync.WaitGroup
	t.Cleanup(sender.Wait)
	sender.Go(func() {
		ticker := time.NewTicker(lab.Patience() / 2000)
		defer ticker.Stop()
		for t.Context().Err() == nil {
			<-ticker.C
			p.sendSweep()
		}
	})
	return p
}

func (p *steadyProber) sendSweep() {
	datagram := be.AppendUint64(nil, p.sweep.Add(1))
	for _, probe := range p.probes {
		if !probe.silent.Load() {
			_, _ = probe.sender.Write(datagram) // a failure shows as a datagram that does not arrive
		}
	}
}

// waitVerdicts waits until, for some sweeps in a row, just those probes get through that the policies allow.
// It returns how many were allowed and denied.
func (p *steadyProber) waitVerdicts(what string, w world) (allowed, denied int) {
	p.t.Helper()
	const sweeps = 3
	lab.Eventually(p.t, what, func() (differences error) {
		first := p.sweep.Load() + 1
		lab.Eventually(p.t, "the probes are sent", func() error { return lab.Expect(p.sweep.Load() >= first+sweeps, "not yet") })
		allowed, denied = 0, 0
		for _, probe := range p.probes {
			if probe.silent.Load() {
				continue
			}
			want := w.admits("Ingress", probe.connection)
			if want {
				allowed++
			} else {
				denied++
			}
			if got := probe.arrived.Load() >= first; got != want {
				differences = errors.Join(differences, fmt.Errorf("%s to %s: allowed is %t, but arrived is %t",
					probe.from.name, probe.to.name, want, got))
			}
		}
		return differences
	})
	return allowed, denied
}

const (
	// stranger is the client that no rule names.
	stranger = "stranger"
	// everyone stands for a rule that names no client, and so admits all.
	everyone = "*"
)

// verdictCluster has servers on one node, whose policies change, and their clients on another.
type verdictCluster struct {
	*lab.Lab
	world
	*steadyProber
	servers []*actor
}

// startVerdictCluster also leaves one more server closed and probed for good. That makes the broad kind of
// cached flow the oldest, and so the first that the userspace datapath searches.
func startVerdictCluster(t *testing.T) *verdictCluster {
	t.Helper()
	c := &verdictCluster{Lab: lab.Start(t, lab.Spec{Kubernetes: true}, "east", "west")}
	c.policies = map[string]networkingv1.NetworkPolicy{}
	schedule := func(n *lab.Node, name string) *actor {
		labels := map[string]string{"name": name}
		pod := n.Schedule("default/"+name, labels)
		return &actor{party: party{namespace: "default", name: name, labels: labels}, addresses: pod.Addresses, pod: pod}
	}
	east, west := c.Nodes[0], c.Nodes[1]
	c.servers = []*actor{schedule(east, "db"), schedule(east, "cache"), schedule(east, "queue")}
	clients := []*actor{schedule(west, "web"), schedule(west, "batch"), schedule(west, stranger)}
	closed := schedule(east, "closed")
	c.admit(closed)
	lab.Eventually(t, "the server is isolated", func() error {
		return lab.Holds(east.Ofctl("dump-flows", "table=60"), closed.addresses[0].String())
	})
	startSteadyProber(t, clients[:1], []*actor{closed}).probes[0].silent.Store(false)
	east.WaitDropped("ingress_policy", 1)
	c.steadyProber = startSteadyProber(t, clients, c.servers)
	return c
}

// admit isolates a server from all but the named clients.
func (c *verdictCluster) admit(server *actor, clients ...string) {
	policy := networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: server.namespace}}
	policy.Spec.PodSelector.MatchLabels = server.labels
	for _, name := range clients {
		var rule networkingv1.NetworkPolicyIngressRule
		if name != everyone {
			selector := &metav1.LabelSelector{MatchLabels: map[string]string{"name": name}}
			rule.From = []networkingv1.NetworkPolicyPeer{{PodSelector: selector}}
		}
		policy.Spec.Ingress = append(policy.Spec.Ingress, rule)
	}
	c.policies[server.name] = policy
	spec, _ := json.Marshal(policy.Spec)
	c.API.Policy(server.namespace+"/"+server.name, string(spec))
}

// An allowed client gets a narrow cached flow, and a client of a policy that denies all a broad one
// that overlaps it. Some releases of OVS then update the wrong one.
func TestTrafficGetsEachNewVerdictUnderSteadyProbing(t *testing.T) {
	t.Parallel()
	d := dice{lab.Random(t)}
	c := startVerdictCluster(t)
	var allowed, denied int
	for round := range 8 {
		// Rules that name clients come last, since they make all cached flows narrow.
		choices := [][]string{{everyone}, {everyone}, nil}
		if round >= 5 {
			choices = [][]string{{everyone}, {"web"}, {"batch"}, {"web", "batch"}}
		}
		// The stranger calls only while all are denied. Under a rule it would get a narrow flow too.
		for _, probe := range c.probes {
			probe.silent.Store(probe.from.name == stranger)
		}
		for _, server := range c.servers {
			c.admit(server, one(d, choices...)...)
		}
		nowAllowed, nowDenied := c.waitVerdicts(fmt.Sprintf("the rules of round %d hold", round), c.world)
		allowed += nowAllowed
		denied += nowDenied

		for _, server := range c.servers {
			c.admit(server)
		}
		c.waitVerdicts(fmt.Sprintf("all are denied in round %d", round), c.world)
		for _, probe := range c.probes {
			probe.silent.Store(false)
		}
		c.waitVerdicts(fmt.Sprintf("the stranger is denied in round %d", round), c.world)
	}
	t.Logf("under rules, %d probes were allowed and %d denied", allowed, denied)
}
