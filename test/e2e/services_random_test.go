package e2e

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/plait-net/plait/test/lab"
)

const (
	randomServices = 24
	// A case is called in batches until the clusters agree. It has at most five backends, so
	// the chance that mostBatches miss one is below 1 in 10^20.
	callsInBatch = 8
	mostBatches  = 40
	// mostTimeouts in one cluster are no accident, and end a case sooner.
	mostTimeouts = 10
	// casesAtOnce is high because most of the time goes to waiting for calls that are dropped.
	casesAtOnce = 64
	// mostDisagreements ends a round early, since each takes all batches.
	mostDisagreements = 10
)

// proxyComparison gives the same Services to three clusters, of which Plait serves one and kube-proxy the others:
//
//	east-1, east-2 ── east ══ tunnel ══ west ── west-1, west-2
//	                    └──── underlay ───┘
//
// Pods and nodes are the backends. They call too, and so does the underlay, as a client from outside.
type proxyComparison struct {
	t           *testing.T
	dice        serviceDice
	plait       *twinCluster
	kubeProxies []*twinCluster
	nodes       []randomBackend
	// callers has the pods, the nodes and the outside client, as three groups.
	callers   [][]serviceCaller
	sentinels int

	mu sync.Mutex
	// seen counts the cases that have each kind of result, and those that each known difference bears on.
	seen          map[string]int
	disagreements int
}

// caseTallies is a case with its results in each cluster.
type caseTallies struct {
	serviceCase
	in map[*twinCluster]callTally
}

// timeouts returns the most that one cluster has had.
func (c caseTallies) timeouts() (most int) {
	for _, tally := range c.in {
		most = max(most, tally[callDropped])
	}
	return most
}

func TestRandomServicesBehaveAsWithKubeProxy(t *testing.T) {
	t.Parallel()
	c := startProxyComparison(t)
	c.assignZones()
	first := c.drawUntilAllTraits(func() (all []drawnService) {
		for number := range randomServices {
			all = append(all, c.dice.service(number))
		}
		return all
	})
	second := c.drawUntilAllTraits(func() []drawnService { return c.dice.change(first) })
	c.round(nil, first)
	c.round(first, second)

	for _, cluster := range c.clusters() {
		cluster.checkWhoTranslates(t)
	}
	for _, kind := range slices.Sorted(maps.Keys(c.seen)) {
		t.Logf("%4d cases: %s", c.seen[kind], kind)
	}
	for kind := range c.kindsOf(serviceCase{}, nil) {
		if c.seen[kind] == 0 {
			t.Errorf("no case had this result: %s", kind)
		}
	}
}

func startProxyComparison(t *testing.T) *proxyComparison {
	d := dice{lab.Random(t)}
	c := &proxyComparison{t: t, plait: startPlaitTwin(t, d), seen: map[string]int{}}
	for _, mode := range []string{"nftables", "iptables"} {
		twin := startKubeProxyTwin(t, d, c.plait.API, mode)
		lab.Must(t, lab.Expect(fmt.Sprint(twin.pods) == fmt.Sprint(c.plait.pods), "%v differ from %v", twin.pods, c.plait.pods))
		c.kubeProxies = append(c.kubeProxies, twin)
	}
	c.dice.dice = d
	var pods, nodes []serviceCaller
	for _, pod := range c.plait.pods {
		backend := randomBackend{name: pod.Name, node: pod.Node.Name, addresses: pod.Addresses}
		c.dice.backends = append(c.dice.backends, backend)
		pods = append(pods, serviceCaller{randomBackend: backend, isPod: true})
	}
	for _, n := range c.plait.Nodes {
		backend := randomBackend{name: n.Name, node: n.Name, addresses: n.Addresses}
		c.dice.backends = append(c.dice.backends, backend)
		c.nodes = append(c.nodes, backend)
		nodes = append(nodes, serviceCaller{randomBackend: backend})
	}
	outside := randomBackend{name: c.plait.Underlay.Name, addresses: []netip.Addr{lab.Router, netip.MustParseAddr("2001:db8::1")}}
	c.callers = [][]serviceCaller{pods, nodes, {{randomBackend: outside}}}
	return c
}

