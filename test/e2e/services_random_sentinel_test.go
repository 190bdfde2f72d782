package e2e

import (
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// addSentinel makes a new Service with a node port. Each node is a backend, with a hint for its own zone.
func (c *proxyComparison) addSentinel() drawnService {
	c.sentinels++
	port := randomPorts[0]
	port.NodePort = int32(32000 + c.sentinels)
	s := drawnService{number: 200 + c.sentinels, families: []corev1.IPFamily{corev1.IPv4Protocol, corev1.IPv6Protocol}}
	s.spec = corev1.ServiceSpec{
		Type:           corev1.ServiceTypeNodePort,
		ClusterIP:      s.clusterIPs()[0],
		ClusterIPs:     s.clusterIPs(),
		IPFamilyPolicy: new(corev1.IPFamilyPolicyRequireDualStack),
		Ports:          []corev1.ServicePort{port},
	}
	for _, family := range s.families {
		slice := discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{Name: fmt.Sprint(s.name(), "-", familyNumber(family))},
			AddressType: discoveryv1.AddressType(family),
			Ports:       []discoveryv1.EndpointPort{{Name: &port.Name, Port: &backendPorts[0]}},
		}
		for _, n := range c.nodes {
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
				Addresses: []string{n.in(family).String()},
				Hints:     &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: zoneOf(n.name)}}},
			})
		}
		s.slices = append(s.slices, slice)
	}
	applyDrawn(c.t, c.plait.API, s)
	return s
}

// waitForAnswers waits until each node's own node port answers so many calls in a row from one backend.
// A node port refuses at once while it is missing, where other addresses time out.
func (c *proxyComparison) waitForAnswers(sentinel drawnService, calls int) {
	for _, cluster := range c.clusters() {
		for _, front := range sentinel.fronts(c.nodes) {
			if front.kind != atNodePort {
				continue
			}
			lab.Eventually(c.t, fmt.Sprintf("with %s, %s serves %s", cluster, front.node, front.address), func() error {
				tally := callTally{}
				err := cluster.hosts[front.node].sample(front, calls, tally)
				for result, count := range tally {
					if result.failure == "" && count == calls {
						return err
					}
				}
				return errors.Join(err, fmt.Errorf("its calls get: %s", tally))
			})
		}
	}
}

// waitForProxies waits until a new Service answers everywhere. Each watch is in order,
// so the proxies have then applied all earlier changes to Services and slices too.
func (c *proxyComparison) waitForProxies() drawnService {
	sentinel := c.addSentinel()
	c.waitForAnswers(sentinel, 1)
	// The switch may be behind the host. A pod's call would not show that, since the host would serve it.
	for _, n := range c.plait.Nodes {
		n.WaitService(sentinel.name(), func(served api.Service) error {
			isEmpty := func(f api.Frontend) bool { return len(f.Backends.Endpoints) == 0 }
			return lab.Expect(!slices.ContainsFunc(served.Frontends, isEmpty), "it lacks endpoints")
		})
	}
	return sentinel
}

// assignZones labels the Nodes once all proxies run: kube-proxy 1.34 can miss a zone that is there at its start.
func (c *proxyComparison) assignZones() {
	sentinel := c.waitForProxies()
	for _, n := range c.nodes {
		c.plait.API.Patch("/api/v1/nodes/"+n.name, `{"metadata": {"labels": {%q: %q}}}`, corev1.LabelTopologyZone, zoneOf(n.name))
	}
	// A proxy that lacks its zone picks between two backends, and passes this once in 2^39 tries.
	c.waitForAnswers(sentinel, 40)
}
