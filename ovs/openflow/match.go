package openflow

import (
	"cmp"
	"fmt"
	"slices"
)

// Match is a set of conditions on a packet. Two matches are equal under ==
// when they hold the same conditions, whatever order those were given in.
// The zero Match matches everything.
type Match struct {
	oxm string // entries in the order of rank
}

// Where returns the match that requires all of terms.
func Where(terms ...Term) Match {
	var sortSpace [8]Term
	sorted := append(sortSpace[:0], terms...)
	slices.SortFunc(sorted, func(a, b Term) int { return cmp.Compare(rank(uint32(a.field)), rank(uint32(b.field))) })
	b := make([]byte, 0, 128)
	for _, t := range sorted {
		if t.mask != [16]byte{} { // OVS leaves out a condition that is always true
			b = t.append(b)
		}
	}
	return Match{string(b)}
}

// rank orders OXM headers so that prerequisites come first, as OVS demands:
// the basic class, then the others, each by field number.
func rank(header uint32) uint64 {
	if header&0xffff0000 == classBasic {
		return uint64(header&0xffff) >> 9
	}
	return 1<<32 | uint64(header>>9)
}

// Get returns the match's condition on a field.
func (m Match) Get(f Field) (Term, bool) {
	for b := []byte(m.oxm); len(b) > 0; b = b[entryLen(b):] {
		if t, ok := parseTerm(b[:entryLen(b)]); ok && t.field == f {
			return t, true
		}
	}
	return Term{}, false
}

func entryLen(oxm []byte) int { return 4 + int(oxm[3]) }

const matchTypeOXM = 1

// append writes an ofp_match.
func (m Match) append(b []byte) []byte {
	start := len(b)
	b = be.AppendUint16(b, matchTypeOXM)
	b = be.AppendUint16(b, uint16(4+len(m.oxm)))
	return pad8(append(b, m.oxm...), start)
}

// parseMatch reads an ofp_match and returns what follows it. Unknown fields are
// kept, so that a flow of anyone's making can be deleted by its match.
func parseMatch(b []byte) (Match, []byte, error) {
	if len(b) < 4 {
		return Match{}, nil, fmt.Errorf("%w: match of %d bytes", errMalformed, len(b))
	}
	length := int(be.Uint16(b[2:]))
	padded := (length + 7) &^ 7
	if be.Uint16(b) != matchTypeOXM || length < 4 || padded > len(b) {
		return Match{}, nil, fmt.Errorf("%w: match of type %d claims %d of %d bytes", errMalformed, be.Uint16(b), length, len(b))
	}
	entries := make([][]byte, 0, 8)
	for oxm := b[4:length]; len(oxm) > 0; oxm = oxm[entryLen(oxm):] {
		if len(oxm) < 4 || entryLen(oxm) > len(oxm) {
			return Match{}, nil, fmt.Errorf("%w: match field is cut short", errMalformed)
		}
		entries = append(entries, oxm[:entryLen(oxm)])
	}
	slices.SortStableFunc(entries, func(a, b []byte) int { return cmp.Compare(rank(be.Uint32(a)), rank(be.Uint32(b))) })
	sorted := make([]byte, 0, 128)
	for _, entry := range entries {
		sorted = append(sorted, entry...)
	}
	return Match{string(sorted)}, b[padded:], nil
}
