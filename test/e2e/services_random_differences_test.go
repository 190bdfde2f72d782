package e2e

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
)

// knownDifference is one way in which Plait departs from kube-proxy. docs/services.md lists them all.
type knownDifference struct {
	name string
	// plait takes a result that kube-proxy gives in a mode, and returns the one that Plait must give in its place.
	plait func(c serviceCase, mode string, theirs callResult) callResult
}

var knownDifferences = []knownDifference{
	{"a pod keeps its address", podKeepsItsAddress},
	{"a source range comes before a refusal", rangeComesBeforeRefusal},
	{"a node is refused at a public address", nodeIsRefusedAtPublicAddress},
	{"another port of a ClusterIP is not refused", otherPortIsNotRefused},
}

// plaitResultFor returns what Plait must give where kube-proxy gives a result, and the name of the difference, if any.
func plaitResultFor(c serviceCase, mode string, theirs callResult) (callResult, string) {
	for _, difference := range knownDifferences {
		if ours := difference.plait(c, mode, theirs); ours != theirs {
			return ours, difference.name
		}
	}
	return theirs, ""
}

// podKeepsItsAddress is for a pod that calls a node port of its own node, an external IP or a load balancer's IP under
// externalTrafficPolicy Cluster. kube-proxy masquerades that, and the switch treats it like a call to the ClusterIP.
// Both still masquerade a call that reaches the pod itself, or another node's host network.
func podKeepsItsAddress(c serviceCase, _ string, theirs callResult) callResult {
	inSwitch := c.kind == atExternalIP || c.kind == atLoadBalancer || c.kind == atNodePort && c.node == c.caller.node
	cluster := c.service.spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyCluster
	otherNode := slices.Contains([]string{"east", "west"}, theirs.backend) && theirs.backend != c.caller.node
	if c.caller.isPod && inSwitch && cluster && theirs.failure == "" && theirs.backend != c.caller.name && !otherNode {
		theirs.source = c.source()
	}
	return theirs
}

// rangeComesBeforeRefusal is for a caller outside the source ranges of a load balancer's IP that has no endpoints.
// The iptables mode refuses it. Plait drops it, as the nftables mode does.
func rangeComesBeforeRefusal(c serviceCase, mode string, theirs callResult) callResult {
	fencedOff := c.kind == atLoadBalancer && c.outsideSourceRanges()
	if mode == "iptables" && theirs == callRefused && fencedOff && !c.hasEndpoints() {
		return callDropped
	}
	return theirs
}

// nodeIsRefusedAtPublicAddress is for a node that calls an external or a load balancer's IP without endpoints.
// The iptables mode sends that call out untranslated. Plait refuses it, as the nftables mode does.
func nodeIsRefusedAtPublicAddress(c serviceCase, mode string, theirs callResult) callResult {
	isNode := !c.caller.isPod && c.caller.node != ""
	public := c.kind == atExternalIP || c.kind == atLoadBalancer && !c.outsideSourceRanges() && !c.isBalancerProxy()
	if mode == "iptables" && theirs == callDropped && isNode && public && c.isServed() && !c.hasEndpoints() {
		return callRefused
	}
	return theirs
}

// otherPortIsNotRefused is for a call to a Service's ClusterIP on a port that the Service does not have. The nftables
// mode refuses that. Plait sends it on untranslated, as the iptables mode does, and nothing answers.
func otherPortIsNotRefused(c serviceCase, mode string, theirs callResult) callResult {
	otherPort := c.kind == atClusterIP && c.former && !c.deleted && !c.service.otherProxy
	if mode == "nftables" && theirs == callRefused && otherPort {
		return callDropped
	}
	return theirs
}

func (c serviceCase) isServed() bool {
	return !c.former && !c.service.headless && !c.service.otherProxy
}

// isBalancerProxy reports whether the address called is an ingress with ipMode Proxy.
func (c serviceCase) isBalancerProxy() bool {
	return slices.ContainsFunc(c.service.ingress, func(ingress corev1.LoadBalancerIngress) bool {
		return ingress.IP == c.address.Addr().String() && *ingress.IPMode == corev1.LoadBalancerIPModeProxy
	})
}

// hasEndpoints reports whether any node has an endpoint that could take the call.
func (c serviceCase) hasEndpoints() bool {
	isPort := func(p discoveryv1.EndpointPort) bool { return *p.Name == c.portName }
	usable := func(e discoveryv1.Endpoint) bool {
		sameFamily := netip.MustParseAddr(e.Addresses[0]).Is4() == c.source().Is4()
		return sameFamily && (orTrue(e.Conditions.Ready) || isDraining(e))
	}
	return slices.ContainsFunc(c.service.slices, func(slice discoveryv1.EndpointSlice) bool {
		return slices.ContainsFunc(slice.Ports, isPort) && slices.ContainsFunc(slice.Endpoints, usable)
	})
}

// outsideSourceRanges reports whether the Service has ranges of the caller's family, and none admits it.
func (c serviceCase) outsideSourceRanges() bool {
	fenced := false
	for _, text := range c.service.spec.LoadBalancerSourceRanges {
		prefix := netip.MustParsePrefix(text)
		if prefix.Contains(c.source()) {
			return false
		}
		fenced = fenced || prefix.Addr().Is4() == c.source().Is4()
	}
	return fenced
}
