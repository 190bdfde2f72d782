package lab

import (
	"errors"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/ovs/openflow"
)

// Tap sends and records raw Ethernet frames on a link.
type Tap struct {
	t      T
	socket *os.File
	frames [][]byte
}

// MAC returns a link's address.
func (h *Host) MAC(link string) (mac openflow.MAC) {
	h.t.Helper()
	Must(h.t, h.Do(func() error {
		device, err := netlink.LinkByName(link)
		if err == nil {
			copy(mac[:], device.Attrs().HardwareAddr)
		}
		return err
	}))
	return mac
}

// Tap starts recording.
func (h *Host) Tap(link string) *Tap {
	h.t.Helper()
	const allProtocols = unix.ETH_P_ALL << 8 // in network order
	tap := &Tap{t: h.t}
	Must(h.t, h.Do(func() error {
		device, err := netlink.LinkByName(link)
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return err
		}
		tap.socket = os.NewFile(uintptr(fd), link)
		h.own(tap.socket)
		return errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 32<<20),
			unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: allProtocols, Ifindex: device.Attrs().Index}))
	}))
	return tap
}

// Send sends a frame.
func (tap *Tap) Send(frame []byte) {
	tap.t.Helper()
	_, err := tap.socket.Write(frame)
	Must(tap.t, err)
}

// Frames returns all that others have sent or received on the link so far.
func (tap *Tap) Frames() [][]byte {
	tap.t.Helper()
	raw, err := tap.socket.SyscallConn()
	Must(tap.t, err)
	buffer := make([]byte, 1<<16)
	Must(tap.t, raw.Control(func(fd uintptr) {
		for n, err := unix.Read(int(fd), buffer); err == nil; n, err = unix.Read(int(fd), buffer) {
			tap.frames = append(tap.frames, slices.Clone(buffer[:n]))
		}
	}))
	return tap.frames
}