func (c *proxyComparison) clusters() []*twinCluster {
	return append([]*twinCluster{c.plait}, c.kubeProxies...)
}

// drawUntilAllTraits returns the first draw that covers everything, so that every seed does.
func (c *proxyComparison) drawUntilAllTraits(draw func() []drawnService) []drawnService {
	var missing []string
	for range 10_000 {
		all := draw()
		missing = missingTraits(all)
		if len(missing) == 0 {
			return all
		}
	}
	c.t.Fatalf("no draw has all traits; the last lacks %q", missing)
	return nil
}

// round changes the Services under the running proxies, and compares them.
//
// Two proxies need not pick the same backend for a client with session affinity. So a sticky Service is called with
// affinity first, and then without. The backend of the first calls stays in the tally, and must be in the common set.
func (c *proxyComparison) round(before, after []drawnService) {
	cases := c.casesOf(before, after)
	c.deleteWhatIsGone(before, after)
	for _, s := range after {
		if s.sticky {
			s.spec.SessionAffinity = corev1.ServiceAffinityClientIP
		}
		applyDrawn(c.t, c.plait.API, s)
	}
	c.waitForProxies()
	c.checkAffinity(cases)

	for _, s := range after {
		if s.sticky {
			s.spec.SessionAffinity = corev1.ServiceAffinityNone
			applyDrawn(c.t, c.plait.API, s)
		}
	}
	c.waitForProxies()
	var calls errgroup.Group
	calls.SetLimit(casesAtOnce)
	for _, one := range cases {
		calls.Go(func() error { return c.compare(one) })
	}
	lab.Must(c.t, calls.Wait())
	if c.t.Failed() {
		c.t.FailNow()
	}
}

// casesOf has a pod, a node and the outside client call each address that a Service has, or had in the round before.
func (c *proxyComparison) casesOf(before, after []drawnService) (cases []caseTallies) {
	add := func(one serviceCase) {
		for _, group := range c.callers {
			one.caller = group[c.dice.IntN(len(group))]
			tallies := map[*twinCluster]callTally{}
			for _, cluster := range c.clusters() {
				tallies[cluster] = callTally{}
			}
			cases = append(cases, caseTallies{serviceCase: one, in: tallies})
		}
	}
	// An address may pass from one of a Service's ports to another.
	key := func(front serviceFront) string { return fmt.Sprint(front.address, front.protocol) }
	present := map[string]bool{}
	for _, s := range after {
		for _, front := range s.fronts(c.nodes) {
			present[key(front)] = true
			add(serviceCase{serviceFront: front, service: s})
		}
	}
	for _, old := range before {
		s, remains := successor(old, after)
		for _, front := range old.fronts(c.nodes) {
			if !present[key(front)] {
				add(serviceCase{serviceFront: front, service: s, former: true, deleted: !remains})
			}
		}
	}
	// Spread the cases that wait for a timeout among the others.
	c.dice.Shuffle(len(cases), func(i, k int) { cases[i], cases[k] = cases[k], cases[i] })
	return cases
}

// successor returns what has become of a Service, or the old one and false if it is gone.
func successor(old drawnService, after []drawnService) (drawnService, bool) {
	for _, s := range after {
		if s.number == old.number {
			return s, true
		}
	}
	return old, false
}

func (c *proxyComparison) deleteWhatIsGone(before, after []drawnService) {
	for _, old := range before {
		s, remains := successor(old, after)
		if !remains {
			c.plait.API.Delete(lab.ServicesPath + "/" + old.name())
		}
		for _, slice := range old.slices {
			sameName := func(other discoveryv1.EndpointSlice) bool { return other.Name == slice.Name }
			if !remains || !slices.ContainsFunc(s.slices, sameName) {
				c.plait.API.Delete(lab.SlicesPath + "/" + slice.Name)
			}
		}
	}
}

// backendsIn returns the names and ports that have answered.
func backendsIn(tally callTally) map[string]bool {
	backends := map[string]bool{}
	for result := range tally {
		if result.failure == "" {
			backends[fmt.Sprint(result.backend, ":", result.port)] = true
		}
	}
	return backends
}

