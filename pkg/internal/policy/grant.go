package policy

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/plait-net/plait/flows"
)

// grant is one ingress or egress rule as it is written.
type grant struct {
	policy    *Policy
	direction flows.Direction
	// number counts the rules of that direction from 1.
	number int
	peers  []peer
	// namespaceSelectors counts the peers that have one.
	namespaceSelectors int
	blocks             blocks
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

// needsPods reports whether it takes the cluster's pods to say whom the grant allows.
func (g *grant) needsPods() bool { return len(g.peers) > 0 || g.namesEgressPorts() }

func (g *grant) namesEgressPorts() bool { return g.direction == flows.Egress && len(g.names) > 0 }

// grantParser reads the rules of one policy.
type grantParser struct {
	policy *Policy
	// spareFlows is what the policy has left of that constant.
	spareFlows int
	flaw       error
}

func (p *grantParser) parse(
	d flows.Direction, number int, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort,
) *grant {
	g := &grant{policy: p.policy, direction: d, number: number, anyPort: len(ports) == 0}
	preposition := "from"
	if d == flows.Egress {
		preposition = "to"
	}
	g.text = fmt.Sprintf("%s %s on %s", preposition, p.parsePeers(g, peers), p.parsePorts(g, ports))
	return g
}

func (p *grantParser) note(g *grant, err error) {
	if err != nil && p.flaw == nil {
		p.flaw = fmt.Errorf("%s rule %d: %w", g.direction, g.number, err)
	}
}

// parsePeers returns them in words.
func (p *grantParser) parsePeers(g *grant, peers []networkingv1.NetworkPolicyPeer) string {
	if len(peers) == 0 {
		g.blocks = anywhere
		return "anywhere"
	}
	var words []string
	builder := blocksBuilder{spareFlows: &p.spareFlows}
	for _, written := range peers {
		switch {
		case written.IPBlock != nil:
			p.note(g, builder.add(written.IPBlock))
			words = append(words, list(append([]string{written.IPBlock.CIDR}, written.IPBlock.Except...), " except "))
		case written.NamespaceSelector != nil:
			namespaces := p.parseSelector(g, written.NamespaceSelector)
			pods := p.parseSelector(g, written.PodSelector)
			g.namespaceSelectors++
			g.peers = append(g.peers, peer{namespaces: &namespaces, pods: pods})
			words = append(words, pods.describe("pods")+" in "+namespaces.describe("namespaces"))
		case written.PodSelector != nil:
			pods := p.parseSelector(g, written.PodSelector)
			g.peers = append(g.peers, peer{pods: pods})
			words = append(words, pods.describe("pods")+" in "+p.policy.namespace)
		default:
			p.note(g, errUnknownPeer)
		}
	}
	g.blocks = builder.blocks()
	return cmp.Or(list(words, " or "), "nothing that Plait knows")
}

var errUnknownPeer = errors.New("a peer is of no kind that Plait knows")

func (p *grantParser) parseSelector(g *grant, written *metav1.LabelSelector) selector {
	parsed, err := parseSelector(written)
	p.note(g, err)
	return parsed
}

// parsePorts returns them in words.
func (p *grantParser) parsePorts(g *grant, ports []networkingv1.NetworkPolicyPort) string {
	if len(ports) == 0 {
		return "any port"
	}
	var words []string
	named := map[PortName]bool{}
	for _, port := range ports {
		name := "TCP"
		if port.Protocol != nil {
			name = string(*port.Protocol)
		}
		switch protocol := ParseProtocol(name); {
		case protocol == 0:
			p.note(g, fmt.Errorf("%.40q is no protocol that Plait knows", name))
		case port.Port == nil:
			g.addPorts(protocol, 0, math.MaxUint16)
			words = append(words, "any "+name+" port")
		case port.Port.Type == intstr.String:
			portName := PortName{Name: port.Port.StrVal, Protocol: protocol}
			if !named[portName] {
				named[portName] = true
				g.names = append(g.names, portName)
			}
			words = append(words, name+" "+port.Port.StrVal)
		case port.EndPort != nil:
			g.addPorts(protocol, port.Port.IntVal, *port.EndPort)
			words = append(words, fmt.Sprintf("%s %d-%d", name, port.Port.IntVal, *port.EndPort))
		default:
			g.addPorts(protocol, port.Port.IntVal, port.Port.IntVal)
			words = append(words, fmt.Sprintf("%s %d", name, port.Port.IntVal))
		}
	}
	return cmp.Or(list(words, ", "), "no port that Plait knows")
}

func (g *grant) addPorts(protocol flows.Protocol, first, last int32) {
	g.ports = append(g.ports, flows.Ports{Protocol: protocol, First: uint16(first), Last: uint16(last)})
}

// list joins as many words as a person will read.
func list(words []string, separator string) string {
	const most = 50
	if len(words) <= most {
		return strings.Join(words, separator)
	}
	return fmt.Sprintf("%s%s%d more", strings.Join(words[:most], separator), separator, len(words)-most)
}
