package inspect

import (
	"errors"
	"fmt"
	"slices"

	goovs "github.com/digitalocean/go-openvswitch/ovs"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
)

const (
	// defaultTTL is the TTL that Linux gives a packet.
	defaultTTL = 64
	// tunnelID is the VNI or GRE key of the overlay, as in package flows.
	tunnelID = 1
)

// fitsAnyPath marks a packet as one whose size has been checked, as in package flows.
// The tracer has no size to go by, and would follow both outcomes of the check.
const fitsAnyPath term = "reg10=2"

// term is a condition in ovs-ofctl's syntax, for the fields that go-openvswitch cannot name.
type term string

func (t term) MarshalText() ([]byte, error) { return []byte(t), nil }
func (t term) GoString() string             { return string(t) }

func termf(format string, args ...any) term { return term(fmt.Sprintf(format, args...)) }

// packetTerms returns the fields of a packet, other than its protocol, as ofproto/trace takes them.
func (n *node) packetTerms(p Packet, pods []api.Pod) ([]goovs.Match, error) {
	source := p.Source.Addr()
	oneFamily := source.IsValid() && source.Is4() == p.Destination.Addr().Is4()
	if !oneFamily || !slices.Contains(Protocols, p.Protocol) {
		return nil, errors.New("a packet needs a protocol, and two addresses of one family")
	}
	link, sourceMAC, err := n.ingressLink(p, pods)
	if err != nil {
		return nil, err
	}
	port := n.bridgeState().Ports[link].Number
	if port == 0 {
		return nil, fmt.Errorf("%s is not a port of bridge %s on node %s; run plaitctl doctor", link, api.Bridge, n.name())
	}

	terms := []goovs.Match{fitsAnyPath}
	if isTunnel(link) {
		terms = append(terms, n.tunnelTerm(p))
	}
	ethernet := termf("in_port=%d,dl_src=%s,dl_dst=%s", port, sourceMAC, flows.GatewayMAC())
	return append(terms, ethernet, networkTerm(p), transportTerm(p)), nil
}

// ingressLink returns the link by which a packet enters the switch, and the packet's source MAC address.
func (n *node) ingressLink(p Packet, pods []api.Pod) (string, openflow.MAC, error) {
	switch p.Side {
	case FromPod:
		for _, pod := range pods {
			if slices.Contains(pod.Addresses, p.Source.Addr()) {
				return pod.Link, flows.PodMAC(pod.Addresses[0]), nil
			}
		}
		return "", openflow.MAC{}, fmt.Errorf("no pod on node %s has the address %s", n.name(), p.Source.Addr())
	case FromTunnel:
		return n.ingressWire(p.Crossing)
	default:
		return api.Gateway, flows.GatewayMAC(), nil
	}
}

// ingressWire is ingressLink for a packet from another node.
func (n *node) ingressWire(c Crossing) (string, openflow.MAC, error) {
	port, _ := n.wireFor(c.Via) // lostBeforeSwitch has found it
	if c.Via != api.PathDirect {
		return port, flows.GatewayMAC(), nil
	}
	mac, err := cluster.ParseMAC(c.SourceMAC)
	return port, mac, err
}

func (n *node) tunnelTerm(p Packet) term {
	if p.Peer.Is4() {
		return termf("tun_id=%d,tun_src=%s,tun_dst=%s", tunnelID, p.Peer, n.address())
	}
	return termf("tun_id=%d,tun_ipv6_src=%s,tun_ipv6_dst=%s", tunnelID, p.Peer, n.address())
}

func networkTerm(p Packet) term {
	// The switch recognises the node's own packets by their TTL.
	ttl := defaultTTL
	if p.Side == FromHost {
		ttl = flows.HostTTL
	}
	if p.Source.Addr().Is4() {
		return termf("nw_ttl=%d,nw_src=%s,nw_dst=%s", ttl, p.Source.Addr(), p.Destination.Addr())
	}
	return termf("nw_ttl=%d,ipv6_src=%s,ipv6_dst=%s", ttl, p.Source.Addr(), p.Destination.Addr())
}

func transportTerm(p Packet) term {
	if p.Protocol == "icmp" {
		return echoTerm(p)
	}
	ports := termf("%s_src=%d,%s_dst=%d", p.Protocol, p.Source.Port(), p.Protocol, p.Destination.Port())
	switch {
	case p.Protocol != "tcp":
		return ports
	case p.Reply:
		return "tcp_flags=syn|ack," + ports
	default:
		return "tcp_flags=syn," + ports
	}
}

func echoTerm(p Packet) term {
	isIPv4 := p.Source.Addr().Is4()
	switch {
	case isIPv4 && p.Reply:
		return termf("icmp_type=%d", ipv4.ICMPTypeEchoReply)
	case isIPv4:
		return termf("icmp_type=%d", ipv4.ICMPTypeEcho)
	case p.Reply:
		return termf("icmpv6_type=%d", ipv6.ICMPTypeEchoReply)
	default:
		return termf("icmpv6_type=%d", ipv6.ICMPTypeEchoRequest)
	}
}

// ofctlProtocol returns ovs-ofctl's name for a packet's protocol and family, such as tcp or tcp6.
func ofctlProtocol(p Packet) goovs.Protocol {
	if p.Source.Addr().Is4() {
		return goovs.Protocol(p.Protocol)
	}
	return goovs.Protocol(p.Protocol + "6")
}
