package vswitchd

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/conntrack"
)

// DeleteConnections deletes the TCP, UDP and SCTP connections that match from a conntrack zone of
// the userspace datapath. It names each one in full, which spares it the faults of a flush by address.
func (c Control) DeleteConnections(
	ctx context.Context, bridge *openflow.Conn, zone openflow.Zone, matches func(conntrack.Entry) bool,
) error {
	var doomed []openflow.Connection
	collect := func(entry conntrack.Entry) {
		if slices.Contains(protocolsWithPorts, entry.Protocol) && matches(entry) {
			doomed = append(doomed, openflow.Connection{
				Protocol:    entry.Protocol,
				Source:      entry.Original.Source,
				Destination: entry.Original.Destination,
			})
		}
	}
	if err := c.dumpConnections(ctx, collect, fmt.Sprint("zone=", zone)); err != nil {
		return err
	}
	return bridge.ForgetConnections(ctx, zone, doomed)
}

var protocolsWithPorts = []uint8{unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_SCTP}

func (c Control) dumpConnections(ctx context.Context, visit func(conntrack.Entry), options ...string) error {
	visitLine := func(line string) {
		if entry, ok := parseConnection(line); ok {
			visit(entry)
		}
	}
	return c.runLines(ctx, visitLine, "dpctl/dump-conntrack", append([]string{userspaceDatapath}, options...)...)
}

// protocolNumbers has the protocols that the dump names. It gives the number of any other.
var protocolNumbers = map[string]uint8{
	"tcp":     unix.IPPROTO_TCP,
	"udp":     unix.IPPROTO_UDP,
	"sctp":    unix.IPPROTO_SCTP,
	"icmp":    unix.IPPROTO_ICMP,
	"icmpv6":  unix.IPPROTO_ICMPV6,
	"udplite": unix.IPPROTO_UDPLITE,
	"dccp":    unix.IPPROTO_DCCP,
	"igmp":    unix.IPPROTO_IGMP,
}

func parseProtocol(text string) uint8 {
	if number, named := protocolNumbers[text]; named {
		return number
	}
	number, _ := strconv.ParseUint(text, 10, 8)
	return uint8(number)
}

// parseConnection reads a line such as "udp,orig=(src=A,dst=B,sport=1,dport=2),reply=(...),zone=1".
// The dump does not say whether a connection has been answered, but for the state of TCP.
func parseConnection(line string) (entry conntrack.Entry, ok bool) {
	protocol, rest, _ := strings.Cut(line, ",orig=(")
	original, rest, _ := strings.Cut(rest, "),reply=(")
	reply, rest, _ := strings.Cut(rest, ")")
	entry = conntrack.Entry{
		Protocol: parseProtocol(protocol),
		Original: parseTuple(original),
		Reply:    parseTuple(reply),
		Answered: true,
	}
	for field := range strings.SplitSeq(rest, ",") {
		switch name, value, _ := strings.Cut(field, "="); name {
		case "zone":
			zone, _ := strconv.ParseUint(value, 10, 16)
			entry.Zone = uint16(zone)
		case "mark":
			mark, _ := strconv.ParseUint(value, 10, 32)
			entry.Mark = uint32(mark)
		case "protoinfo":
			// This is the state of the end that is further on, so one end's close is enough for TIME_WAIT.
			entry.Answered = value != "(state=SYN_SENT)"
			entry.Closed = value == "(state=TIME_WAIT)" || value == "(state=CLOSED)"
		}
	}
	return entry, entry.Protocol != 0 && isWhole(entry.Original) && isWhole(entry.Reply)
}

func isWhole(t conntrack.Tuple) bool { return t.Source.IsValid() && t.Destination.IsValid() }

func parseTuple(text string) conntrack.Tuple {
	var source, destination netip.Addr
	var sourcePort, destinationPort uint64
	for field := range strings.SplitSeq(text, ",") {
		switch name, value, _ := strings.Cut(field, "="); name {
		case "src":
			source, _ = netip.ParseAddr(value)
		case "dst":
			destination, _ = netip.ParseAddr(value)
		case "sport":
			sourcePort, _ = strconv.ParseUint(value, 10, 16)
		case "dport":
			destinationPort, _ = strconv.ParseUint(value, 10, 16)
		}
	}
	return conntrack.Tuple{
		Source:      netip.AddrPortFrom(source, uint16(sourcePort)),
		Destination: netip.AddrPortFrom(destination, uint16(destinationPort)),
	}
}
