package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// dice draws from few values, so that selectors and ports often meet.
type dice struct{ *rand.Rand }

func one[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

func some[T any](d dice, most int, draw func() T) (items []T) {
	for range d.IntN(most + 1) {
		items = append(items, draw())
	}
	return items
}

func (d dice) labels() map[string]string {
	labels := map[string]string{}
	for range d.IntN(3) {
		labels[one(d, "a", "ab")] = one(d, "x", "y", "")
	}
	return labels
}

func (d dice) selector() *metav1.LabelSelector {
	switch key := one(d, "a", "ab"); d.IntN(5) {
	case 0:
		return &metav1.LabelSelector{MatchLabels: map[string]string{key: one(d, "x", "y", "")}}
	case 1:
		operator := one[metav1.LabelSelectorOperator](d, "In", "NotIn")
		return &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{
			{Key: key, Operator: operator, Values: []string{"x", one(d, "y", "z")}},
		}}
	case 2:
		operator := one[metav1.LabelSelectorOperator](d, "Exists", "DoesNotExist")
		return &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: key, Operator: operator}}}
	}
	return &metav1.LabelSelector{}
}

func (d dice) peer() networkingv1.NetworkPolicyPeer {
	return one(d,
		networkingv1.NetworkPolicyPeer{PodSelector: d.selector()},
		networkingv1.NetworkPolicyPeer{NamespaceSelector: d.selector()},
		networkingv1.NetworkPolicyPeer{NamespaceSelector: d.selector(), PodSelector: d.selector()},
		networkingv1.NetworkPolicyPeer{IPBlock: one(d,
			&networkingv1.IPBlock{CIDR: "10.244.0.0/16", Except: []string{"10.244.1.2/32", "10.244.2.4/31"}},
			&networkingv1.IPBlock{CIDR: "10.244.2.3/32"},
			// These have too many prefixes around their holes, so the switch matches them in two lookups.
			&networkingv1.IPBlock{CIDR: "::/0", Except: []string{"fd00:244:0:1::2/128", "fd00:244:0:2::3/128", "3fff::1/128"}},
			&networkingv1.IPBlock{CIDR: "fc00::/6", Except: []string{"fd00:244:0:2::2/127", "fc00::1/128", "fe00::1/128"}},
			&networkingv1.IPBlock{CIDR: "0.0.0.0/0", Except: []string{
				"10.244.1.3/32", "10.244.2.2/32", "192.0.2.1/32", "32.0.0.1/32", "64.0.0.1/32", "96.0.0.1/32", "128.0.0.1/32",
			}},
			&networkingv1.IPBlock{CIDR: "0.0.0.0/0", Except: []string{"10.0.0.0/8"}},
			&networkingv1.IPBlock{CIDR: "::/0", Except: []string{"fd00:244:0:1::/64"}})})
}

var protocols = []corev1.Protocol{"TCP", "UDP", "SCTP"}

func (d dice) port() (p networkingv1.NetworkPolicyPort) {
	if d.IntN(4) > 0 {
		p.Protocol = new(one(d, protocols...))
	}
	switch d.IntN(5) {
	case 0:
		p.Port = new(intstr.FromInt32(one[int32](d, 53, lab.EchoPort)))
	case 1:
		p.Port, p.EndPort = new(intstr.FromInt32(one[int32](d, 1, 54, 8080))), new(one[int32](d, 8080, 8081, 65535))
	case 2, 3:
		p.Port = new(intstr.FromString(one(d, "http", "dns")))
	}
	return p
}

func (d dice) policy() (s networkingv1.NetworkPolicySpec) {
	type sides = []networkingv1.PolicyType
	s.PodSelector = *d.selector()
	s.PolicyTypes = one(d, nil, sides{"Ingress"}, sides{"Egress"}, sides{"Ingress", "Egress"})
	s.Ingress = some(d, 3, func() networkingv1.NetworkPolicyIngressRule {
		return networkingv1.NetworkPolicyIngressRule{From: some(d, 2, d.peer), Ports: some(d, 2, d.port)}
	})
	s.Egress = some(d, 3, func() networkingv1.NetworkPolicyEgressRule {
		return networkingv1.NetworkPolicyEgressRule{To: some(d, 2, d.peer), Ports: some(d, 2, d.port)}
	})
	return s
}

