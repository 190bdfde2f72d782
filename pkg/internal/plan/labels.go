package plan

import (
	"net/netip"
	"strings"
)

// The bridge's external_ids, from which an agent recalls its node while the
// cluster is out of reach. Later releases read them.
const (
	labelAddress = "plait-address"
	labelSubnets = "plait-subnets"
)

// Labels returns what the bridge must remember of the plan.
func (p Plan) Labels() map[string]string {
	subnets := make([]string, len(p.Subnets))
	for i, subnet := range p.Subnets {
		subnets[i] = subnet.String()
	}
	return map[string]string{labelAddress: p.Underlay.Address.String(), labelSubnets: strings.Join(subnets, ",")}
}

// RecallSubnets returns those of the last plan that the bridge had, if it had one.
func RecallSubnets(labels map[string]string) []netip.Prefix {
	_, subnets, _ := recall(labels)
	return subnets
}

// recall reads what Labels wrote.
func recall(labels map[string]string) (address netip.Addr, subnets []netip.Prefix, ok bool) {
	const families = 2
	address, err := netip.ParseAddr(labels[labelAddress])
	if err != nil {
		return netip.Addr{}, nil, false
	}
	for text := range strings.SplitSeq(labels[labelSubnets], ",") {
		subnet, err := netip.ParsePrefix(text)
		if err != nil {
			return netip.Addr{}, nil, false
		}
		subnets = append(subnets, subnet)
	}
	return address, subnets, len(subnets) <= families
}
