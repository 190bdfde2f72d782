package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// The switch can neither fragment a packet nor answer that it is too big. It hands such
// packets to the host, which does both if its route to the destination has the same MTU.

// The values of regSize.
const (
	sizeUnchecked = 0
	sizeChecked   = 2
	// sizeTooBig is sizeChecked with the bit that the check sets.
	sizeTooBig = 3
)

const ethernetHeader = 14

// TooBigMAC returns the address from which the host gets those packets.
func TooBigMAC() of.MAC { return of.MAC{0x0e, 0x00, 0, 0, 0, 3} }

// SizeLimit is for a peer's subnet, or a local pod's address, that takes smaller packets than some pod here can send.
type SizeLimit struct {
	Destination netip.Prefix
	MTU         int
	// Userspace is true on that datapath.
	Userspace bool
}

// Flows returns those that hand larger packets to the host.
func (l SizeLimit) Flows() []of.Flow {
	f := familyOf(l.Destination.Addr())
	r := &rules{cookie: cookie(KindSizeLimit, addressID(l.Destination.Addr()))}
	unchecked := []of.Term{f.packets(), f.dst.Prefix(l.Destination), regSize.Is(sizeUnchecked)}
	r.add(tableOutput, prioritySize, of.Where(unchecked...), of.Do(
		of.Set(regSize.Is(sizeChecked)),
		of.CheckLarger(uint16(l.MTU+ethernetHeader), regSize),
		of.Resubmit(tableOutput),
	))
	// This datapath would judge each fragment alone, and the host needs them all.
	if l.Userspace {
		fragments := of.Where(append(unchecked, from(sidePod), of.AnyFragment())...)
		r.add(tableOutput, priorityTooBig, fragments, of.Do(of.Set(regSize.Is(sizeTooBig)), of.Resubmit(tableOutput)))
	}
	return r.flows
}

// SizeLimitOf recovers a limit's Destination and MTU from the flow that checks sizes.
func SizeLimitOf(f of.Flow) (SizeLimit, bool) {
	if KindOf(f.Cookie) != KindSizeLimit {
		return SizeLimit{}, false
	}
	length, checks := f.Instructions.ChecksLarger()
	limit := SizeLimit{MTU: int(length) - ethernetHeader}
	for _, fam := range families {
		if t, ok := f.Match.Get(fam.dst); ok {
			limit.Destination, _ = t.Prefix()
		}
	}
	return limit, checks && limit.Destination.IsValid()
}

// tooBig delivers those packets to the gateway.
func (n Node) tooBig(r *rules) {
	r.add(tableOutput, priorityTooBig, of.Where(regSize.Is(sizeTooBig)), of.Do(
		of.Set(of.EthSrc.MAC(TooBigMAC())),
		of.Set(of.EthDst.MAC(GatewayMAC())),
		of.Output(n.GatewayPort),
	))
}