// actor is a party in each address family. It has no pod if it exists only in the API, or outside.
type actor struct {
	party
	node      string
	addresses []netip.Addr
	pod       *lab.Pod
	// serves is true if it has a real echo service.
	serves bool
	// onlyListens is true if no packet comes from its addresses.
	onlyListens bool
}

func (a actor) livesOn(n *lab.Node) bool { return a.pod != nil && a.node == n.Name }

func (a actor) in(family int) party { a.address = a.addresses[family]; return a.party }

// randomCluster is two real nodes with four pods each, a third that exists only in the API, and an outsider.
type randomCluster struct {
	*lab.Lab
	world
	t      *testing.T
	dice   dice
	actors []*actor
}

func startRandomCluster(t *testing.T) *randomCluster {
	t.Parallel()
	c := &randomCluster{t: t, dice: dice{lab.Random(t)}}
	c.Lab = lab.Start(t, lab.Spec{Kubernetes: true, Families: lab.DualStack, Flags: []string{withoutCopies}}, "east", "west")
	c.namespaces = map[string]map[string]string{}
	c.policies = map[string]networkingv1.NetworkPolicy{}
	c.populate()
	return c
}

func TestSwitchAgreesWithAnIndependentEvaluatorOnRandomPolicies(t *testing.T) {
	c := startRandomCluster(t)
	verdicts := map[bool]int{}
	for round := range 24 {
		for range 4 {
			c.mutate()
		}
		for _, q := range c.compareTraces(round, 6) {
			verdicts[q.fates[delivered]]++
		}
		if round%6 == 5 {
			c.comparePackets(round)
			c.mustHaveNoHistory()
		}
	}
	t.Logf("%d traced connections were allowed, and %d denied", verdicts[true], verdicts[false])
	if min(verdicts[true], verdicts[false]) < (verdicts[true]+verdicts[false])/20 {
		t.Error("that is too one-sided to prove much")
	}
}

func (c *randomCluster) mustHaveNoHistory() {
	if sent := c.Nodes[0].RestartAgent(syscall.SIGKILL).Counters; sent.FlowChanges > 0 {
		c.t.Errorf("the history of the policies left a trace: a fresh agent sent %+v", sent)
	}
}

func (c *randomCluster) populate() {
	far := member("far", "192.0.2.50", "10.244.50.0/24", "fd00:244:0:50::/64")
	c.Register(far)
	for _, name := range []string{"red", "green", "blue"} {
		c.namespaces[name] = c.dice.labels()
		c.API.Namespace(name, c.namespaces[name])
	}
	for i := range 12 {
		namespace := one(c.dice, "red", "green", "blue")
		node := []string{"east", "west", "far"}[i%3]
		a := &actor{party: party{namespace: namespace, labels: c.dice.labels()}, node: node}
		a.name = fmt.Sprintf("%s/p%d", a.namespace, i)
		a.ports = []corev1.ContainerPort{
			{Name: "http", Protocol: "TCP", ContainerPort: one[int32](c.dice, 8080, 8081)},
			{Name: "dns", Protocol: one(c.dice, protocols...), ContainerPort: 53},
		}[:c.dice.IntN(3)]
		if a.node == "far" {
			a.addresses = []netip.Addr{
				netip.MustParseAddr(fmt.Sprint("10.244.50.", i)), netip.MustParseAddr(fmt.Sprint("fd00:244:0:50::", i)),
			}
			lab.Must(c.t, c.API.PodObject(a.name, a.node, a.labels, a.ports...))
			lab.Must(c.t, c.API.PodStatus(a.name, a.addresses...))
		} else {
			a.pod = c.Nodes[i%3].Schedule(a.name, a.labels, a.ports...)
			a.addresses = a.pod.Addresses
			a.serves = true
		}
		c.actors = append(c.actors, a)
	}
	c.actors[0].pod.MustReach(c.actors[1].addresses...)
	c.actors = append(c.actors, &actor{party: party{name: "outside"}, addresses: c.Underlay.Addresses, serves: true})
}

