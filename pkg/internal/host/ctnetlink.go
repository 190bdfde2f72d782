package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// connection is the part of a conntrack entry that decides whether it is deleted.
type connection struct {
	original tuple
	reply    tuple
	zone     uint16
	isTCP    bool
	tcpState uint8
}

// tuple is the addresses of one direction of a connection.
type tuple struct {
	source      netip.Addr
	destination netip.Addr
}

// deleteConnections deletes the conntrack entries of one family that match.
//
// It handles each entry as it arrives. The netlink library's own functions
// hold the whole table in memory, and a busy node has millions of entries.
func deleteConnections(family int, matches func(connection) bool) error {
	var failure error
	visit := func(entry []byte) bool {
		conn, err := decodeConnection(entry)
		if err == nil && matches(conn) {
			err = deleteEntry(family, entry)
		}
		if failure == nil {
			failure = err
		}
		return true
	}
	dump := conntrackRequest(family, nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
	err := dump.ExecuteIter(unix.NETLINK_NETFILTER, 0, visit)
	// A busy table changes during every dump, so another attempt would do no better.
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return err
	}
	return failure
}

// deleteEntry sends an entry of a dump back as a deletion, on a socket of its own.
// The entry has an id, so a newer connection with the same addresses and ports is spared.
func deleteEntry(family int, entry []byte) error {
	request := conntrackRequest(family, nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK)
	request.AddRawData(entry[nl.SizeofNfgenmsg:])
	_, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("delete a conntrack entry: %w", err)
	}
	return nil
}

func conntrackRequest(family, operation, flags int) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|operation, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: uint8(family), Version: nl.NFNETLINK_V0})
	return request
}

// decodeConnection reads one message of a conntrack dump.
func decodeConnection(entry []byte) (connection, error) {
	if len(entry) < nl.SizeofNfgenmsg {
		return connection{}, errors.New("read a conntrack entry: it has no header")
	}
	attributes, err := netlink.NewAttributeDecoder(entry[nl.SizeofNfgenmsg:])
	if err != nil {
		return connection{}, fmt.Errorf("read a conntrack entry: %w", err)
	}
	attributes.ByteOrder = binary.BigEndian

	var conn connection
	for attributes.Next() {
		switch attributes.Type() {
		case nl.CTA_TUPLE_ORIG:
			attributes.Nested(conn.original.decode)
		case nl.CTA_TUPLE_REPLY:
			attributes.Nested(conn.reply.decode)
		case nl.CTA_PROTOINFO:
			attributes.Nested(conn.decodeProtocolInfo)
		case nl.CTA_ZONE:
			conn.zone = attributes.Uint16()
		}
	}
	if err := attributes.Err(); err != nil {
		return connection{}, fmt.Errorf("read a conntrack entry: %w", err)
	}
	return conn, nil
}

func (t *tuple) decode(attributes *netlink.AttributeDecoder) error {
	for attributes.Next() {
		if attributes.Type() == nl.CTA_TUPLE_IP {
			attributes.Nested(t.decodeAddresses)
		}
	}
	return nil
}

func (t *tuple) decodeAddresses(attributes *netlink.AttributeDecoder) error {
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

func (c *connection) decodeProtocolInfo(attributes *netlink.AttributeDecoder) error {
	for attributes.Next() {
		if attributes.Type() == nl.CTA_PROTOINFO_TCP {
			c.isTCP = true
			attributes.Nested(c.decodeTCPInfo)
		}
	}
	return nil
}

func (c *connection) decodeTCPInfo(attributes *netlink.AttributeDecoder) error {
	for attributes.Next() {
		if attributes.Type() == nl.CTA_PROTOINFO_TCP_STATE {
			c.tcpState = attributes.Uint8()
		}
	}
	return nil
}
