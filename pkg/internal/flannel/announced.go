// Package flannel judges whether a node can move from flannel to Plait, and cleans it of what flannel has left.
package flannel

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/cluster"
)

// The backend and the VNI that Plait can talk to. They are flannel's defaults.
const (
	backend = "vxlan"
	vni     = 1
)

// CheckPeers returns why a node, once it has moved, cannot talk to all the peers that still run flannel. It does no I/O.
func CheckPeers(self cluster.Node, peers []cluster.Node) error {
	first := slices.IndexFunc(peers, cluster.Node.RunsFlannel)
	if first < 0 {
		return nil
	}
	if self.Flannel == nil {
		return fmt.Errorf("this Node lacks flannel's annotations, so nodes that still run flannel, such as %s, "+
			"cannot reach it; run flannel here first, or move those nodes", peers[first].Name)
	}
	if err := checkAnnounced(self); err != nil {
		return err
	}
	for _, peer := range peers[first:] {
		if !peer.RunsFlannel() {
			continue
		}
		if err := checkAnnounced(peer); err != nil {
			return err
		}
	}
	return nil
}

// checkAnnounced judges the annotations of a node that has them.
func checkAnnounced(node cluster.Node) error {
	if node.Flannel.Backend != backend {
		return fmt.Errorf("flannel on node %s has the backend %q, and only %s is supported",
			node.Name, node.Flannel.Backend, backend)
	}
	for _, subnet := range node.Subnets {
		if err := checkEnd(node.Flannel.End(subnet), subnet); err != nil {
			return fmt.Errorf("flannel on node %s %w", node.Name, err)
		}
	}
	return nil
}

func checkEnd(end cluster.FlannelEnd, subnet netip.Prefix) error {
	// Old releases do not announce the VNI. Their own device shows it.
	const unannounced = 0
	switch {
	case !end.Address.IsValid() || end.Address.Is4() != subnet.Addr().Is4():
		return fmt.Errorf("does not carry the subnet %s: it announces no public address of that family", subnet)
	case end.MAC == openflow.MAC{}:
		return errors.New("announces no valid VtepMAC for the subnet " + subnet.String())
	case end.VNI != vni && end.VNI != unannounced:
		return fmt.Errorf("has the VNI %d, and only %d is supported", end.VNI, vni)
	}
	return nil
}