func (c *randomCluster) mutate() {
	namespace := one(c.dice, "red", "green", "blue")
	name := namespace + "/" + one(c.dice, "one", "two", "three")
	_, exists := c.policies[name]
	switch choice := c.dice.IntN(8); {
	case choice == 0:
		c.namespaces[namespace] = c.dice.labels()
		c.API.Namespace(namespace, c.namespaces[namespace])
	case choice < 3:
		a := c.actors[c.dice.IntN(12)]
		a.labels = c.dice.labels()
		lab.Must(c.t, c.API.PodObject(a.name, a.node, a.labels, a.ports...))
	case choice < 5 && exists:
		delete(c.policies, name)
		c.API.Policy(name, "")
	default:
		c.policies[name] = networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace}, Spec: c.dice.policy()}
		spec, _ := json.Marshal(c.policies[name].Spec)
		c.API.Policy(name, string(spec))
	}
}

// delivered is the fate of a connection that nothing drops. The other fates are the reasons of drops.
const delivered = "delivered"

// question is a connection, and what may become of it in one node's switch.
type question struct {
	connection
	node   *lab.Node
	sender *actor
	// fates has several only where policies of equal priority disagree.
	fates map[string]bool
	// rulings are those that lead to the fates.
	rulings []ruling
}

// foresee returns what may become of a connection that is judged on the given sides, in their order.
func (w world) foresee(conn connection, sides ...networkingv1.PolicyType) (fates map[string]bool, rulings []ruling) {
	fates = map[string]bool{}
	for _, side := range sides {
		goesOn := false
		for _, r := range w.judge(side, conn) {
			rulings = append(rulings, r)
			if r.drop == "" {
				goesOn = true
			} else {
				fates[r.drop] = true
			}
		}
		if !goesOn {
			return fates, rulings
		}
	}
	fates[delivered] = true
	return fates, rulings
}

// drawQuestions returns so many connections for each pair of actors that a node judges.
func (c *randomCluster) drawQuestions(n *lab.Node, perPair int) (questions []question) {
	for _, from := range c.actors {
		for _, to := range c.actors {
			var sides []networkingv1.PolicyType
			if from.livesOn(n) {
				sides = append(sides, "Egress")
			}
			if to.livesOn(n) {
				sides = append(sides, "Ingress")
			}
			if from == to || len(sides) == 0 || from.onlyListens || from.pod == nil && from.node == n.Name {
				continue
			}
			for range perPair {
				family := c.dice.IntN(2)
				protocol := one[corev1.Protocol](c.dice, "TCP", "TCP", "UDP", "UDP", "SCTP", "SCTP", "ICMP")
				port := one[int32](c.dice, 53, 54, 8080, 8081, 8082)
				q := question{connection: connection{from.in(family), to.in(family), protocol, port}, node: n, sender: from}
				q.fates, q.rulings = c.foresee(q.connection, sides...)
				questions = append(questions, q)
			}
		}
	}
	return questions
}

// compareTraces waits until each switch answers one set of questions as the evaluator does, and returns them.
func (c *randomCluster) compareTraces(round, perPair int) (all []question) {
	for _, n := range c.Nodes {
		questions := c.drawQuestions(n, perPair)
		lab.Eventually(c.t, fmt.Sprint("the tracer agrees in round ", round), func() error { return c.trace(n, questions) })
		all = append(all, questions...)
	}
	return all
}

func (c *randomCluster) trace(n *lab.Node, questions []question) error {
	// ovs-appctl's own protocol, without a process for each of thousands of questions.
	control, err := net.Dial("unix", n.Outside(fmt.Sprintf("/run/openvswitch/ovs-vswitchd.%d.ctl", n.Vswitchd.PID())))
	lab.Must(c.t, err)
	defer control.Close()
	requests, replies := json.NewEncoder(control), json.NewDecoder(control)
	for _, q := range questions {
		lab.Must(c.t, control.SetDeadline(time.Now().Add(lab.Patience())))
		var reply struct{ Result, Error string }
		request := map[string]any{"id": 0, "method": "ofproto/trace", "params": []string{api.Bridge, q.packet()}}
		lab.Must(c.t, errors.Join(requests.Encode(request), replies.Decode(&reply)))
		if fate := fateIn(reply.Result); !q.fates[fate] {
			return fmt.Errorf("on %s, the fate of %+v is %q, but the rulings are %+v\n%s%s\n%s",
				n.Name, q.connection, fate, q.rulings, reply.Result, reply.Error, c.describeWorld())
		}
	}
	return nil
}

