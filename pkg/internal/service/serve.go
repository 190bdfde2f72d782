package service

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"github.com/plait-net/plait/flows"
)

// The limits of one Service. docs/limits.md states them.
const (
	// mostFrontends counts a frontend once for each of its source ranges.
	mostFrontends = 20_000
	// mostEndpoints counts an endpoint once for each of the Service's ports that it serves.
	mostEndpoints = 20_000
	// mostStickyEndpoints is mostEndpoints with session affinity, which costs much more for each.
	mostStickyEndpoints = 2_000
	// mostPairs counts an endpoint once for each frontend that may lead to it.
	mostPairs = 100_000
)

// Node is what frontends depend on besides their objects.
type Node struct {
	Name, Zone string
	// Addresses has those on which it serves node ports.
	Addresses []netip.Addr
	// Held has the addresses of the host's own links.
	Held []netip.Addr
	// APIServers has the addresses at which its agent calls the API server.
	APIServers []netip.AddrPort
}

func (n Node) equal(other Node) bool {
	return n.Name == other.Name &&
		n.Zone == other.Zone &&
		slices.Equal(n.Addresses, other.Addresses) &&
		slices.Equal(n.Held, other.Held) &&
		slices.Equal(n.APIServers, other.APIServers)
}

// server serves Services on one node.
type server struct {
	Node
	// isPod reports whether an address lies in a node's subnet.
	isPod func(netip.Addr) bool
}

// serve returns all frontends that a Service asks for, whether others ask for them too or not.
func (n server) serve(s *Service, all []*Slice) *Served {
	served := &Served{Name: s.name, UID: s.uid, Affinity: s.affinity}
	sources := sourcesByPort(all)
	if problem := n.refusal(s, sources); problem != "" {
		served.Problem = "it is refused, since " + problem
		return served
	}
	served.Problem = n.addressProblem(s)
	for _, clusterIP := range s.clusterIPs {
		ranges := n.sourceRanges(s, clusterIP)
		for _, p := range s.ports {
			found := candidatesOf(sources[portKey{p.name, p.protocol}], clusterIP, n.Name)
			served.Frontends = append(served.Frontends, n.frontends(s, p, clusterIP, found, ranges)...)
		}
	}
	n.spareAPIServers(served)
	if s.healthPort != 0 {
		served.HealthPort = s.healthPort
		served.LocalReady = countLocalReady(all)
	}
	return served
}

// refusal returns why a Service cannot be served, or "". It takes no longer than reading the objects did.
func (n server) refusal(s *Service, sources map[portKey][]source) string {
	if s.malformed != "" {
		return s.malformed
	}
	frontends, endpoints, pairs := 0, 0, 0
	for _, clusterIP := range s.clusterIPs {
		balancers := countOfFamily(s.loadBalancerIPs, clusterIP)
		addresses := 1 + balancers + countOfFamily(s.externalIPs, clusterIP)
		for _, p := range s.ports {
			portFrontends := addresses
			if p.nodePort != 0 {
				portFrontends += countOfFamily(n.Addresses, clusterIP)
			}
			portEndpoints := countEndpoints(sources[portKey{p.name, p.protocol}], clusterIP)
			frontends += portFrontends + balancers*len(s.sourceRanges)
			endpoints += portEndpoints
			pairs += portFrontends * portEndpoints
		}
	}
	switch {
	case frontends > mostFrontends:
		return fmt.Sprintf("its ports, addresses and source ranges make %d frontends; the limit is %d", frontends, mostFrontends)
	case s.affinity != 0 && endpoints > mostStickyEndpoints:
		return fmt.Sprintf("its ports have %d endpoints; the limit with session affinity is %d", endpoints, mostStickyEndpoints)
	case endpoints > mostEndpoints:
		return fmt.Sprintf("its ports have %d endpoints; the limit is %d", endpoints, mostEndpoints)
	case pairs > mostPairs:
		return fmt.Sprintf("its frontends have %d endpoints together; the limit is %d", pairs, mostPairs)
	}
	return ""
}

func countOfFamily(addrs []netip.Addr, family netip.Addr) (count int) {
	for _, addr := range addrs {
		if sameFamily(addr, family) {
			count++
		}
	}
	return count
}

// countEndpoints goes by each slice's first endpoint, since the API server lets a slice have only one family.
func countEndpoints(sources []source, family netip.Addr) (count int) {
	for _, source := range sources {
		if all := source.slice.endpoints; len(all) > 0 && sameFamily(all[0].address, family) {
			count += len(all)
		}
	}
	return count
}

