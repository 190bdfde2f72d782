package openflow

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
)

// Term is a field with a value: one condition of a match, or the operand of Set.
type Term struct {
	field       Field
	value, mask [16]byte
}

var allOnes = [16]byte{255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255}

// Is pairs a numeric field with an exact value.
func (f Field) Is(value uint64) Term { return f.Masked(value, ^uint64(0)) }

// Masked pairs a numeric field with a value for the bits that are set in mask.
func (f Field) Masked(value, mask uint64) Term {
	var v, m [16]byte
	binary.BigEndian.PutUint64(v[8:], value)
	binary.BigEndian.PutUint64(m[8:], mask)
	return f.term(v[16-f.size():], m[16-f.size():])
}

// MAC pairs an Ethernet address field with a value.
func (f Field) MAC(mac MAC) Term { return f.term(mac[:], allOnes[:6]) }

// Addr pairs an IP address field with an address of the field's family.
func (f Field) Addr(addr netip.Addr) Term { return f.Prefix(netip.PrefixFrom(addr, addr.BitLen())) }

// Prefix pairs an IP address field with a prefix of the field's family.
func (f Field) Prefix(prefix netip.Prefix) Term {
	var mask [16]byte
	whole := copy(mask[:], allOnes[:prefix.Bits()/8])
	if rest := prefix.Bits() % 8; rest != 0 {
		mask[whole] = 0xff << (8 - rest)
	}
	addr := prefix.Addr().As16()
	size := prefix.Addr().BitLen() / 8
	return f.term(addr[16-size:], mask[:size])
}

func (f Field) term(value, mask []byte) Term {
	if len(value) != f.size() {
		panic(fmt.Sprintf("openflow: %d-byte value for %s", len(value), f))
	}
	t := Term{field: f}
	for i := range value {
		t.value[i] = value[i] & mask[i]
		t.mask[i] = mask[i]
	}
	return t
}

// Uint returns the value of a numeric term.
func (t Term) Uint() uint64 { return bigEndian(t.value[:t.field.size()]) }

// Prefix returns the value of an address term, or false if its mask is not a prefix.
func (t Term) Prefix() (netip.Prefix, bool) {
	n := t.field.size()
	addr, ok := netip.AddrFromSlice(t.value[:n])
	ones, bits := net.IPMask(t.mask[:n]).Size()
	return netip.PrefixFrom(addr, ones), ok && bits != 0
}

func (t Term) exact() bool {
	n := t.field.size()
	return string(t.mask[:n]) == string(allOnes[:n])
}

// append writes the term as an OXM entry.
func (t Term) append(b []byte) []byte {
	n := t.field.size()
	exact := t.exact()
	header := uint32(t.field)
	if !exact {
		header += hasMask + uint32(n)
	}
	if t.field >= classExperimenter {
		const vendorLen = 4
		b = be.AppendUint32(b, header+vendorLen)
		b = be.AppendUint32(b, vendorONF)
	} else {
		b = be.AppendUint32(b, header)
	}
	b = append(b, t.value[:n]...)
	if !exact {
		b = append(b, t.mask[:n]...)
	}
	return b
}

// parseTerm reads one whole OXM entry. It reports false for an entry that a
// Term cannot hold: an oversized field, or another vendor's.
func parseTerm(entry []byte) (Term, bool) {
	header, body := be.Uint32(entry), entry[4:]
	if header >= classExperimenter {
		if len(body) < 4 || be.Uint32(body) != vendorONF {
			return Term{}, false
		}
		body = body[4:]
	}
	n := len(body)
	if header&hasMask != 0 {
		n /= 2
	}
	if n == 0 || n > 16 {
		return Term{}, false
	}
	mask := allOnes[:n]
	if header&hasMask != 0 {
		mask = body[n : 2*n]
	}
	const maskAndSize = 0x1ff
	field := Field(header&^maskAndSize) | Field(n)
	return field.term(body[:n], mask), true
}

func bigEndian(b []byte) (n uint64) {
	for _, c := range b {
		n = n<<8 | uint64(c)
	}
	return n
}
