package openflow

import (
	"fmt"
	"strconv"
	"strings"
)

func (n Names) actions(list []byte) (parts []string) {
	for kind, b := range elements(list) {
		text := ""
		switch kind {
		case actionOutput:
			text = "output:" + n.port(Port(be.Uint32(b[4:])))
		case actionSetField:
			if t, ok := setOperand(b); ok {
				text = "set_field:" + n.value(t) + "->" + n.field(t.field)
			}
		default:
			if subtype, body, ok := niciraParts(kind, b); ok {
				text = n.niciraAction(subtype, body)
			}
		}
		if text == "" {
			text = fmt.Sprintf("unknown(%x)", b)
		}
		parts = append(parts, text)
	}
	return parts
}

// niciraAction returns "" for an action that it cannot put into words exactly.
func (n Names) niciraAction(subtype uint16, b []byte) string {
	const longBody = 14 // that of an action of 24 bytes
	switch {
	case subtype == nxConjunction:
		clause, clauses, id := int(b[0])+1, b[1], be.Uint32(b[2:])
		return fmt.Sprintf("conjunction(%d,%d/%d)", id, clause, clauses)
	case subtype == nxResubmit && n.knows(secondVocabulary):
		return n.resubmit(b)
	case subtype == nxClear && n.knows(secondVocabulary):
		return "ct_clear"
	case subtype == nxClone && n.knows(secondVocabulary):
		const padding = 6
		return "clone(" + strings.Join(n.actions(b[padding:]), ",") + ")"
	case subtype == nxController && n.knows(secondVocabulary):
		if meter, ok := controllerMeter(b); ok {
			return fmt.Sprintf("controller(meter_id=%d)", meter)
		}
	case subtype == nxMultipath && n.knows(secondVocabulary):
		return n.multipath(b)
	case subtype == nxLearn && n.knows(secondVocabulary):
		return n.learn(b)
	case len(b) < longBody:
		return ""
	case subtype == nxMove:
		bits := int(be.Uint16(b))
		source := n.bitRange(Field(be.Uint32(b[6:])), int(be.Uint16(b[2:])), bits)
		destination := n.bitRange(Field(be.Uint32(b[10:])), int(be.Uint16(b[4:])), bits)
		return "move:" + source + "->" + destination
	case subtype == nxCheckLarger && n.knows(secondVocabulary):
		length, bit, register := be.Uint16(b), be.Uint16(b[2:]), Field(be.Uint32(b[4:]))
		return fmt.Sprintf("check_pkt_larger(%d)->%s[%d]", length, n.field(register), bit)
	case subtype == nxOutputReg:
		// Ten bits hold the offset, and six the width less one.
		span := int(be.Uint16(b))
		return "output:" + n.bitRange(Field(be.Uint32(b[2:])), span>>6, span&63+1)
	case subtype == nxConntrack:
		return n.conntrack(b)
	}
	return ""
}

func (n Names) resubmit(b []byte) string {
	port, table := be.Uint16(b), b[2]
	if port != samePort || table == noTable {
		return ""
	}
	return "resubmit(," + n.Table(Table(table)) + ")"
}

func (n Names) multipath(b []byte) string {
	const bodyLen = 22
	if len(b) < bodyLen {
		return ""
	}
	hashed := be.Uint16(b)
	basis := be.Uint16(b[2:])
	algorithm := be.Uint16(b[6:])
	count := int(be.Uint16(b[8:])) + 1
	argument := be.Uint32(b[10:])
	span := int(be.Uint16(b[16:]))
	if hashed != hashAddressesAndPorts || algorithm != 0 {
		return ""
	}
	register := n.bitRange(Field(be.Uint32(b[18:])), span>>6, span&63+1)
	return fmt.Sprintf("multipath(symmetric_l3l4+udp,%d,modulo_n,%d,%d,%s)", basis, count, argument, register)
}

func (n Names) conntrack(b []byte) string {
	flags := be.Uint16(b)
	zoneField := be.Uint32(b[2:])
	zone := be.Uint16(b[6:])
	table := b[8]
	helper := be.Uint16(b[12:])
	nested := b[14:]
	if flags&^ctCommit != 0 || zoneField != 0 || helper != 0 {
		return ""
	}
	var parts []string
	if flags == ctCommit {
		parts = append(parts, "commit")
	}
	if table != noTable {
		parts = append(parts, "table="+n.Table(Table(table)))
	}
	parts = append(parts, "zone="+strconv.Itoa(int(zone)))
	if nat, rest := leadingNAT(nested); nat != "" && n.knows(secondVocabulary) {
		parts = append(parts, nat)
		nested = rest
	}
	if others := n.actions(nested); len(others) > 0 {
		parts = append(parts, "exec("+strings.Join(others, ",")+")")
	}
	return "ct(" + strings.Join(parts, ",") + ")"
}

func (n Names) bitRange(f Field, offset, bits int) string {
	if offset == 0 && bits == f.size()*8 {
		return n.field(f) + "[]"
	}
	return fmt.Sprintf("%s[%d..%d]", n.field(f), offset, offset+bits-1)
}