// spareAPIServers refuses the external IPs that would take the agent's own calls. It could then not even see them go.
func (n server) spareAPIServers(served *Served) {
	served.Frontends = slices.DeleteFunc(served.Frontends, func(frontend Frontend) bool {
		takes := frontend.Kind == ExternalIP && frontend.Protocol == flows.TCP && slices.Contains(n.APIServers, frontend.Address)
		if takes {
			served.Problem = fmt.Sprintf("its address %s is refused, since that is the API server's", frontend.Key)
		}
		return takes
	})
}

// usable reports whether an address may be an external or a load balancer's. That of a pod would take its traffic.
func (n server) usable(addr netip.Addr) bool { return addr.IsGlobalUnicast() && !n.isPod(addr) }

// unusable returns the external and load balancer's addresses of a Service that cannot be served.
func (n server) unusable(s *Service) []netip.Addr {
	return slices.DeleteFunc(slices.Concat(s.loadBalancerIPs, s.externalIPs), n.usable)
}

func (n server) addressProblem(s *Service) string {
	if unusable := n.unusable(s); len(unusable) > 0 {
		return fmt.Sprintf("its address %s is refused, since that lies in a pod subnet or is reserved", unusable[0])
	}
	return ""
}

// sourceRanges returns those of a family. As with kube-proxy, a family that has none is open to all.
func (n server) sourceRanges(s *Service, family netip.Addr) []netip.Prefix {
	if len(s.sourceRanges) == 0 {
		return nil
	}
	var builder netipx.IPSetBuilder
	for _, prefix := range s.sourceRanges {
		if sameFamily(prefix.Addr(), family) {
			builder.AddPrefix(prefix)
		}
	}
	merged, _ := builder.IPSet() // all prefixes are valid
	return merged.Prefixes()
}

// admitBalancer adds a load balancer's own address to source ranges that admit this node.
// A host that holds that address calls from it.
func (n server) admitBalancer(ranges []netip.Prefix, balancer netip.Addr) []netip.Prefix {
	admits := func(addr netip.Addr) bool {
		return slices.ContainsFunc(ranges, func(prefix netip.Prefix) bool { return prefix.Contains(addr) })
	}
	if admits(balancer) || !slices.ContainsFunc(n.Addresses, admits) {
		return ranges
	}
	return append(slices.Clip(ranges), netip.PrefixFrom(balancer, balancer.BitLen()))
}

// frontends returns those of one port, in the family of one of the Service's cluster IPs.
func (n server) frontends(s *Service, p port, clusterIP netip.Addr, found candidates, ranges []netip.Prefix) (all []Frontend) {
	cluster := found.cluster(n.Zone)
	var local *Backends
	if s.internalLocal || s.externalLocal {
		local = found.local()
	}
	var serving []netip.AddrPort
	if p.protocol == flows.UDP {
		serving = found.serving()
	}
	add := func(kind Kind, addr netip.Addr, number uint16) {
		if !sameFamily(addr, clusterIP) {
			return
		}
		key := Key{Address: netip.AddrPortFrom(addr, number), Protocol: p.protocol}
		frontend := Frontend{Key: key, Kind: kind, PortName: p.name, Backends: cluster, Serving: serving}
		if kind == ClusterIP && s.internalLocal {
			frontend.Backends = local
		}
		if kind != ClusterIP && s.externalLocal {
			frontend.Outside = local
		}
		if kind == LoadBalancer {
			frontend.SourceRanges = n.admitBalancer(ranges, addr)
		}
		all = append(all, frontend)
	}

	// A program that holds the cluster IP on this host, such as a DNS cache, answers in the Service's place.
	if !slices.Contains(n.Held, clusterIP) {
		add(ClusterIP, clusterIP, p.number)
	}
	for _, addr := range n.Addresses {
		if p.nodePort != 0 {
			add(NodePort, addr, p.nodePort)
		}
	}
	for _, addr := range s.loadBalancerIPs {
		if n.usable(addr) {
			add(LoadBalancer, addr, p.number)
		}
	}
	for _, addr := range s.externalIPs {
		if n.usable(addr) {
			add(ExternalIP, addr, p.number)
		}
	}
	return all
}

// countLocalReady counts a pod of two families once.
func countLocalReady(all []*Slice) int {
	ipv4, ipv6 := map[netip.Addr]bool{}, map[netip.Addr]bool{}
	for _, slice := range all {
		for _, e := range slice.endpoints {
			switch {
			case !e.local || !e.ready:
			case e.address.Is4():
				ipv4[e.address] = true
			default:
				ipv6[e.address] = true
			}
		}
	}
	return max(len(ipv4), len(ipv6))
}
