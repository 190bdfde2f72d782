package services

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/kube"
	"github.com/plait-net/plait/pkg/internal/service"
)

// surroundings is what frontends depend on besides their objects.
type surroundings struct {
	service.Node
	subnets service.Subnets

	basis basis
	// heldFrom is the survey that Held was read from. Under IPVS that has an address for every Service.
	heldFrom *host.Survey
	// listed has the addresses of the Node. They outlive it, as its pods do.
	listed []netip.Addr
}

// basis identifies the inputs, without the cost of comparing them.
type basis struct {
	node           *kube.Self
	links          *host.Survey
	clusterVersion int
	underlay       netip.Addr
}

func (s *surroundings) known() bool {
	return s.basis.node != nil && s.basis.links != nil && s.basis.clusterVersion != 0
}

// follow reports whether they may have changed.
func (s *surroundings) follow(in *engine.Inputs, name string, servers []netip.AddrPort) (changed bool) {
	last := s.basis
	s.basis = basis{node: in.Node, links: in.Links, clusterVersion: in.ClusterVersion, underlay: in.Plan.Underlay.Address}
	if s.basis == last && slices.Equal(servers, s.APIServers) || !s.known() {
		return false
	}
	if self, _ := in.Cluster.Self(); self.Name != "" {
		s.listed = self.Addresses
	}
	held := s.Held
	if s.heldFrom != in.Links {
		s.heldFrom = in.Links
		held = in.Links.Held()
	}
	// Node ports are served on those that are the Node's too. A cloud may list one that the host does not hold.
	isOther := func(addr netip.Addr) bool { return addr != s.basis.underlay && !slices.Contains(s.listed, addr) }
	s.Node = service.Node{
		Name:       name,
		Zone:       in.Node.Labels[corev1.LabelTopologyZone],
		Addresses:  slices.DeleteFunc(slices.Clone(held), isOther),
		Held:       held,
		APIServers: servers,
	}
	s.subnets = service.Subnets{Contain: in.Cluster.InSubnet, Version: in.ClusterVersion}
	return true
}
