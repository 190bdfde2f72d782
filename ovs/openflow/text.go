package openflow

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Names gives ports and tables their names in text. Those it lacks are written as numbers.
type Names struct {
	Ports  map[Port]string
	Tables map[Table]string

	// vocabulary is 0 for the newest.
	vocabulary int
}

// knows reports whether the text may use what a vocabulary has brought.
func (n Names) knows(vocabulary int) bool { return n.vocabulary == 0 || n.vocabulary >= vocabulary }

// secondVocabulary adds meters, resubmit, multipath, learn, nat, ct_clear, clone, controller,
// check_pkt_larger, nw_frag=no, nw_frag=yes and secondFields.
const secondVocabulary = 2

var secondFields = []Field{
	Reg3, Reg4, Reg5, Reg6, Reg7, Reg8, Reg9, Reg10, Reg11, Reg12, Reg13, Reg14, Reg15, Metadata, TCPSrc, UDPSrc, SCTPSrc,
	fields[TCPSrc].legacy, fields[UDPSrc].legacy, fields[EthType].legacy, fields[IPv6Src].legacy,
}

func (n Names) knowsField(f Field) bool {
	return n.knows(secondVocabulary) || !slices.Contains(secondFields, f)
}

func (n Names) field(f Field) string {
	if !n.knowsField(f) {
		return f.number()
	}
	return f.String()
}

// String returns the flow in the syntax of ovs-ofctl add-flow.
func (f Flow) String() string { return f.Text(0) }

// Text is String as an earlier release would write it, with what that could not name in hexadecimal.
// Vocabularies are numbered from 1, and each release that names more has the next. 0 is the newest.
func (f Flow) Text(vocabulary int) string {
	names := Names{vocabulary: vocabulary}
	s := fmt.Sprintf("cookie=%#x,table=%d,priority=%d", uint64(f.Cookie), f.Table, f.Priority)
	if f.IdleTimeout != 0 || f.HardTimeout != 0 {
		s += fmt.Sprintf(",idle_timeout=%d,hard_timeout=%d", f.IdleTimeout, f.HardTimeout)
	}
	if f.Match != (Match{}) {
		s += "," + names.Match(f.Match)
	}
	return s + " actions=" + names.Instructions(f.Instructions)
}

var ethTypeNames = map[uint64]string{EthTypeIPv4: "ip", EthTypeARP: "arp", EthTypeIPv6: "ipv6"}

// Match returns a match as text. Fields this package cannot name appear in hexadecimal.
func (n Names) Match(m Match) string {
	var parts []string
	for b := []byte(m.oxm); len(b) > 0; b = b[entryLen(b):] {
		entry := b[:entryLen(b)]
		switch t, ok := parseTerm(entry); {
		case !ok:
			parts = append(parts, fmt.Sprintf("unknown(%x)", entry))
		case t.field == EthType && ethTypeNames[t.Uint()] != "":
			parts = append(parts, ethTypeNames[t.Uint()])
		default:
			parts = append(parts, n.field(t.field)+"="+n.value(t))
		}
	}
	return strings.Join(parts, ",")
}

func (n Names) value(t Term) string {
	value, mask := t.value[:t.field.size()], t.mask[:t.field.size()]
	format := hexadecimal
	switch fields[t.field].notation {
	case asPort:
		return n.port(Port(t.Uint()))
	case asCTState:
		return ctStateText(t.Uint(), bigEndian(mask))
	case asFragment:
		if t == LaterFragment() {
			return "later"
		}
		if t == NoFragment() && n.knows(secondVocabulary) {
			return "no"
		}
		if t == AnyFragment() && n.knows(secondVocabulary) {
			return "yes"
		}
		return fmt.Sprintf("unknown(%x/%x)", value, mask)
	case asDecimal:
		if t.exact() && n.knowsField(t.field) {
			return strconv.FormatUint(t.Uint(), 10)
		}
	case asMAC:
		format = func(b []byte) string { return net.HardwareAddr(b).String() }
	case asAddress:
		if prefix, ok := t.Prefix(); ok && !t.exact() {
			return prefix.String()
		}
		format = addressText
	case asHex:
	}
	if t.exact() {
		return format(value)
	}
	return format(value) + "/" + format(mask)
}

func addressText(b []byte) string {
	addr, _ := netip.AddrFromSlice(b)
	return addr.String()
}

func hexadecimal(b []byte) string {
	if len(b) > 8 {
		return fmt.Sprintf("%#x", b)
	}
	return "0x" + strconv.FormatUint(bigEndian(b), 16)
}

func ctStateText(value, mask uint64) (s string) {
	for i, name := range []string{"new", "est", "rel", "rpl", "inv", "trk", "snat", "dnat"} {
		switch bit := uint64(1) << i; {
		case value&bit != 0:
			s += "+" + name
		case mask&bit != 0:
			s += "-" + name
		}
	}
	return s
}

var reservedPorts = map[Port]string{
	PortIngress: "IN_PORT",
	0xfffffffa:  "NORMAL",
	0xfffffffb:  "FLOOD",
	0xfffffffc:  "ALL",
	0xfffffffd:  "CONTROLLER",
	PortLocal:   "LOCAL",
}

func (n Names) port(p Port) string {
	if name, ok := reservedPorts[p]; ok {
		return name
	}
	if name, ok := n.Ports[p]; ok {
		return name
	}
	return strconv.FormatUint(uint64(p), 10)
}

// Table returns a table's name, or else its number.
func (n Names) Table(t Table) string {
	if name, ok := n.Tables[t]; ok {
		return name
	}
	return strconv.Itoa(int(t))
}

// Instructions returns instructions as text. Those this package cannot name appear in hexadecimal.
func (n Names) Instructions(in Instructions) string {
	var parts []string
	for kind, b := range elements([]byte(in.wire)) {
		switch {
		case kind == instructionGoto:
			parts = append(parts, "goto_table:"+n.Table(Table(b[4])))
		case kind == instructionMeter && n.knows(secondVocabulary):
			parts = append(parts, fmt.Sprintf("meter:%d", be.Uint32(b[4:])))
		case kind == instructionApply:
			parts = append(parts, n.actions(b[applyHeaderLen:])...)
		default:
			parts = append(parts, fmt.Sprintf("unknown(%x)", b))
		}
	}
	if len(parts) == 0 {
		return "drop"
	}
	return strings.Join(parts, ",")
}
