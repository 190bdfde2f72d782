package suggest

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// maxGrants bounds one direction of a policy, which must fit into the annotation that kubectl apply keeps.
const maxGrants = 500

// rule is an ingress or an egress rule. Neither list is ever empty, which would allow everything.
type rule struct {
	peers []networkingv1.NetworkPolicyPeer
	ports []networkingv1.NetworkPolicyPort
}

// rules returns one for each set of ports, so that no peer gets another's. subject names them in a note.
func (p *plan) rules(all grants, subject string) []rule {
	sorted := slices.SortedFunc(maps.Keys(all), compareGrants)
	if len(sorted) > maxGrants {
		const text = "%s: %d pairs of peer and port, of which %d are allowed"
		p.notes.add(topicTooMany, fmt.Sprintf(text, subject, len(sorted), maxGrants))
		sorted = sorted[:maxGrants]
	}
	var peers []peer
	portsOf := map[peer][]port{}
	for _, g := range sorted {
		if portsOf[g.peer] == nil {
			peers = append(peers, g.peer)
		}
		portsOf[g.peer] = append(portsOf[g.peer], g.port)
	}

	var rules []rule
	indexOf := map[string]int{}
	for _, peer := range peers {
		key := fmt.Sprint(portsOf[peer])
		if _, exists := indexOf[key]; !exists {
			indexOf[key] = len(rules)
			rules = append(rules, rule{ports: policyPorts(portsOf[peer])})
		}
		r := &rules[indexOf[key]]
		r.peers = append(r.peers, p.policyPeer(peer))
	}
	return rules
}

func compareGrants(a, b grant) int {
	return cmp.Or(
		comparePeers(a.peer, b.peer),
		cmp.Compare(a.port.number, b.port.number),
		cmp.Compare(a.port.protocol, b.port.protocol))
}

// comparePeers puts workloads first, so that a crowd of outside clients does not push them past maxGrants.
func comparePeers(a, b peer) int {
	if a.workload == nil || b.workload == nil || a.workload == b.workload {
		return a.address.Compare(b.address) // a workload has the zero address, which is the lowest
	}
	return cmp.Or(
		cmp.Compare(a.workload.namespace, b.workload.namespace),
		cmp.Compare(a.workload.selectorText(), b.workload.selectorText()))
}

func (p *plan) policyPeer(peer peer) networkingv1.NetworkPolicyPeer {
	if peer.workload == nil {
		return selectAddress(peer.address)
	}
	return p.selectPods(peer.workload.namespace, peer.workload.selector)
}

func policyPorts(ports []port) []networkingv1.NetworkPolicyPort {
	var list []networkingv1.NetworkPolicyPort
	for _, p := range ports {
		list = append(list, networkingv1.NetworkPolicyPort{Protocol: &p.protocol, Port: new(intstr.FromInt32(p.number))})
	}
	return list
}
