package openflow

import "iter"

// Action is one thing that a flow does to a packet.
type Action struct {
	wire string
}

// Action types, Nicira subtypes and instruction types.
const (
	actionOutput   = 0
	actionSetField = 25
	actionVendor   = 0xffff

	nxMove        = 6
	nxMultipath   = 10
	nxResubmit    = 14
	nxOutputReg   = 15
	nxLearn       = 16
	nxConjunction = 34
	nxConntrack   = 35
	nxNAT         = 36
	nxController  = 37
	nxClone       = 42
	nxClear       = 43
	nxCheckLarger = 49

	instructionGoto  = 1
	instructionApply = 4
	instructionMeter = 6

	applyHeaderLen = 8

	noTable = 255
	// hashAddressesAndPorts is the set of fields that OVS calls symmetric_l3l4+udp.
	hashAddressesAndPorts = 3
	// samePort leaves in_port as it is in a resubmit.
	samePort = 0xfff8
)

// Output sends the packet out of a port.
func Output(port Port) Action {
	b := begin(make([]byte, 0, 16), actionOutput)
	b = be.AppendUint32(b, uint32(port))
	b = be.AppendUint16(b, 0) // how much of the packet a controller would get
	return Action{finish(b)}
}

// OutputTo sends the packet out of the port whose number a register holds.
func OutputTo(register Field) Action {
	const wholePacket = 0xffff
	b := beginNicira(nxOutputReg)
	b = be.AppendUint16(b, uint16(register.size()*8-1)) // the offset 0, and the width less one
	b = be.AppendUint32(b, uint32(register))
	b = be.AppendUint16(b, wholePacket)
	return Action{finish(b)}
}

// Set writes a value into a field.
func Set(t Term) Action {
	b := begin(make([]byte, 0, 48), actionSetField)
	return Action{finish(t.append(b))}
}

// Move copies one field into another of the same size.
func Move(from, to Field) Action { return MoveBits(from, 0, from.size()*8, to) }

// MoveBits copies some bits of a field, from the given one up, into the lowest bits of another.
func MoveBits(from Field, first, count int, to Field) Action {
	b := be.AppendUint16(beginNicira(nxMove), uint16(count))
	b = be.AppendUint16(b, uint16(first))
	b = be.AppendUint16(b, 0) // the offset in to
	b = be.AppendUint32(b, from.inAction())
	b = be.AppendUint32(b, to.inAction())
	return Action{finish(b)}
}

// Multipath writes a number below count into a register. It follows from a hash of the packet's addresses and ports.
func Multipath(count uint16, register Field) Action {
	b := be.AppendUint16(beginNicira(nxMultipath), hashAddressesAndPorts)
	b = be.AppendUint32(b, 0) // the hash's basis, and padding
	b = be.AppendUint16(b, 0) // the algorithm modulo_n
	b = be.AppendUint16(b, count-1)
	b = append(b, 0, 0, 0, 0, 0, 0)                     // the algorithm's argument, and padding
	b = be.AppendUint16(b, uint16(register.size()*8-1)) // the offset 0, and the width less one
	b = be.AppendUint32(b, register.inAction())
	return Action{finish(b)}
}

// Conjunction makes a flow one alternative of a clause, counted from 1. A packet
// that fits every clause is looked up again with ConjID set to id.
func Conjunction(id uint32, clause, clauses uint8) Action {
	b := beginNicira(nxConjunction)
	b = append(b, clause-1, clauses)
	b = be.AppendUint32(b, id)
	return Action{finish(b)}
}

// Resubmit looks the packet up in a table, which may be the present one or an earlier one.
func Resubmit(table Table) Action {
	b := be.AppendUint16(beginNicira(nxResubmit), samePort)
	return Action{finish(append(b, byte(table)))}
}

// Clone applies actions, and then undoes what they have written into fields. It does not shield the packet
// from a meter that a Resubmit leads to.
func Clone(actions ...Action) Action {
	b := pad8(beginNicira(nxClone), 0)
	for _, a := range actions {
		b = append(b, a.wire...)
	}
	return Action{finish(b)}
}

