package cluster

import (
	"net/netip"

	"github.com/plait-net/plait/ovs/openflow"
)

// Flannel is what flannel has announced on a Node. A node that has moved to Plait still has it.
type Flannel struct {
	// Backend is flannel's name for its way of sending packets, such as vxlan.
	Backend string
	// IPv4 and IPv6 are for the pods of each family. flannel carries each over an underlay of the same family.
	IPv4, IPv6 FlannelEnd
}

// FlannelEnd is one of a node's VXLAN devices. It has no Address if flannel does not carry its family.
type FlannelEnd struct {
	Address netip.Addr
	MAC     openflow.MAC
	VNI     int
}

// End returns the device for a subnet's family.
func (f Flannel) End(subnet netip.Prefix) FlannelEnd {
	if subnet.Addr().Is4() {
		return f.IPv4
	}
	return f.IPv6
}
