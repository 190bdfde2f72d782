package vswitchd

import (
	"context"
	"fmt"
	"net/netip"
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
	dump, err := c.Run(ctx, "dpctl/dump-conntrack", userspaceDatapath, fmt.Sprint("zone=", zone))
	if err != nil {
		return err
	}
	var doomed []openflow.Connection
	for line := range strings.Lines(dump) {
		if entry, ok := parseConnection(line); ok && matches(entry) {
			doomed = append(doomed, openflow.Connection{
				Protocol:    entry.Protocol,
				Source:      entry.Original.Source,
				Destination: entry.Original.Destination,
			})
		}
	}
	return bridge.ForgetConnections(ctx, zone, doomed)
}

var protocolNumbers = map[string]uint8{"tcp": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP, "sctp": unix.IPPROTO_SCTP}

// parseConnection reads a line such as "udp,orig=(src=A,dst=B,sport=1,dport=2),reply=(...),zone=1".
// The dump does not say whether a connection has been answered, but for the state of TCP.
func parseConnection(line string) (entry conntrack.Entry, ok bool) {
	protocol, rest, _ := strings.Cut(line, ",orig=(")
	original, rest, _ := strings.Cut(rest, "),reply=(")
	reply, rest, _ := strings.Cut(rest, ")")
	entry = conntrack.Entry{
		Protocol: protocolNumbers[protocol],
		Original: parseTuple(original),
		Reply:    parseTuple(reply),
		Answered: !strings.Contains(rest, "state=SYN_SENT"),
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
