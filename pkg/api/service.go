package api

import "net/netip"

// ServiceMode says who translates Services on a node.
type ServiceMode string

// The modes.
const (
	// ServicesForPods means that the switch translates for pods, and kube-proxy for everyone else.
	ServicesForPods ServiceMode = "pods"
	// ServicesForAll means that Plait takes kube-proxy's place.
	ServicesForAll ServiceMode = "all"
	// ServicesLeft means that the agent cannot read Services, and leaves them to kube-proxy.
	ServicesLeft ServiceMode = "kube-proxy"
)

// Service is a Kubernetes Service, as one node serves it.
type Service struct {
	// Name is namespace/name.
	Name      string     `json:"name"`
	UID       string     `json:"uid"`
	Frontends []Frontend `json:"frontends"`
	// AffinitySeconds is how long a client sticks to its endpoint, if it does.
	AffinitySeconds int `json:"affinitySeconds,omitempty"`
	// HealthPort is its healthCheckNodePort, if it has one.
	HealthPort int `json:"healthPort,omitempty"`
	// Problem is set if the Service, or one of its addresses, is refused.
	Problem string `json:"problem,omitempty"`
}

// Frontend is one address and port of a Service.
type Frontend struct {
	// Kind is ClusterIP, NodePort, LoadBalancer or ExternalIP.
	Kind string `json:"kind"`
	// Protocol is TCP, UDP or SCTP.
	Protocol string         `json:"protocol"`
	Address  netip.AddrPort `json:"address"`
	PortName string         `json:"portName,omitempty"`
	// Backends serves this node and its pods, and outside clients too unless Outside is set.
	Backends Backends `json:"backends"`
	// Outside serves clients from elsewhere under externalTrafficPolicy Local.
	Outside *Backends `json:"outside,omitempty"`
	// SourceRanges has the clients that may call, unless all may.
	SourceRanges []netip.Prefix `json:"sourceRanges,omitempty"`
}

// Backends is where the connections to a frontend go.
type Backends struct {
	Endpoints []netip.AddrPort `json:"endpoints"`
	// Drop is true if there are none because only other nodes have any. Otherwise a call without an endpoint is refused.
	Drop bool `json:"drop,omitempty"`
}
