package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"regexp"
	"slices"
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
}

func (a actor) in(family int) party { a.address = a.addresses[family]; return a.party }

// randomCluster is two real nodes with four pods each, a third that exists only in the API, and an outsider.
type randomCluster struct {
	*lab.Lab
	world
	t      *testing.T
	dice   dice
	actors []*actor
}

func TestSwitchAgreesWithAnIndependentEvaluatorOnRandomPolicies(t *testing.T) {
	t.Parallel()
	c := &randomCluster{t: t, dice: dice{lab.Random(t)}}
	c.Lab = lab.Start(t, lab.Spec{Kubernetes: true, Families: lab.DualStack, Flags: []string{withoutCopies}}, "east", "west")
	c.world = world{map[string]map[string]string{}, map[string]networkingv1.NetworkPolicy{}}
	c.populate()
	verdicts := map[bool]int{}
	for round := range 24 {
		for range 4 {
			c.mutate()
		}
		var counted map[bool]int
		lab.Eventually(t, fmt.Sprint("the tracer agrees in round ", round), func() (err error) {
			counted, err = c.traceAll()
			return err
		})
		verdicts[true], verdicts[false] = verdicts[true]+counted[true], verdicts[false]+counted[false]
		if round%6 == 5 {
			lab.Eventually(t, fmt.Sprint("real packets agree in round ", round), c.sendAll)
			if sent := c.Nodes[0].RestartAgent(syscall.SIGKILL).Counters; sent.FlowChanges > 0 {
				t.Errorf("the history of the policies left a trace: a fresh agent sent %+v", sent)
			}
		}
	}
	t.Logf("%d traced connections were allowed, and %d denied", verdicts[true], verdicts[false])
	if min(verdicts[true], verdicts[false]) < (verdicts[true]+verdicts[false])/20 {
		t.Error("that is too one-sided to prove much")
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
		}
		c.actors = append(c.actors, a)
	}
	c.actors[0].pod.MustReach(c.actors[1].addresses...)
	c.actors = append(c.actors, &actor{party: party{name: "outside"}, addresses: c.Underlay.Addresses})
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

var (
	policyDrop  = regexp.MustCompile(`cookie 0x700200000000000[ab]`)
	outputTable = regexp.MustCompile(`(?m)^80\. reg1=`)
)

// traceAll asks each switch about every connection that it judges.
func (c *randomCluster) traceAll() (verdicts map[bool]int, _ error) {
	verdicts = map[bool]int{}
	for _, n := range c.Nodes {
		// ovs-appctl's own protocol, without a process for each of thousands of questions.
		control, err := net.Dial("unix", n.Outside(fmt.Sprintf("/run/openvswitch/ovs-vswitchd.%d.ctl", n.Vswitchd.PID())))
		lab.Must(c.t, err)
		defer control.Close()
		requests, replies := json.NewEncoder(control), json.NewDecoder(control)
		for _, from := range c.actors {
			for _, to := range c.actors {
				if from == to || from.node != n.Name && to.node != n.Name || to.node == "" {
					continue
				}
				for range 6 {
					family := c.dice.IntN(2)
					protocol := one(c.dice, protocols...)
					port := one[int32](c.dice, 53, 54, 8080, 8081, 8082)
					conn := connection{from.in(family), to.in(family), protocol, port}
					want := (from.node != n.Name || c.admits("Egress", conn)) && (to.node != n.Name || c.admits("Ingress", conn))
					lab.Must(c.t, control.SetDeadline(time.Now().Add(lab.Patience())))
					var reply struct{ Result, Error string }
					packet := c.describe(from, n, conn)
					request := map[string]any{"id": 0, "method": "ofproto/trace", "params": []string{api.Bridge, packet}}
					lab.Must(c.t, errors.Join(requests.Encode(request), replies.Decode(&reply)))
					if outputTable.MatchString(reply.Result) != want || policyDrop.MatchString(reply.Result) == want {
						policies, _ := json.Marshal(c.policies)
						return nil, fmt.Errorf("on %s, %+v should be allowed: %t\n%s%s\n%v %s",
							n.Name, conn, want, reply.Result, reply.Error, c.namespaces, policies)
					}
					verdicts[want]++
				}
			}
		}
	}
	return verdicts, nil
}

func (c *randomCluster) describe(from *actor, n *lab.Node, conn connection) string {
	entry := "in_port=" + api.Gateway
	if from.node == n.Name {
		entry = fmt.Sprintf("in_port=%s,dl_src=%s", from.pod.Link(), flows.PodMAC(from.addresses[0]))
	} else if from.node != "" {
		peer := map[string]int{"east": 11, "west": 12, "far": 50}[from.node]
		entry = fmt.Sprintf("in_port=%s,tun_id=1,tun_src=192.0.2.%d", api.Tunnel, peer)
	}
	protocol, suffix, prefix := strings.ToLower(string(conn.protocol)), "", "nw"
	if conn.from.address.Is6() {
		suffix, prefix = "6", "ipv6"
	}
	if protocol == "tcp" {
		suffix += ",tcp_flags=syn"
	}
	return fmt.Sprintf("%s,%s%s,nw_ttl=64,%s_src=%s,%[4]s_dst=%[6]s,%[2]s_dst=%[7]d",
		entry, protocol, suffix, prefix, conn.from.address, conn.to.address, conn.port)
}

// sendAll calls from every real pod to every other, and to the outside, which the host judges.
func (c *randomCluster) sendAll() error {
	var calls sync.WaitGroup
	var mu sync.Mutex
	var failures error
	for _, from := range c.actors {
		skipped := func(to *actor) bool { return from.pod == nil || to == from || to.node == "far" }
		for _, to := range slices.DeleteFunc(slices.Clone(c.actors), skipped) {
			family := c.dice.IntN(2)
			conn := connection{from.in(family), to.in(family), one(c.dice, protocols[:2]...), lab.EchoPort}
			calls.Go(func() {
				want := c.admits("Egress", conn) && c.admits("Ingress", conn)
				err := call{from.pod.Host, lab.Echo(conn.to.address), want}.try(strings.ToLower(string(conn.protocol)))
				mu.Lock()
				defer mu.Unlock()
				failures = errors.Join(failures, lab.Expect(err == nil, "%+v: %v", conn, err))
			})
		}
	}
	calls.Wait()
	return failures
}
