package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/test/lab"
)

// twinCluster is one of several clusters that have the same nodes, pods and addresses, and share an API server.
type twinCluster struct {
	*lab.Lab
	// mode is kube-proxy's, or "" if Plait serves the Services.
	mode string
	// hosts has the pods, the nodes and the outside client by name.
	hosts map[string]*callingHost
	pods  []*lab.Pod
}

func (c *twinCluster) String() string {
	if c.mode == "" {
		return "Plait"
	}
	return "kube-proxy, " + c.mode
}

// startPlaitTwin starts the cluster that has the API server.
func startPlaitTwin(t *testing.T, d dice) *twinCluster {
	t.Helper()
	c := &twinCluster{Lab: lab.New(t, lab.Spec{Kubernetes: true, Families: lab.DualStack})}
	for _, name := range []string{"east", "west"} {
		n := c.AddNode(name)
		c.Register(n.Member)
		const addresses = `{"status": {"addresses": [
			{"type": "InternalIP", "address": "%s"}, {"type": "InternalIP", "address": "%s"}]}}`
		c.API.Patch("/api/v1/nodes/"+name+"/status", addresses, n.Addresses[0], n.Addresses[1])
		n.StartAgent("--replace-kube-proxy")
	}
	c.populate(t, d)
	return c
}

// startKubeProxyTwin starts a cluster whose agents follow a nodes file, and so leave all Services to kube-proxy.
func startKubeProxyTwin(t *testing.T, d dice, server *lab.API, mode string) *twinCluster {
	t.Helper()
	c := &twinCluster{Lab: lab.Start(t, lab.Spec{Families: lab.DualStack}, "east", "west"), mode: mode}
	c.API = server
	for _, n := range c.Nodes {
		n.GateTo(server) // the server is on another cluster's underlay
		n.StartKubeProxy("--kubeconfig="+n.Kubeconfig, "--proxy-mode="+mode, "--cluster-cidr=10.244.0.0/16,fd00:244::/48")
	}
	c.populate(t, d)
	return c
}

func (c *twinCluster) populate(t *testing.T, d dice) {
	t.Helper()
	c.hosts = map[string]*callingHost{c.Underlay.Name: newCallingHost(c.Underlay, d)}
	for _, n := range c.Nodes {
		n.WaitReady()
		// The kernel would otherwise limit the rate of refusals.
		n.Run("sysctl -w net.ipv4.icmp_ratemask=0; echo >/proc/sys/net/ipv6/icmp/ratemask")
		first, second := n.Pod(n.Name+"-1"), n.Pod(n.Name+"-2")
		c.pods = append(c.pods, first, second)
		for _, h := range []*lab.Host{n.Host, first.Host, second.Host} {
			serveBackendPorts(t, h)
			c.hosts[h.Name] = newCallingHost(h, d)
		}
	}
	c.pods[0].MustReach(c.pods[2].Addresses...)
	// The outside sends all addresses of Services to the first node, and drops what a node sends on untranslated.
	c.Underlay.Run(`sysctl -w net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0
		for range in 10.96.0.0/16 203.0.113.0/24; do ip route add $range via %s; done
		for range in fd00:96::/112 2001:db8:e::/64; do ip route add $range via %s; done`,
		c.Nodes[0].Addresses[0], c.Nodes[0].Addresses[1])
}

// checkWhoTranslates fails unless the cluster's own proxy, and no other, has rules or flows on each node.
func (c *twinCluster) checkWhoTranslates(t *testing.T) {
	t.Helper()
	for _, n := range c.Nodes {
		inSwitch := false
		for _, e := range n.Entries() {
			inSwitch = inSwitch || flows.KindOf(e.Cookie) == flows.KindService
		}
		tables := n.Run("nft list tables")
		chains := n.Run("iptables-save; ip6tables-save")
		for _, sign := range []struct {
			name       string
			have, want bool
		}{
			{"flows for Services", inSwitch, c.mode == ""},
			{"Plait's table for Services", strings.Contains(tables, "plait-services"), c.mode == ""},
			{"kube-proxy's table", strings.Contains(tables, "kube-proxy"), c.mode == "nftables"},
			{"kube-proxy's chains", strings.Contains(chains, "KUBE-"), c.mode == "iptables"},
		} {
			if sign.have != sign.want {
				t.Errorf("with %s, %s has %s: %t", c, n.Name, sign.name, sign.have)
			}
		}
	}
}

// applyDrawn makes or changes a Service and its slices.
func applyDrawn(t *testing.T, server *lab.API, s drawnService) {
	t.Helper()
	service := corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: s.name(), Labels: s.labels()}, Spec: s.spec}
	lab.Must(t, server.Apply(lab.ServicesPath, s.name(), "v1", "Service", objectFields(t, service)))
	if len(s.ingress) > 0 {
		status := corev1.ServiceStatus{LoadBalancer: corev1.LoadBalancerStatus{Ingress: s.ingress}}
		server.Patch(lab.ServicesPath+"/"+s.name()+"/status", `{"status": {%s}}`, objectFields(t, status))
	}
	for _, slice := range s.slices {
		slice.Labels = s.labels()
		version := discoveryv1.SchemeGroupVersion.String()
		lab.Must(t, server.Apply(lab.SlicesPath, slice.Name, version, "EndpointSlice", objectFields(t, slice)))
	}
}

// objectFields returns an object as JSON without its outer braces.
func objectFields[T any](t *testing.T, object T) string {
	t.Helper()
	text, err := json.Marshal(object)
	lab.Must(t, err)
	return string(text[1 : len(text)-1])
}

// describe returns a Service for the report of a failure.
func (s drawnService) describe(t *testing.T) string {
	t.Helper()
	text := fmt.Sprintf("%v %s", s.labels(), objectFields(t, s.spec))
	text += "\n" + objectFields(t, corev1.LoadBalancerStatus{Ingress: s.ingress})
	for _, slice := range s.slices {
		text += "\n" + objectFields(t, slice)
	}
	return text
}
