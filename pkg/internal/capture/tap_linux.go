package capture

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"time"

	"github.com/mdlayher/socket"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	// socketBuffer bounds the packets that wait for a slow client. The kernel leaves further ones out of the capture.
	socketBuffer = 4 << 20
	// controlBuffer has room for a packet's timestamp.
	controlBuffer = 64
)

// tap is a packet socket that gets a copy of all that one link sends and receives. It changes nothing about the link.
type tap struct {
	conn    *socket.Conn
	index   int
	data    []byte
	control []byte
}

func openTap(link string, port uint16, snapLength uint32) (*tap, error) {
	device, err := net.InterfaceByName(link)
	if err != nil {
		return nil, err
	}
	// With a protocol, the socket would get the packets of all links until it is bound.
	const noProtocol = 0
	conn, err := socket.Socket(unix.AF_PACKET, unix.SOCK_RAW, noProtocol, "packet", nil)
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("that needs root: %w", err)
	}
	if err != nil {
		return nil, err
	}
	t := &tap{conn: conn, index: device.Index, data: make([]byte, snapLength), control: make([]byte, controlBuffer)}
	if err := t.bind(port); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return t, nil
}

func (t *tap) bind(port uint16) error {
	if port != 0 {
		filter, err := bpf.Assemble(portFilter(port))
		if err != nil {
			return err
		}
		if err := t.conn.SetBPF(filter); err != nil {
			return err
		}
	}
	if err := t.conn.SetReadBuffer(socketBuffer); err != nil {
		return err
	}
	if err := t.conn.SetsockoptInt(unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 1); err != nil {
		return err
	}
	allProtocols := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	return t.conn.Bind(&unix.SockaddrLinklayer{Protocol: allProtocols, Ifindex: t.index})
}

// read returns the next packet, which is valid until the next call. It returns nil if none comes within a time.
func (t *tap) read(patience time.Duration) (*packet, error) {
	if err := t.conn.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return nil, err
	}
	// With MSG_TRUNC, the length is that of the whole packet.
	length, controlLength, _, _, err := t.conn.Recvmsg(context.Background(), t.data, t.control, unix.MSG_TRUNC)
	switch {
	case errors.Is(err, unix.ENETDOWN):
		// The kernel says this once, ahead of the packets that still wait. The link may also come up again.
		return t.read(patience)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, nil
	case err != nil:
		return nil, err
	}
	seen, err := timestamp(t.control[:controlLength])
	return &packet{Time: seen, Length: length, Data: t.data[:min(length, len(t.data))]}, err
}

// timestamp decodes the only control message that the socket has asked for.
func timestamp(control []byte) (time.Time, error) {
	_, data, _, err := unix.ParseOneSocketControlMessage(control)
	if err != nil {
		return time.Time{}, err
	}
	var stamp unix.Timespec
	_, err = binary.Decode(data, binary.NativeEndian, &stamp)
	return time.Unix(stamp.Unix()), err
}

// lost returns how many packets the socket has had no room for since the last call.
func (t *tap) lost() (uint64, error) {
	stats, err := t.conn.GetsockoptTpacketStats(unix.SOL_PACKET, unix.PACKET_STATISTICS)
	if err != nil {
		return 0, err
	}
	return uint64(stats.Drops), nil
}

// linkDeleted reports whether the kernel has unbound the socket, as it does when the link goes.
func (t *tap) linkDeleted() (bool, error) {
	name, err := t.conn.Getsockname()
	if err != nil {
		return false, err
	}
	bound, isLink := name.(*unix.SockaddrLinklayer)
	return !isLink || bound.Ifindex != t.index, nil
}
