// Package nflog reads the packets that Plait's nftables rules log.
package nflog

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// Group is Plait's NFLOG group. It has the number of Plait's conntrack zone.
	Group = 28780
	// SnapLength is how many bytes of a packet are logged. It has room for the ports behind a few extension headers of IPv6.
	SnapLength = 128
	// bufferSize is in bytes, and has room for the bursts of several rules.
	bufferSize = 2 << 20
)

// The numbers of linux/netfilter/nfnetlink_log.h.
const (
	messagePacket netlink.HeaderType = unix.NFNL_SUBSYS_ULOG << 8
	messageConfig netlink.HeaderType = unix.NFNL_SUBSYS_ULOG<<8 | 1

	attributePayload = 9
	attributePrefix  = 10

	configCommand   = 1
	configMode      = 2
	configThreshold = 5

	commandBind = 1
	modePacket  = 2
)

// header is the struct nfgenmsg with which a message about the group begins.
var header = binary.BigEndian.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, Group)

// ErrOverrun says that packets were lost because the reader was too slow. It can go on reading.
var ErrOverrun = errors.New("the kernel had no room for logged packets")

// Packet is the start of a packet, from its IP header on, with the prefix of the rule that has logged it.
type Packet struct {
	Prefix string
	Data   []byte
}

// Reader holds the group. While nobody does, the kernel copies no packets.
type Reader struct {
	conn *netlink.Conn
}

// Listen takes the group, which only one socket can have.
func Listen() (*Reader, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("connect to nfnetlink_log: %w", err)
	}
	r := &Reader{conn: conn}
	err = r.bind()
	if err == nil {
		return r, nil
	}
	r.Close()
	if errors.Is(err, unix.EPERM) {
		return nil, fmt.Errorf("another program listens to NFLOG group %d", Group)
	}
	return nil, fmt.Errorf("listen to NFLOG group %d, which needs the module nfnetlink_log: %w", Group, err)
}

func (r *Reader) bind() error {
	if err := r.conn.SetReadBuffer(bufferSize); err != nil {
		return err
	}
	mode := append(binary.BigEndian.AppendUint32(nil, SnapLength), modePacket, 0) // a struct nfulnl_msg_config_mode
	config := netlink.NewAttributeEncoder()
	config.ByteOrder = binary.BigEndian
	config.Uint8(configCommand, commandBind)
	config.Bytes(configMode, mode)
	config.Uint32(configThreshold, 1) // the kernel would hold packets back for a second
	attributes, err := config.Encode()
	if err != nil {
		return err
	}
	_, err = r.conn.Send(netlink.Message{
		Header: netlink.Header{Type: messageConfig, Flags: netlink.Request | netlink.Acknowledge},
		Data:   slices.Concat(header, attributes),
	})
	// Packets may overtake the acknowledgement.
	isAcknowledgement := func(m netlink.Message) bool { return m.Header.Type == netlink.Error }
	var messages []netlink.Message
	for err == nil && !slices.ContainsFunc(messages, isAcknowledgement) {
		messages, err = r.conn.Receive()
	}
	return err
}

// Read waits for packets.
func (r *Reader) Read() ([]Packet, error) {
	messages, err := r.conn.Receive()
	if errors.Is(err, unix.ENOBUFS) {
		return nil, ErrOverrun
	}
	var packets []Packet
	for _, m := range messages {
		if m.Header.Type == messagePacket {
			packets = append(packets, parse(m.Data))
		}
	}
	return packets, err
}

// parse returns as much as it can read.
func parse(message []byte) (packet Packet) {
	attributes, err := netlink.NewAttributeDecoder(message[min(len(header), len(message)):])
	if err != nil {
		return packet
	}
	for attributes.Next() {
		switch attributes.Type() {
		case attributePrefix:
			packet.Prefix = attributes.String()
		case attributePayload:
			packet.Data = attributes.Bytes()
		}
	}
	return packet
}

// Close gives up the group, and ends a Read.
func (r *Reader) Close() { _ = r.conn.Close() }
