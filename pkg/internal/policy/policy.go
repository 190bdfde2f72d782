package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	utilnet "k8s.io/utils/net"

	"github.com/plait-net/plait/flows"
)

// Policy is a NetworkPolicy, ready for matching. It is never changed.
type Policy struct {
	namespace, name string
	// version differs between two policies of one name that may differ.
	version  string
	pods     selector
	isolates [2]bool
	grants   [2][]*grant
}

// grant is one ingress or egress rule as it is written.
type grant struct {
	policy    *Policy
	direction flows.Direction
	index     int
	peers     []peer
	blocks    []netip.Prefix
	// anyPort is true if no port is listed.
	anyPort bool
	ports   []flows.Ports
	names   []PortName
	text    string
}

// peer selects pods. Without namespaces, it looks in the policy's own.
type peer struct {
	namespaces *selector
	pods       selector
}

type selector struct {
	labels.Selector
}

// parseSelector makes one that the API server should have refused select nothing.
func parseSelector(s *metav1.LabelSelector) selector {
	if s == nil {
		return selector{labels.Everything()}
	}
	parsed, err := metav1.LabelSelectorAsSelector(s)
	if err != nil {
		return selector{labels.Nothing()}
	}
	return selector{parsed}
}

// selects takes labels that are unknown to fit nothing but the empty selector.
func (s selector) selects(l Labels) bool { return s.Empty() || l.known() && s.Matches(l) }

func (s selector) describe(what string) string {
	if s.Empty() {
		return "all " + what
	}
	return fmt.Sprintf("%s with %s", what, s.Selector)
}

// Parse prepares a NetworkPolicy.
func Parse(o *networkingv1.NetworkPolicy) *Policy {
	p := &Policy{namespace: o.Namespace, name: o.Namespace + "/" + o.Name, version: fmt.Sprint(o.UID, "/", o.Generation), pods: parseSelector(&o.Spec.PodSelector)}
	types := o.Spec.PolicyTypes
	p.isolates[flows.Ingress] = len(types) == 0 || slices.Contains(types, networkingv1.PolicyTypeIngress)
	p.isolates[flows.Egress] = len(types) == 0 && len(o.Spec.Egress) > 0 || slices.Contains(types, networkingv1.PolicyTypeEgress)
	for _, rule := range o.Spec.Ingress {
		p.grant(flows.Ingress, rule.From, rule.Ports)
	}
	for _, rule := range o.Spec.Egress {
		p.grant(flows.Egress, rule.To, rule.Ports)
	}
	return p
}

func (p *Policy) grant(d flows.Direction, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) {
	if !p.isolates[d] {
		return
	}
	g := &grant{policy: p, direction: d, index: len(p.grants[d]) + 1, anyPort: len(ports) == 0}
	g.text = fmt.Sprintf("%s %s on %s", [...]string{"from", "to"}[d], g.parsePeers(peers), g.parsePorts(ports))
	p.grants[d] = append(p.grants[d], g)
}

func (g *grant) parsePeers(peers []networkingv1.NetworkPolicyPeer) string {
	if len(peers) == 0 {
		g.blocks = []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}
		return "anywhere"
	}
	var words []string
	var union netipx.IPSetBuilder
	for _, written := range peers {
		switch block := written.IPBlock; {
		case block != nil:
			union.AddSet(parseBlock(block))
			words = append(words, strings.Join(append([]string{block.CIDR}, block.Except...), " except "))
		case written.NamespaceSelector != nil:
			namespaces := parseSelector(written.NamespaceSelector)
			g.peers = append(g.peers, peer{&namespaces, parseSelector(written.PodSelector)})
			words = append(words, parseSelector(written.PodSelector).describe("pods")+" in "+namespaces.describe("namespaces"))
		case written.PodSelector != nil:
			g.peers = append(g.peers, peer{nil, parseSelector(written.PodSelector)})
			words = append(words, parseSelector(written.PodSelector).describe("pods")+" in "+g.policy.namespace)
		}
	}
	set, _ := union.IPSet()
	g.blocks = set.Prefixes()
	return cmp.Or(strings.Join(words, " or "), "nothing that Plait knows")
}

// parseBlock makes a block that cannot be read, wholly or in part, hold nothing.
func parseBlock(block *networkingv1.IPBlock) *netipx.IPSet {
	var b netipx.IPSetBuilder
	for i, text := range append([]string{block.CIDR}, block.Except...) {
		_, network, err := utilnet.ParseCIDRSloppy(text) // the API server may admit leading zeros
		if err != nil {
			return new(netipx.IPSet)
		}
		if prefix, _ := netipx.FromStdIPNet(network); i == 0 {
			b.AddPrefix(prefix)
		} else {
			b.RemovePrefix(prefix)
		}
	}
	set, _ := b.IPSet()
	return set
}

func (g *grant) parsePorts(ports []networkingv1.NetworkPolicyPort) string {
	var words []string
	for _, port := range ports {
		name := "TCP"
		if port.Protocol != nil {
			name = string(*port.Protocol)
		}
		switch protocol := ParseProtocol(name); {
		case protocol == 0:
		case port.Port == nil:
			g.ports, words = append(g.ports, flows.Ports{Protocol: protocol, Last: 65535}), append(words, "any "+name+" port")
		case port.Port.Type == intstr.String:
			g.names, words = append(g.names, PortName{port.Port.StrVal, protocol}), append(words, name+" "+port.Port.StrVal)
		case port.EndPort != nil:
			g.ports = append(g.ports, flows.Ports{Protocol: protocol, First: uint16(port.Port.IntVal), Last: uint16(*port.EndPort)})
			words = append(words, fmt.Sprintf("%s %d-%d", name, port.Port.IntVal, *port.EndPort))
		default:
			g.ports = append(g.ports, flows.Ports{Protocol: protocol, First: uint16(port.Port.IntVal), Last: uint16(port.Port.IntVal)})
			words = append(words, fmt.Sprintf("%s %d", name, port.Port.IntVal))
		}
	}
	return cmp.Or(strings.Join(words, ", "), "any port")
}

// needsPods reports whether it takes the cluster's pods to say whom the grant allows.
func (g *grant) needsPods() bool {
	return len(g.peers) > 0 || g.direction == flows.Egress && len(g.names) > 0
}

func (g *grant) covers(addr netip.Addr) bool {
	return slices.ContainsFunc(g.blocks, func(block netip.Prefix) bool { return block.Contains(addr) })
}