// CheckLarger sets the lowest bit of a register if the frame is longer than so many bytes, and otherwise clears it.
func CheckLarger(length uint16, register Field) Action {
	const padding = 6 // the action has 24 bytes
	b := be.AppendUint16(beginNicira(nxCheckLarger), length)
	b = be.AppendUint16(b, 0) // the bit's offset
	b = be.AppendUint32(b, register.inAction())
	return Action{finish(append(b, make([]byte, padding)...))}
}

// Instructions is all that a flow does. The zero value drops the packet.
type Instructions struct {
	wire string
}

// Do returns the instructions that apply actions in order.
func Do(actions ...Action) Instructions {
	if len(actions) == 0 {
		return Instructions{} // as OVS reports an empty list
	}
	b := begin(make([]byte, 0, 128), instructionApply)
	b = be.AppendUint32(b, 0) // padding
	for _, a := range actions {
		b = append(b, a.wire...)
	}
	return Instructions{finish(b)}
}

// Goto returns the instructions that only pass the packet to a later table.
func Goto(next Table) Instructions { return Instructions{}.Goto(next) }

// Goto returns in, followed by a step to a later table.
func (in Instructions) Goto(next Table) Instructions {
	return Instructions{in.wire + string([]byte{0, instructionGoto, 0, 8, byte(next), 0, 0, 0})}
}

// Sets returns the value that the instructions write into a field.
func (in Instructions) Sets(f Field) (Term, bool) {
	for kind, action := range in.actions {
		if kind != actionSetField {
			continue
		}
		if t, ok := setOperand(action); ok && t.field == f {
			return t, true
		}
	}
	return Term{}, false
}

// Conjunctions returns the id of each conjunction that the instructions make a flow part of.
func (in Instructions) Conjunctions() (ids []uint32) {
	const clauseBytes = 2 // the clause's number and the count of clauses come before the id
	for kind, action := range in.actions {
		if subtype, body, ok := niciraParts(kind, action); ok && subtype == nxConjunction {
			ids = append(ids, be.Uint32(body[clauseBytes:]))
		}
	}
	return ids
}

// ChecksLarger returns the length of the instructions' CheckLarger, if they have one.
func (in Instructions) ChecksLarger() (length uint16, ok bool) {
	for kind, action := range in.actions {
		if subtype, body, ok := niciraParts(kind, action); ok && subtype == nxCheckLarger {
			return be.Uint16(body), true
		}
	}
	return 0, false
}

// actions yields the type and the encoding of each action that the instructions apply.
func (in Instructions) actions(yield func(uint16, []byte) bool) {
	for kind, instruction := range elements([]byte(in.wire)) {
		if kind != instructionApply {
			continue
		}
		for kind, action := range elements(instruction[applyHeaderLen:]) {
			if !yield(kind, action) {
				return
			}
		}
	}
}

// niciraParts splits one of OVS's own actions. Its body has at least six bytes.
func niciraParts(kind uint16, action []byte) (subtype uint16, body []byte, ok bool) {
	const vendorAt, subtypeAt, bodyAt, shortest = 4, 8, 10, 16
	if kind != actionVendor || len(action) < shortest || be.Uint32(action[vendorAt:]) != vendorNicira {
		return 0, nil, false
	}
	return be.Uint16(action[subtypeAt:]), action[bodyAt:], true
}

func setOperand(action []byte) (Term, bool) {
	oxm := action[4:]
	if entryLen(oxm) > len(oxm) {
		return Term{}, false
	}
	return parseTerm(oxm[:entryLen(oxm)])
}

// elements walks a list of actions or instructions, yielding each one's type
// and whole encoding, of 8 bytes or more. It stops at a malformed element.
func elements(b []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(b) >= 8 {
			length := int(be.Uint16(b[2:]))
			if length < 8 || length > len(b) || !yield(be.Uint16(b), b[:length]) {
				return
			}
			b = b[length:]
		}
	}
}

// begin starts an action or instruction in an empty buffer; finish completes it.
func begin(b []byte, kind uint16) []byte { return append(be.AppendUint16(b, kind), 0, 0) }

func beginNicira(subtype uint16) []byte {
	b := begin(make([]byte, 0, 48), actionVendor)
	b = be.AppendUint32(b, vendorNicira)
	return be.AppendUint16(b, subtype)
}

func finish(b []byte) string {
	b = pad8(b, 0)
	be.PutUint16(b[2:], uint16(len(b)))
	return string(b)
}
