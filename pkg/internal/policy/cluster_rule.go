package policy

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/plait-net/plait/flows"
)

// clusterRule is one ingress or egress rule of a ClusterNetworkPolicy.
type clusterRule struct {
	direction flows.Direction
	// number counts the rules of that direction from 1.
	number int
	name   string
	action flows.Action

	pods     []podSelector
	nodes    []selector
	networks []netip.Prefix

	// Without ports and portNames, it matches every protocol.
	ports     []flows.Ports
	portNames []string

	text string
	// flaw is the first part that could not be read, which makes the whole rule fail closed.
	flaw error
}

type writtenRule struct {
	Name      string            `json:"name"`
	Action    string            `json:"action"`
	From      []writtenPeer     `json:"from"`
	To        []writtenPeer     `json:"to"`
	Protocols []writtenProtocol `json:"protocols"`
}

type writtenPeer struct {
	writtenPods
	Nodes       *metav1.LabelSelector `json:"nodes"`
	Networks    []string              `json:"networks"`
	DomainNames []string              `json:"domainNames"`
}

type writtenProtocol struct {
	TCP                  *writtenPort `json:"tcp"`
	UDP                  *writtenPort `json:"udp"`
	SCTP                 *writtenPort `json:"sctp"`
	DestinationNamedPort string       `json:"destinationNamedPort"`
}

type writtenPort struct {
	DestinationPort struct {
		Number int `json:"number"`
		Range  *struct {
			Start int `json:"start"`
			End   int `json:"end"`
		} `json:"range"`
	} `json:"destinationPort"`
}

var (
	errDomainNames = errors.New("domainNames is not supported")
	errNoPeer      = errors.New("it has no peers")
	errMisplaced   = errors.New("it has a peer that is for the other direction")
	errNamedPort   = errors.New("it names a port, which nodes and networks do not have")
)

func parseClusterRule(d flows.Direction, number int, encoded []byte) *clusterRule {
	var written writtenRule
	unknown, err := decodeStrictly(encoded, &written)
	r := &clusterRule{direction: d, number: number, name: written.Name, flaw: cmp.Or(err, unknown)}
	r.readAction(written.Action)

	preposition, peers, otherPeers := "from", written.From, written.To
	if d == flows.Egress {
		preposition, peers, otherPeers = "to", written.To, written.From
	}
	r.text = fmt.Sprintf("%s %s on %s", preposition, r.readPeers(peers), r.readProtocols(written.Protocols))

	byAddress := len(r.nodes) > 0 || len(r.networks) > 0
	switch {
	case len(peers) == 0:
		r.note(errNoPeer)
	case len(otherPeers) > 0 || byAddress && d == flows.Ingress:
		r.note(errMisplaced)
	case byAddress && len(r.portNames) > 0:
		r.note(errNamedPort)
	}
	return r
}

func (r *clusterRule) note(err error) { r.flaw = cmp.Or(r.flaw, err) }

func (r *clusterRule) readAction(written string) {
	for _, action := range []flows.Action{flows.Accept, flows.Deny, flows.Pass} {
		if written == action.String() {
			r.action = action
			return
		}
	}
	r.action = flows.Deny
	r.note(fmt.Errorf("%.40q is no action that Plait knows", written))
}

// readPeers returns them in words.
func (r *clusterRule) readPeers(peers []writtenPeer) string {
	var words []string
	for _, written := range peers {
		before := len(words)
		if written.Namespaces != nil || written.Pods != nil {
			pods, err := written.parse()
			r.note(err)
			r.pods = append(r.pods, pods)
			words = append(words, pods.String())
		}
		if written.Nodes != nil {
			nodes, err := parseSelector(written.Nodes)
			r.note(err)
			r.nodes = append(r.nodes, nodes)
			words = append(words, nodes.describe("nodes"))
		}
		for _, text := range written.Networks {
			network, err := parseCIDR(text)
			r.note(err)
			r.networks = append(r.networks, network)
			words = append(words, text)
		}
		for _, name := range written.DomainNames {
			r.note(errDomainNames)
			words = append(words, name)
		}
		if len(words) == before {
			r.note(errUnknownPeer)
		}
	}
	return cmp.Or(list(words, " or "), "nothing that Plait knows")
}

// readProtocols returns them in words.
func (r *clusterRule) readProtocols(protocols []writtenProtocol) string {
	if len(protocols) == 0 {
		return "any port"
	}
	var words []string
	for _, written := range protocols {
		before := len(words)
		if written.TCP != nil {
			words = append(words, "TCP "+r.readPort(flows.TCP, written.TCP))
		}
		if written.UDP != nil {
			words = append(words, "UDP "+r.readPort(flows.UDP, written.UDP))
		}
		if written.SCTP != nil {
			words = append(words, "SCTP "+r.readPort(flows.SCTP, written.SCTP))
		}
		if written.DestinationNamedPort != "" {
			r.portNames = append(r.portNames, written.DestinationNamedPort)
			words = append(words, "the port named "+written.DestinationNamedPort)
		}
		if len(words) == before {
			r.note(errors.New("a protocol is of no kind that Plait knows"))
		}
	}
	return cmp.Or(list(words, ", "), "no port that Plait knows")
}

// readPort returns its numbers in words.
func (r *clusterRule) readPort(protocol flows.Protocol, written *writtenPort) string {
	port := written.DestinationPort
	first, last := port.Number, port.Number
	if port.Range != nil {
		first, last = port.Range.Start, port.Range.End
	}
	if first < 1 || last < first || last > math.MaxUint16 || port.Range != nil && port.Number != 0 {
		r.note(errors.New("a port is of no kind that Plait knows"))
		return "unknown ports"
	}
	r.ports = append(r.ports, flows.Ports{Protocol: protocol, First: uint16(first), Last: uint16(last)})
	if first == last {
		return fmt.Sprint(first)
	}
	return fmt.Sprintf("%d-%d", first, last)
}

// selectsEveryPod reports whether one of its peers does.
func (r *clusterRule) selectsEveryPod() bool { return slices.ContainsFunc(r.pods, podSelector.isEmpty) }

// namedAmong returns those of a pod's ports that the rule names.
func (r *clusterRule) namedAmong(ports []NamedPort) (named []flows.Ports) {
	for _, port := range ports {
		if port.Protocol != 0 && slices.Contains(r.portNames, port.Name) {
			named = append(named, flows.Ports{Protocol: port.Protocol, First: port.Number, Last: port.Number})
		}
	}
	return named
}
