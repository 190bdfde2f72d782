package lab

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"

	corev1 "k8s.io/api/core/v1"
)

// ClosedPort is a UDP port of each Service on which no backend listens.
const ClosedPort = 9

// Service leads to one backend's echo service, over TCP and UDP.
type Service struct {
	// ClusterIPs has one for each address of the backend.
	ClusterIPs []netip.AddrPort
	NodePort   uint16
}

// Expose makes a Service of type NodePort with the given externalTrafficPolicy,
// and the EndpointSlices that a controller would make.
func (a *API) Expose(name, policy string, n *Node, backend []netip.Addr) Service {
	a.lab.t.Helper()
	a.services++
	s := Service{NodePort: 30000 + a.services}
	var families []string
	for _, addr := range backend {
		family := map[bool]string{true: "IPv4", false: "IPv6"}[addr.Is4()]
		families = append(families, family)
		a.Create("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", `
metadata: {name: %s-%s, labels: {kubernetes.io/service-name: %[1]s}}
addressType: %[3]s
endpoints: [{addresses: ["%s"], nodeName: %s}]
ports: [{name: tcp, port: %d}, {name: udp, port: %[6]d, protocol: UDP}, {name: closed, port: %d, protocol: UDP}]`,
			name, strings.ToLower(family), family, addr, n.Name, EchoPort, ClosedPort)
	}
	a.Create("/api/v1/namespaces/default/services", `
metadata: {name: %s}
spec:
  type: NodePort
  externalTrafficPolicy: %s
  ipFamilyPolicy: %s
  ipFamilies: [%s]
  ports: [{name: tcp, port: 53, nodePort: %d}, {name: udp, port: 53, nodePort: %[5]d, protocol: UDP},
    {name: closed, port: %d, nodePort: %d, protocol: UDP}]`,
		name, policy, []string{"SingleStack", "RequireDualStack"}[len(backend)-1], strings.Join(families, ","),
		s.NodePort, ClosedPort, s.NodePort+1000)
	var made corev1.Service
	a.Get("/api/v1/namespaces/default/services/"+name, &made)
	for i, ip := range made.Spec.ClusterIPs {
		s.ClusterIPs = append(s.ClusterIPs, netip.AddrPortFrom(netip.MustParseAddr(ip), 53))
		a.lab.directory.addBackend(s.ClusterIPs[i], Echo(backend[i]))
		for _, node := range a.lab.Nodes {
			for _, addr := range node.Addresses {
				if addr.Is4() == backend[i].Is4() {
					a.lab.directory.addBackend(netip.AddrPortFrom(addr, s.NodePort), Echo(backend[i]))
				}
			}
		}
	}
	return s
}

// StartProxies runs kube-proxy on every node. stop ends them and flushes conntrack.
// Their rules stay, for a kube-proxy in another mode to remove at its start.
func (l *Lab) StartProxies(flags ...string) (stop func()) {
	l.t.Helper()
	var proxies []*Process
	for _, n := range l.Nodes {
		proxies = append(proxies, n.StartKubeProxy(flags...))
	}
	for i, n := range l.Nodes {
		Eventually(l.t, fmt.Sprintf("kube-proxy on %s has its rules in", n.Name), func() error {
			Must(l.t, proxies[i].Running())
			// The log comes first: listing the rules in a loop starves kube-proxy on an emulated processor.
			const synced = `"SyncProxyRules complete" ipFamily=`
			if err := Holds(proxies[i].Log(), synced+`"IPv4"`, synced+`"IPv6"`); err != nil {
				return err
			}
			return Holds(n.Run("nft list ruleset 2>/dev/null"), fmt.Sprint(30000+l.API.services))
		})
	}
	return func() {
		for i, n := range l.Nodes {
			proxies[i].Stop(syscall.SIGKILL)
			n.Run("conntrack -F")
		}
	}
}
