package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// Copy is what the switch says of a packet that it has copied to the agent.
type Copy struct {
	Topic Topic
	Meter of.MeterID
	// Reason is why it is dropped, or would be. It is 0 for TopicConnection.
	Reason Drop
	// Port is the one that it came by. SharedPort is true for the gateway and the wires.
	Port       of.Port
	SharedPort bool
	// Tunnelled is true if it is for a peer's subnet.
	Tunnelled bool
	// Frontend is what its sender has called, if the switch has translated that.
	Frontend netip.AddrPort
	// Met has, for each direction, the rules that it has matched so far.
	Met [2]MetRules
}

// MetRules is the rule that a packet has matched in each tier. Each is zero if there is none.
type MetRules struct {
	Admin TierRule
	// NetworkPolicy is the ID of a Rule.
	NetworkPolicy uint32
	Baseline      TierRule
}

// metRules takes a function that reads a packet's registers.
func metRules(d Direction, read func(of.Field) uint64) MetRules {
	met := MetRules{NetworkPolicy: uint32(read(d.ruleRegister()))}
	ruleOf := func(tier Tier) TierRule {
		rule := TierRuleWithID(uint32(read(tierLayouts[d][tier].rule)))
		if rule.Number == 0 {
			return TierRule{} // the tier's default has passed it
		}
		return rule
	}
	if passedGate := read(tierLayouts[d][Admin].rule) != 0; passedGate {
		met.Admin = ruleOf(Admin)
		met.Baseline = ruleOf(Baseline)
	}
	return met
}

// CopyOf reads a packet's metadata. It returns false for one that no flow of Copies has sent.
func CopyOf(p of.PacketIn) (Copy, bool) {
	number := func(f of.Field) uint64 {
		term, _ := p.Metadata.Get(f) // OVS leaves out a field that is zero
		return term.Uint()
	}
	meter := of.MeterID(p.Cookie)
	topic, known := TopicOf(meter)
	if !known || KindOf(p.Cookie) != KindCopy {
		return Copy{}, false
	}
	c := Copy{
		Topic:      topic,
		Meter:      meter,
		Port:       of.Port(number(of.InPort)),
		SharedPort: side(number(regFrom)) != sidePod,
		Tunnelled:  side(number(regTo)).isWire(),
	}
	for _, d := range directions {
		c.Met[d] = metRules(d, number)
	}
	if topic != TopicConnection {
		c.Reason = Drop(number(regReason))
	}
	if number(of.CTState)&(of.CTDestinationNAT|of.CTReply) != of.CTDestinationNAT {
		return c, true
	}
	for _, field := range []of.Field{of.CTIPv4Dst, of.CTIPv6Dst} {
		if term, ok := p.Metadata.Get(field); ok {
			host, _ := term.Prefix()
			c.Frontend = netip.AddrPortFrom(host.Addr(), uint16(number(of.CTPortDst)))
		}
	}
	return c, true
}
