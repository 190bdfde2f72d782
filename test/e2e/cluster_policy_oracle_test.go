package e2e

import (
	"math"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
)

// ruling is one way in which the policies of one side may decide a connection.
type ruling struct {
	side networkingv1.PolicyType
	// steps are the decisions on the way, such as "Admin Pass" and then "Baseline Deny".
	steps []string
	// grounds say how the cluster policies' rules among them have matched.
	grounds []string
	// drop is the reason for which the connection is dropped, or "".
	drop string
}

// judge returns each ruling that the API permits: Admin, then NetworkPolicy, then Baseline.
func (w world) judge(side networkingv1.PolicyType, c connection) (rulings []ruling) {
	isolated, allowed := w.askNetworkPolicies(side, c)
	for _, admin := range w.askTier("Admin", side, c) {
		r := ruling{side: side}.after(admin)
		switch {
		case admin.action == "Accept" || admin.action == "Deny":
			rulings = append(rulings, r)
		case allowed:
			r.steps = append(r.steps, "NetworkPolicy allows")
			rulings = append(rulings, r)
		case isolated:
			r.steps = append(r.steps, "NetworkPolicy isolates")
			r.drop = strings.ToLower(string(side)) + "_policy"
			rulings = append(rulings, r)
		default:
			for _, baseline := range w.askTier("Baseline", side, c) {
				rulings = append(rulings, r.after(baseline))
			}
		}
	}
	return rulings
}

// tierDecision is what one rule does with a connection. It has no action if no rule matches.
type tierDecision struct {
	tier    v1beta1.Tier
	action  v1beta1.ClusterNetworkPolicyRuleAction
	grounds []string
}

func (r ruling) after(d tierDecision) ruling {
	if d.action == "" {
		return r
	}
	r.steps = append(slices.Clone(r.steps), string(d.tier)+" "+string(d.action))
	r.grounds = slices.Concat(r.grounds, d.grounds)
	if d.action == "Deny" {
		r.drop = strings.ToLower(string(r.side)) + "_cluster_policy"
	}
	return r
}

// askTier returns the decision of each matching policy of the foremost priority that has any.
func (w world) askTier(tier v1beta1.Tier, side networkingv1.PolicyType, c connection) []tierDecision {
	own, _ := c.ends(side)
	decisions := []tierDecision{{}}
	foremost := int32(math.MaxInt32)
	for _, p := range w.clusterPolicies {
		if p.Tier != tier || p.Priority > foremost || !w.selects(p.Subject.Namespaces, p.Subject.Pods, own) {
			continue
		}
		for _, rule := range rulesOn(side, p) {
			d := w.askRule(rule, side, c)
			if d.action == "" {
				continue
			}
			if p.Priority < foremost {
				foremost = p.Priority
				decisions = nil
			}
			d.tier = tier
			decisions = append(decisions, d)
			break
		}
	}
	return decisions
}

// rulesOn returns the rules of one side as egress rules, which have every field of the others.
func rulesOn(side networkingv1.PolicyType, p v1beta1.ClusterNetworkPolicySpec) (rules []v1beta1.ClusterNetworkPolicyEgressRule) {
	if side == "Egress" {
		return p.Egress
	}
	for _, in := range p.Ingress {
		rule := v1beta1.ClusterNetworkPolicyEgressRule{Action: in.Action, Protocols: in.Protocols}
		for _, peer := range in.From {
			rule.To = append(rule.To, v1beta1.ClusterNetworkPolicyEgressPeer{Namespaces: peer.Namespaces, Pods: peer.Pods})
		}
		rules = append(rules, rule)
	}
	return rules
}

func (w world) askRule(rule v1beta1.ClusterNetworkPolicyEgressRule, side networkingv1.PolicyType, c connection) tierDecision {
	var hasDomains, hasSelectors bool
	for _, peer := range rule.To {
		hasDomains = hasDomains || len(peer.DomainNames) > 0
		hasSelectors = hasSelectors || peer.Namespaces != nil || peer.Pods != nil
	}
	if hasDomains && rule.Action == "Accept" {
		return tierDecision{}
	}
	if hasDomains {
		return tierDecision{action: "Deny", grounds: []string{"a rule that fails closed"}}
	}

	// The API is silent on an address that might be any pod's. This is what docs/cluster-policy.md promises.
	_, other := c.ends(side)
	port := matchingProtocol(rule.Protocols, c)
	if other.unreported && hasSelectors && (rule.Action == "Deny" || rule.Action == "Pass" && side == "Egress") {
		if port != "" || namesAPort(rule.Protocols) {
			return tierDecision{action: "Deny", grounds: []string{"an unreported address"}}
		}
	}

	peer := w.matchingPeer(rule.To, other)
	if peer == "" || port == "" {
		return tierDecision{}
	}
	return tierDecision{action: rule.Action, grounds: []string{peer, port}}
}

// selects is for a subject or a peer, which has one of the two selectors at most.
func (w world) selects(namespaces *metav1.LabelSelector, pods *v1beta1.NamespacedPod, p party) bool {
	switch {
	case p.namespace == "":
		return false
	case pods != nil:
		return fits(&pods.NamespaceSelector, w.namespaces[p.namespace]) && fits(&pods.PodSelector, p.labels)
	}
	return namespaces != nil && fits(namespaces, w.namespaces[p.namespace])
}

// matchingPeer returns the kind of the first peer that matches a party, or "".
func (w world) matchingPeer(peers []v1beta1.ClusterNetworkPolicyEgressPeer, p party) string {
	for _, peer := range peers {
		if w.selects(peer.Namespaces, nil, p) {
			return "namespaces"
		}
		if w.selects(nil, peer.Pods, p) {
			return "pods"
		}
		for _, m := range w.machines {
			if peer.Nodes != nil && fits(peer.Nodes, m.labels) && slices.Contains(m.addresses, p.address) {
				return "nodes"
			}
		}
		for _, network := range peer.Networks {
			if netip.MustParsePrefix(string(network)).Contains(p.address) {
				return "networks"
			}
		}
	}
	return ""
}

// matchingProtocol returns the kind of the first entry that matches a connection, or "".
func matchingProtocol(entries []v1beta1.ClusterNetworkPolicyProtocol, c connection) string {
	if len(entries) == 0 {
		return "any protocol"
	}
	for _, entry := range entries {
		var port *v1beta1.Port
		switch {
		case entry.TCP != nil && c.protocol == "TCP":
			port = entry.TCP.DestinationPort
		case entry.UDP != nil && c.protocol == "UDP":
			port = entry.UDP.DestinationPort
		case entry.SCTP != nil && c.protocol == "SCTP":
			port = entry.SCTP.DestinationPort
		}
		named := corev1.ContainerPort{Name: entry.DestinationNamedPort, Protocol: c.protocol, ContainerPort: c.port}
		switch {
		case slices.Contains(c.to.ports, named):
			return "a named port"
		case port != nil && port.Number == c.port:
			return "a port"
		case port != nil && port.Range != nil && port.Range.Start <= c.port && c.port <= port.Range.End:
			return "a range"
		}
	}
	return ""
}

func namesAPort(entries []v1beta1.ClusterNetworkPolicyProtocol) bool {
	return slices.ContainsFunc(entries, func(p v1beta1.ClusterNetworkPolicyProtocol) bool { return p.DestinationNamedPort != "" })
}
