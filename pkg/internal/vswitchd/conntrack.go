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

// DeleteConnections deletes the TCP, UDP and SCTP connections that match from a conntrack zone of the
// userspace datapath. It names each one in full, which is exact in every version of OVS.
func (c Control) DeleteConnections(ctx context.Context, zone openflow.Zone, matches func(conntrack.Entry) bool) error {
	inZone := fmt.Sprint("zone=", zone)
	dump, err := c.Run(ctx, "dpctl/dump-conntrack", userspaceDatapath, inZone)
	if err != nil {
		return err
	}
	for line := range strings.Lines(dump) {
		entry, ok := parseConnection(line)
		if !ok || !matches(entry) {
			continue
		}
		_, err := c.Run(ctx, "dpctl/flush-conntrack", userspaceDatapath, inZone, describeTuple(entry))
		// It may have expired meanwhile.
		if err != nil && !strings.Contains(err.Error(), "No such file or directory") {
			return err
		}
	}
	return nil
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

func describeTuple(entry conntrack.Entry) string {
	source, destination := entry.Original.Source, entry.Original.Destination
	family := "nw"
	if source.Addr().Is6() {
		family = "ipv6"
	}
	return fmt.Sprintf("ct_%s_src=%s,ct_%[1]s_dst=%[3]s,ct_nw_proto=%d,ct_tp_src=%d,ct_tp_dst=%d",
		family, source.Addr(), destination.Addr(), entry.Protocol, source.Port(), destination.Port())
}
