package openflow

import "net/netip"

const ctCommit = 1

// Track looks the packet up in a conntrack zone and continues in a table.
func Track(zone Zone, next Table) Action { return conntrack(0, zone, next, nil) }

// Observe shows the packet to a conntrack zone, which updates the entry that it may have for it.
func Observe(zone Zone) Action { return conntrack(0, zone, noTable, nil) }

// TrackNAT is Track, and translates the packet as its connection was when it was committed.
func TrackNAT(zone Zone, next Table) Action {
	return conntrack(0, zone, next, []Action{nat(0, netip.AddrPort{})})
}

// Commit records the packet's connection in a conntrack zone. The actions may begin with SourceNAT or
// DestinationNAT, and may set CTMark.
func Commit(zone Zone, actions ...Action) Action { return conntrack(ctCommit, zone, noTable, actions) }

// CommitThen is Commit, and continues in a table, which sees the packet as it has been translated.
func CommitThen(zone Zone, next Table, actions ...Action) Action {
	return conntrack(ctCommit, zone, next, actions)
}

// ClearConntrack makes the packet forget its connection, as if it had not been tracked.
func ClearConntrack() Action { return Action{finish(beginNicira(nxClear))} }

func conntrack(flags uint16, zone Zone, next Table, nested []Action) Action {
	b := be.AppendUint16(beginNicira(nxConntrack), flags)
	b = be.AppendUint32(b, 0) // the zone is immediate
	b = be.AppendUint16(b, uint16(zone))
	b = append(b, byte(next), 0, 0, 0) // with its padding
	b = be.AppendUint16(b, 0)          // no helper, such as FTP's
	for _, a := range nested {
		b = append(b, a.wire...)
	}
	return Action{finish(b)}
}

// The flags of a nat action, and the bits that say which parts of a range follow them.
const (
	natSource      = 1
	natDestination = 2

	natHasIPv4 = 1
	natHasIPv6 = 4
	natHasPort = 16
)

// SourceNAT gives a new connection another source address, and another port if its own is taken.
// With the zero address, only the port can change.
func SourceNAT(addr netip.Addr) Action { return nat(natSource, netip.AddrPortFrom(addr, 0)) }

// DestinationNAT gives a new connection another destination.
func DestinationNAT(to netip.AddrPort) Action { return nat(natDestination, to) }

func nat(flags uint16, to netip.AddrPort) Action {
	var present uint16
	switch {
	case to.Addr().Is4():
		present = natHasIPv4
	case to.Addr().Is6():
		present = natHasIPv6
	}
	if to.Port() != 0 {
		present |= natHasPort
	}
	b := be.AppendUint16(beginNicira(nxNAT), 0) // padding
	b = be.AppendUint16(b, flags)
	b = be.AppendUint16(b, present)
	b = append(b, to.Addr().AsSlice()...)
	if to.Port() != 0 {
		b = be.AppendUint16(b, to.Port())
	}
	return Action{finish(b)}
}

// parseNAT reads the body of a nat action. It returns false for one that nat would not write.
func parseNAT(body []byte) (flags uint16, to netip.AddrPort, ok bool) {
	flags = be.Uint16(body[2:])
	present := be.Uint16(body[4:])
	rest := body[6:]
	addrLen, known := map[uint16]int{0: 0, natHasIPv4: 4, natHasIPv6: 16}[present&^natHasPort]
	portLen := 0
	if present&natHasPort != 0 {
		portLen = 2
	}
	if !known || flags > natDestination || len(rest) < addrLen+portLen {
		return 0, netip.AddrPort{}, false
	}
	addr, _ := netip.AddrFromSlice(rest[:addrLen])
	port := bigEndian(rest[addrLen : addrLen+portLen])
	return flags, netip.AddrPortFrom(addr, uint16(port)), addr.IsValid() || port == 0
}

// leadingNAT puts the first of a list of actions into words if it is a nat, and returns the others.
func leadingNAT(list []byte) (text string, rest []byte) {
	for kind, action := range elements(list) {
		subtype, body, ok := niciraParts(kind, action)
		if ok && subtype == nxNAT {
			return natText(body), list[len(action):]
		}
		break
	}
	return "", list
}

// natText returns "" for an action that it cannot put into words exactly.
func natText(body []byte) string {
	flags, to, ok := parseNAT(body)
	end := "src"
	if flags == natDestination {
		end = "dst"
	}
	switch {
	case !ok:
		return ""
	case flags == 0:
		return "nat"
	case !to.Addr().IsValid():
		return "nat(" + end + ")"
	case to.Port() == 0:
		return "nat(" + end + "=" + to.Addr().String() + ")"
	}
	return "nat(" + end + "=" + to.String() + ")"
}
