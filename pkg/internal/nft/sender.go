package nft

import (
	"bytes"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
)

// Sender is the incoming link and the source address of some packets, which another program's rules may match.
type Sender struct {
	Link    string
	Address netip.Addr
}

// isMatchedBy reports whether a rule compares the incoming link or the source address, and the sender's fits.
func (s Sender) isMatchedBy(rule *nftables.Rule) bool {
	// register is what the kernel's register would hold for a packet of the sender, or nil if that is not known.
	var register []byte
	for _, e := range rule.Exprs {
		switch e := e.(type) {
		case *expr.Meta:
			register = s.loadMeta(e)
		case *expr.Payload:
			register = s.loadPayload(e)
		case *expr.Bitwise:
			for i := range min(len(register), len(e.Mask)) {
				register[i] &= e.Mask[i]
			}
		case *expr.Cmp:
			isEqual := len(register) > 0 && bytes.HasPrefix(register, e.Data)
			if e.Op == Is && isEqual {
				return true
			}
		default:
			register = nil
		}
	}
	return false
}

// loadMeta returns the name or index of the sender's link if the expression reads that, or else nil.
func (s Sender) loadMeta(e *expr.Meta) []byte {
	switch e.Key {
	case expr.MetaKeyIIFNAME:
		return linkName(s.Link)
	case expr.MetaKeyIIF:
		link, err := netlink.LinkByName(s.Link)
		if err != nil {
			return nil
		}
		return hostOrder(uint32(link.Attrs().Index))
	}
	return nil
}

// loadPayload returns the sender's address if the expression reads that, or else nil.
func (s Sender) loadPayload(e *expr.Payload) []byte {
	sourceOffset := Source.offset(FamilyOf(s.Address))
	if e.Base == expr.PayloadBaseNetworkHeader && e.Offset == sourceOffset {
		return s.Address.AsSlice()
	}
	return nil
}

// isAmong reports whether the elements of a set hold the sender's link, or its address in a range.
func (s Sender) isAmong(elements []nftables.SetElement) bool {
	name := linkName(s.Link)
	hasRanges := false
	for _, e := range elements {
		if bytes.Contains(e.Key, name) {
			return true
		}
		if e.IntervalEnd {
			hasRanges = true
		}
	}
	return hasRanges && inRanges(elements, s.Address.AsSlice())
}

// inRanges reports whether an address lies in one of a set's ranges. Each element is the start
// or the end of a range, so that is the case if the closest one at or below the address is a start.
func inRanges(elements []nftables.SetElement, address []byte) bool {
	var closest nftables.SetElement
	for _, e := range elements {
		if len(e.Key) != len(address) || bytes.Compare(e.Key, address) > 0 {
			continue
		}
		order := bytes.Compare(e.Key, closest.Key)
		isCloser := order > 0
		// Where one range ends and the next starts, the start counts.
		startsAtSameKey := order == 0 && !e.IntervalEnd
		if isCloser || startsAtSameKey {
			closest = e
		}
	}
	return closest.Key != nil && !closest.IntervalEnd
}
