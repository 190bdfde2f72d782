// Package policy compiles NetworkPolicies into the rules of one node, which the
// switch and nftables both enforce, and ClusterNetworkPolicies into flows.
package policy

import (
	"net/netip"
	"slices"
	"strings"
	"unique"

	"github.com/plait-net/plait/flows"
)

// Labels is a set of labels. The many pods that have the same share one copy.
type Labels struct {
	// text has a line "key=value" for each, sorted. It is zero if they are unknown.
	text unique.Handle[string]
}

// MakeLabels takes "key=value" pairs, and may reorder them.
func MakeLabels(pairs []string) Labels {
	slices.Sort(pairs)
	return Labels{unique.Make(strings.Join(pairs, "\n"))}
}

func (l Labels) known() bool { return l != Labels{} }

// Lookup returns a label's value.
func (l Labels) Lookup(key string) (string, bool) {
	for line := range strings.SplitSeq(l.text.Value(), "\n") {
		if name, value, _ := strings.Cut(line, "="); name == key {
			return value, true
		}
	}
	return "", false
}

// Has reports whether there is a label.
func (l Labels) Has(key string) bool {
	_, ok := l.Lookup(key)
	return ok
}

// Get returns a label's value, or "".
func (l Labels) Get(key string) string {
	value, _ := l.Lookup(key)
	return value
}

// Namespace is what policies need to know about one.
type Namespace struct {
	Name   string
	Labels Labels
}

// LabelledNode is what policies need to know about a Node.
type LabelledNode struct {
	Name      string
	Labels    Labels
	Addresses []netip.Addr
}

// Pod is what policies need to know about one.
type Pod struct {
	// Name is what podname makes of it.
	Namespace, Name string
	// UID is the one that the container runtime knows it by. It is kept for this node's pods alone.
	UID    string
	Labels Labels
	Ports  []NamedPort
	// Addresses is empty if it has none of its own: on the host network, or once it has ended.
	Addresses []netip.Addr
	// Created and Leaving decide between two pods that report one address.
	Created int64
	Leaving bool
}

func (p *Pod) equal(o *Pod) bool {
	return p.UID == o.UID && p.Labels == o.Labels && p.Created == o.Created && p.Leaving == o.Leaving &&
		slices.Equal(p.Ports, o.Ports) && slices.Equal(p.Addresses, o.Addresses)
}

// mostNamesakes is how many ports of one pod may have the same name, for a cluster policy. Each costs flows.
const mostNamesakes = 16

// isKnown reports whether its labels are, and it has no more ports of one name than that.
func (p *Pod) isKnown() bool {
	if len(p.Ports) <= mostNamesakes {
		return p.Labels.known()
	}
	counts := map[string]int{}
	for _, port := range p.Ports {
		counts[port.Name]++
		if counts[port.Name] > mostNamesakes {
			return false
		}
	}
	return p.Labels.known()
}

// PortName is what a policy calls a container's port.
type PortName struct {
	Name     string
	Protocol flows.Protocol
}

// NamedPort is a container's port that has a name.
type NamedPort struct {
	PortName
	Number uint16
}

// ParseProtocol takes the API's name of a protocol, which is TCP if it is empty. It returns 0 for an unknown one.
func ParseProtocol(name string) flows.Protocol {
	switch name {
	case "", "TCP":
		return flows.TCP
	case "UDP":
		return flows.UDP
	case "SCTP":
		return flows.SCTP
	}
	return 0
}
