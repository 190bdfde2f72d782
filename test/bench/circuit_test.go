//go:build bench

package main

import (
	"errors"
	"io"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/test/lab"
)

// circuit is a client and a server. One thread plays both with plain system calls, so
// that next to all the work which is measured is the kernel's.
type circuit struct {
	client, server *lab.Pod
	// target is what the client calls.
	target   netip.AddrPort
	listener int
}

// workload is something to do over a circuit, many times.
type workload struct {
	name string
	// step is given both ends of an open connection. It does so many units of work, and is repeated so often.
	step         func(c *circuit, near, far int) error
	units, steps int
}

const (
	requestSize = 64
	// A step of bulk TCP sends so many segments of the largest size that the kernel offloads.
	segmentSize, segments = 64 << 10, 16
	// socketBuffer has room for them all, since nobody reads meanwhile.
	socketBuffer = 4 * segments * segmentSize
)

var payload = make([]byte, segments*segmentSize)

var workloads = []workload{
	{name: "64 KiB of bulk TCP", units: segments, steps: 20, step: func(_ *circuit, near, far int) error {
		return transfer(near, far, len(payload))
	}},
	{name: "a request and its answer", units: 1, steps: 500, step: func(_ *circuit, near, far int) error {
		return errors.Join(transfer(near, far, requestSize), transfer(far, near, requestSize))
	}},
	{name: "a connection opened and closed", units: 1, steps: 100, step: func(c *circuit, _, _ int) error {
		near, far, err := c.open()
		if err != nil {
			return err
		}
		return errors.Join(unix.Close(far), unix.Close(near))
	}},
}

func (b *bench) newCircuit(client, server *lab.Pod) *circuit {
	c := &circuit{client: client, server: server, target: lab.Echo(server.Addresses[0])}
	lab.Must(b, server.Do(func() (err error) {
		if c.listener, err = newSocket(); err != nil {
			return err
		}
		return errors.Join(unix.Bind(c.listener, &unix.SockaddrInet4{Port: lab.EchoPort}), unix.Listen(c.listener, 1))
	}))
	b.Cleanup(func() { _ = unix.Close(c.listener) })
	client.WaitPing(server.Addresses[0])
	return c
}

func newSocket() (int, error) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	return socket, errors.Join(
		unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, socketBuffer),
		unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer),
		unix.SetsockoptInt(socket, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1),
	)
}

// open must be called in the client's namespace.
func (c *circuit) open() (near, far int, err error) {
	if near, err = newSocket(); err != nil {
		return 0, 0, err
	}
	if err := unix.Connect(near, &unix.SockaddrInet4{Addr: c.target.Addr().As4(), Port: int(c.target.Port())}); err != nil {
		return 0, 0, err
	}
	far, _, err = unix.Accept4(c.listener, unix.SOCK_CLOEXEC)
	return near, far, err
}

// transfer sends some bytes, and discards them at the other end without copying them.
func transfer(from, to, size int) error {
	for left := size; left > 0; {
		sent, err := unix.Write(from, payload[:left])
		if err != nil {
			return err
		}
		left -= sent
	}
	for left := size; left > 0; {
		received, _, err := unix.Recvfrom(to, payload[:left], unix.MSG_TRUNC)
		if err != nil {
			return err
		}
		if received == 0 {
			return io.ErrUnexpectedEOF
		}
		left -= received
	}
	return nil
}

// cost returns the microseconds of one unit of a workload. A first pass fills the datapath's cache, and opens TCP's window.
func (b *bench) cost(c *circuit, w workload) (microseconds float64) {
	lab.Must(b, c.client.Do(func() error {
		near, far, err := c.open()
		if err != nil {
			return err
		}
		pass := func() {
			for i := 0; i < w.steps && err == nil; i++ {
				err = w.step(c, near, far)
			}
		}
		pass()
		microseconds = 1000 * timed(pass) / float64(w.steps*w.units)
		return errors.Join(err, unix.Close(far), unix.Close(near))
	}))
	return microseconds
}
