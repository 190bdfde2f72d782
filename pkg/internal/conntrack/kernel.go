package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Each calls visit with every entry, of both families and in all zones.
func Each(visit func(Entry)) error {
	return Delete(func(entry Entry) bool {
		visit(entry)
		return false
	})
}

// Delete deletes the entries that match, of both families and in all zones.
//
// It handles each entry as it arrives. The netlink library's own functions
// hold the whole table in memory, and a busy node has millions of entries.
func Delete(matches func(Entry) bool) error {
	var failure error
	visit := func(message []byte) bool {
		entry, err := decode(message)
		if err == nil && matches(entry) {
			err = deleteEntry(message)
		}
		if failure == nil {
			failure = err
		}
		return true
	}
	dump := newRequest(unix.AF_UNSPEC, nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
	err := dump.ExecuteIter(unix.NETLINK_NETFILTER, 0, visit)
	// A busy table changes during every dump, so another attempt would do no better.
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return err
	}
	return failure
}

// deleteEntry sends an entry of a dump back as a deletion, on a socket of its own.
// The entry has an id, so a newer connection with the same addresses and ports is spared.
func deleteEntry(message []byte) error {
	family := message[0]
	request := newRequest(family, nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK)
	request.AddRawData(message[nl.SizeofNfgenmsg:])
	_, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("delete a conntrack entry: %w", err)
	}
	return nil
}

func newRequest(family uint8, operation, flags int) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|operation, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	return request
}

// attributesOf returns a decoder for what follows a message's header.
func attributesOf(message []byte) (*netlink.AttributeDecoder, error) {
	if len(message) < nl.SizeofNfgenmsg {
		return nil, errors.New("it has no header")
	}
	attributes, err := netlink.NewAttributeDecoder(message[nl.SizeofNfgenmsg:])
	if err != nil {
		return nil, err
	}
	attributes.ByteOrder = binary.BigEndian
	return attributes, nil
}

// statusSeenReply is IPS_SEEN_REPLY.
const statusSeenReply = 1 << 1

// decode reads one message of a conntrack dump.
func decode(message []byte) (Entry, error) {
	attributes, err := attributesOf(message)
	if err != nil {
		return Entry{}, fmt.Errorf("read a conntrack entry: %w", err)
	}

	var entry Entry
	var original, reply tupleParts
	for attributes.Next() {
		switch attributes.Type() {
		case nl.CTA_TUPLE_ORIG:
			attributes.Nested(original.decode)
		case nl.CTA_TUPLE_REPLY:
			attributes.Nested(reply.decode)
		case nl.CTA_STATUS:
			entry.Answered = attributes.Uint32()&statusSeenReply != 0
		case nl.CTA_ZONE:
			entry.Zone = attributes.Uint16()
		case nl.CTA_MARK:
			entry.Mark = attributes.Uint32()
		case nl.CTA_PROTOINFO:
			attributes.Nested(entry.decodeProtocolInfo)
		}
	}
	if err := attributes.Err(); err != nil {
		return Entry{}, fmt.Errorf("read a conntrack entry: %w", err)
	}
	entry.Protocol = original.protocol
	entry.Original = original.tuple()
	entry.Reply = reply.tuple()
	return entry, nil
}

// The kinds of CTA_PROTOINFO, the attribute in which each has its state, and the states of a connection that has ended.
const (
	infoTCP   = 1
	infoSCTP  = 3
	infoState = 1

	tcpTimeWait = 7
	tcpClose    = 8
	sctpClosed  = 1
)

func (e *Entry) decodeProtocolInfo(attributes *netlink.AttributeDecoder) error {
	for attributes.Next() {
		switch attributes.Type() {
		case infoTCP:
			state := stateIn(attributes)
			e.Closed = state == tcpTimeWait || state == tcpClose
		case infoSCTP:
			e.Closed = stateIn(attributes) == sctpClosed
		}
	}
	return nil
}

// stateIn returns the state in the current attribute.
func stateIn(info *netlink.AttributeDecoder) (state uint8) {
	info.Nested(func(attributes *netlink.AttributeDecoder) error {
		for attributes.Next() {
			if attributes.Type() == infoState {
				state = attributes.Uint8()
			}
		}
		return nil
	})
	return state
}

// tupleParts is a Tuple while it is being read.
type tupleParts struct {
	protocol                    uint8
	source, destination         netip.Addr
	sourcePort, destinationPort uint16
}

func (t *tupleParts) tuple() Tuple {
	return Tuple{
		Source:      netip.AddrPortFrom(t.source, t.sourcePort),
		Destination: netip.AddrPortFrom(t.destination, t.destinationPort),
	}
}

func (t *tupleParts) decode(attributes *netlink.AttributeDecoder) error {
	for attributes.Next() {
		switch attributes.Type() {
		case nl.CTA_TUPLE_IP:
			attributes.Nested(t.decodeAddresses)
		case nl.CTA_TUPLE_PROTO:
			attributes.Nested(t.decodeProtocol)
		}
	}
	return nil
}

func (t *tupleParts) decodeAddresses(attributes *netlink.AttributeDecoder) error {
	for attributes.Next() {
		switch attributes.Type() {
		case nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC:
			t.source, _ = netip.AddrFromSlice(attributes.Bytes())
		case nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST:
			t.destination, _ = netip.AddrFromSlice(attributes.Bytes())
		}
	}
	return nil
}

func (t *tupleParts) decodeProtocol(attributes *netlink.AttributeDecoder) error {
	for attributes.Next() {
		switch attributes.Type() {
		case nl.CTA_PROTO_NUM:
			t.protocol = attributes.Uint8()
		case nl.CTA_PROTO_SRC_PORT:
			t.sourcePort = attributes.Uint16()
		case nl.CTA_PROTO_DST_PORT:
			t.destinationPort = attributes.Uint16()
		}
	}
	return nil
}