// checkAffinity calls the sticky Services. Cases that may share a client's choice take turns.
func (c *proxyComparison) checkAffinity(cases []caseTallies) {
	// A pod may be masqueraded as its node, so the two count as one client.
	type choice struct {
		service  int
		protocol corev1.Protocol
		ipv4     bool
		node     string
	}
	byChoice := map[choice][]caseTallies{}
	for _, one := range cases {
		if one.service.sticky && one.isServed() {
			key := choice{one.service.number, one.protocol, one.source().Is4(), one.caller.node}
			byChoice[key] = append(byChoice[key], one)
		}
	}
	var calls errgroup.Group
	for _, cluster := range c.clusters() {
		for _, own := range byChoice {
			calls.Go(func() error {
				for _, one := range own {
					tally := one.in[cluster]
					if err := cluster.hosts[one.caller.name].sample(one.serviceFront, callsInBatch, tally); err != nil {
						return err
					}
					if len(backendsIn(tally)) > 1 {
						return fmt.Errorf("with %s and session affinity, %s, and gets: %s", cluster, one.serviceCase, tally)
					}
				}
				return nil
			})
		}
	}
	lab.Must(c.t, calls.Wait())
}

// compare calls a case in all clusters until they agree, or until chance cannot explain that they do not.
func (c *proxyComparison) compare(one caseTallies) error {
	for range mostBatches {
		c.mu.Lock()
		enough := c.disagreements >= mostDisagreements
		c.mu.Unlock()
		if enough {
			return nil
		}
		var calls errgroup.Group
		for cluster, tally := range one.in {
			calls.Go(func() error { return cluster.hosts[one.caller.name].sample(one.serviceFront, callsInBatch, tally) })
		}
		if err := calls.Wait(); err != nil {
			return err
		}
		if differences, agree := c.agree(one); agree {
			c.count(differences)
			c.count(c.kindsOf(one.serviceCase, one.in[c.plait]))
			return nil
		}
		if one.timeouts() >= mostTimeouts {
			break
		}
	}
	c.reportDisagreement(one)
	return nil
}

// agree reports whether Plait's results are those of each kube-proxy, but for the known differences that it returns.
func (c *proxyComparison) agree(one caseTallies) (differences map[string]bool, _ bool) {
	differences = map[string]bool{}
	for _, cluster := range c.kubeProxies {
		want := map[callResult]bool{}
		for theirs := range one.in[cluster].results() {
			ours, difference := plaitResultFor(one.serviceCase, cluster.mode, theirs)
			want[ours] = true
			if ours != theirs {
				differences[fmt.Sprintf("differs from %s: %s", cluster.mode, difference)] = true
			}
		}
		if !maps.Equal(want, one.in[c.plait].results()) {
			return nil, false
		}
	}
	return differences, true
}

// kindsOf says which of the results that the test must meet are in a tally.
func (c *proxyComparison) kindsOf(one serviceCase, tally callTally) map[string]bool {
	var hairpin, hostNetwork bool
	for result := range tally {
		hairpin = hairpin || one.caller.isPod && result.backend == one.caller.name
		hostNetwork = hostNetwork || slices.ContainsFunc(c.nodes, func(n randomBackend) bool { return n.name == result.backend })
	}
	return map[string]bool{
		"one backend":                 len(backendsIn(tally)) == 1,
		"several backends":            len(backendsIn(tally)) > 1,
		"refused":                     tally.results()[callRefused],
		"dropped":                     tally.results()[callDropped],
		"a pod reaches itself":        hairpin,
		"a backend on a host network": hostNetwork,
		"an address that is gone":     one.former,
	}
}

func (c *proxyComparison) count(kinds map[string]bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for kind, has := range kinds {
		if has {
			c.seen[kind]++
		}
	}
}

func (c *proxyComparison) reportDisagreement(one caseTallies) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.disagreements++
	text := one.String()
	if one.former {
		text += ", which it no longer has"
	}
	for _, cluster := range c.clusters() {
		text += fmt.Sprintf("\n%22s: %s", cluster, one.in[cluster])
	}
	c.t.Errorf("%s\n%s", text, one.service.describe(c.t))
}