func (c *randomCluster) describeWorld() string {
	policies, _ := json.Marshal(c.policies)
	clusterPolicies, _ := json.Marshal(c.clusterPolicies)
	text := fmt.Sprintf("namespaces: %v\n%s\n%s", c.namespaces, policies, clusterPolicies)
	for name, m := range c.machines {
		text += fmt.Sprintf("\nnode %s: %v", name, m.labels)
	}
	return text
}

var dropCookie = regexp.MustCompile(`cookie (0x7002[0-9a-f]{12})`)

// fateIn reads a trace. One that shows no fate, or several, gives a text that is no fate.
func fateIn(trace string) string {
	var fates []string
	for _, match := range dropCookie.FindAllStringSubmatch(trace, -1) {
		cookie, _ := strconv.ParseUint(match[1], 0, 64)
		drop, _ := flows.DropOf(openflow.Cookie(cookie))
		fates = append(fates, drop.String())
	}
	if strings.Contains(trace, "\n80. reg1=") {
		fates = append(fates, delivered)
	}
	return strings.Join(fates, " and ")
}

// packet describes the connection's first packet to the tracer.
func (q question) packet() string {
	entry := "in_port=" + api.Gateway
	if from := q.sender; from.livesOn(q.node) {
		entry = fmt.Sprintf("in_port=%s,dl_src=%s", from.pod.Link(), flows.PodMAC(from.addresses[0]))
	} else if from.node != "" {
		peer := map[string]int{"east": 11, "west": 12, "far": 50}[from.node]
		entry = fmt.Sprintf("in_port=%s,tun_id=1,tun_src=192.0.2.%d", api.Tunnel, peer)
	}
	protocol, suffix, prefix, echo := strings.ToLower(string(q.protocol)), "", "nw", "icmp_type=8"
	if q.from.address.Is6() {
		suffix, prefix, echo = "6", "ipv6", "icmpv6_type=128"
	}
	details := fmt.Sprintf("%s_dst=%d", protocol, q.port)
	switch protocol {
	case "tcp":
		details += ",tcp_flags=syn"
	case "icmp":
		details = echo
	}
	return fmt.Sprintf("%s,%s%s,nw_ttl=64,%s_src=%s,%[4]s_dst=%[6]s,%s",
		entry, protocol, suffix, prefix, q.from.address, q.to.address, details)
}

// comparePackets calls from every real pod to all that really listens.
func (c *randomCluster) comparePackets(round int) {
	var checks []func() error
	for _, from := range c.actors {
		for _, to := range c.actors {
			if from.pod == nil || to == from || !to.serves {
				continue
			}
			family := c.dice.IntN(2)
			protocol := one[corev1.Protocol](c.dice, "TCP", "UDP", "ICMP")
			conn := connection{from.in(family), to.in(family), protocol, lab.EchoPort}
			fates, _ := c.foresee(conn, "Egress", "Ingress")
			if fates[delivered] && len(fates) > 1 {
				continue // either outcome would be right
			}
			checks = append(checks, func() error {
				err := call{from.pod.Host, lab.Echo(conn.to.address), fates[delivered]}.try(strings.ToLower(string(protocol)))
				return lab.Expect(err == nil, "%+v: %v", conn, err)
			})
		}
	}
	lab.Eventually(c.t, fmt.Sprint("real packets agree in round ", round), func() error {
		var calls sync.WaitGroup
		failures := make([]error, len(checks))
		for i, check := range checks {
			calls.Go(func() { failures[i] = check() })
		}
		calls.Wait()
		return errors.Join(failures...)
	})
}
