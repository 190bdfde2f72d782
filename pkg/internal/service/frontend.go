// Package service turns Services and EndpointSlices into frontends: the addresses at which
// one node serves them, each with its endpoints. It does no I/O.
package service

import (
	"fmt"
	"net/netip"

	"github.com/plait-net/plait/flows"
)

// Kind says why a Service has a frontend. Where two frontends have the same Key, the lower kind wins.
type Kind uint8

// The kinds.
const (
	ClusterIP Kind = iota
	NodePort
	LoadBalancer
	ExternalIP
)

func (k Kind) String() string {
	return [...]string{"ClusterIP", "NodePort", "LoadBalancer", "ExternalIP"}[k]
}

// Key is what a client calls. No two frontends of a node have the same.
type Key struct {
	Address  netip.AddrPort
	Protocol flows.Protocol
}

func (k Key) String() string { return fmt.Sprintf("%s/%s", k.Address, ProtocolName(k.Protocol)) }

var protocolNames = map[flows.Protocol]string{flows.TCP: "TCP", flows.UDP: "UDP", flows.SCTP: "SCTP"}

// ProtocolName returns the name that the Kubernetes API has for a protocol.
func ProtocolName(p flows.Protocol) string { return protocolNames[p] }

// Backends is where the connections to a frontend go. Frontends of one port may share it.
type Backends struct {
	// Endpoints are of the frontend's family, and in an order that differs from node to node.
	Endpoints []netip.AddrPort
	// Drop is true if there are none because only other nodes have any. Otherwise a call without an endpoint is refused.
	Drop bool
}

// Frontend is one address and port of a Service.
type Frontend struct {
	Key
	Kind     Kind
	PortName string
	// Backends serves this node and its pods, and outside clients too unless Outside is set.
	Backends *Backends
	// Outside serves clients from elsewhere under externalTrafficPolicy Local. They keep their address.
	Outside *Backends
	// SourceRanges has the clients that may call. If it is empty, all may. No two ranges overlap.
	SourceRanges []netip.Prefix
	// Serving has the endpoints that a UDP socket may go on talking to. It is nil for other protocols.
	Serving []netip.AddrPort
}

// Served is a Service as one node serves it. It is never changed.
type Served struct {
	// Name is namespace/name.
	Name string
	UID  string
	// Frontends is empty for a Service that is refused, or left to another proxy.
	Frontends []Frontend
	// Affinity is for how many seconds a client sticks to its endpoint, or 0.
	Affinity uint32
	// HealthPort is its healthCheckNodePort, or 0.
	HealthPort uint16
	// LocalReady counts its ready endpoints on this node, if it has a HealthPort.
	LocalReady int
	// Problem says what is refused, and why.
	Problem string
}

// Change is what has become of one Service. Old is nil for one that is new, and New for one that is gone.
type Change struct {
	Old, New *Served
}
