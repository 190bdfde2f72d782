package nft

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"
)

// writeBufferSlack is how many bytes the write buffer has beyond the size of a batch.
const writeBufferSlack = 64 << 10

// Rejection is the error for a transaction of which the kernel has refused some parts, and so applied none.
type Rejection struct {
	// Owners has the first reason for each owner of such a part; see Transaction.SetOwner. If there
	// are hundreds, it lacks the later ones. The transaction as a whole belongs to owner 0.
	Owners map[uint32]error
	first  error
}

func (r *Rejection) Error() string { return r.first.Error() }
func (r *Rejection) Unwrap() error { return r.first }

// commit applies all of a batch, or none of it.
func (c *Conn) commit(b *batch) error {
	encoded := b.finish()
	c.requestsMu.Lock()
	defer c.requestsMu.Unlock()
	send := func() error {
		acknowledged, err := c.send(encoded)
		if err == nil && !acknowledged {
			return errors.New("the kernel does not answer")
		}
		return err
	}
	if len(encoded) < largeBatch {
		return send()
	}
	if c.mustListen {
		c.mustListen = false
		return send()
	}
	return c.sendUnheard(send)
}

// send gives a batch to the kernel, and reads the replies.
func (c *Conn) send(encoded []byte) (acknowledged bool, err error) {
	// A batch must be sent in one piece.
	if err := c.requests.SetWriteBuffer(len(encoded) + writeBufferSlack); err != nil {
		return false, err
	}
	socket, err := c.requests.SyscallConn()
	if err != nil {
		return false, err
	}
	controlErr := socket.Control(func(fd uintptr) {
		// The kernel has finished when this returns.
		err = unix.Sendto(int(fd), encoded, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
		if err == nil {
			acknowledged, err = receiveReplies(int(fd))
		}
	})
	return acknowledged, errors.Join(controlErr, err)
}

func receiveReplies(socket int) (acknowledged bool, err error) {
	rejection := &Rejection{Owners: map[uint32]error{}}
	for {
		owner, code, found := receiveReply(socket)
		if !found {
			break
		}
		if code == 0 {
			acknowledged = true
		} else {
			rejection.add(owner, code)
		}
	}
	if len(rejection.Owners) > 0 {
		return acknowledged, rejection
	}
	return acknowledged, nil
}

func (r *Rejection) add(owner uint32, reason error) {
	if r.first == nil {
		r.first = reason
	}
	if r.Owners[owner] == nil {
		r.Owners[owner] = reason
	}
}

// receiveReply reads the next error or acknowledgement, without the copy of the request that ends it.
func receiveReply(socket int) (owner uint32, code unix.Errno, found bool) {
	// A struct nlmsghdr is followed by the negated number of the error.
	const (
		sequenceOffset = 8
		errorOffset    = unix.NLMSG_HDRLEN
		errorSize      = 4
	)
	reply := make([]byte, errorOffset+errorSize)
	_, _, err := unix.Recvfrom(socket, reply, unix.MSG_DONTWAIT)
	if errors.Is(err, unix.ENOBUFS) {
		// The socket had no room for all. Those that fitted are still there.
		_, _, err = unix.Recvfrom(socket, reply, unix.MSG_DONTWAIT)
	}
	if err != nil {
		return 0, 0, false
	}
	negated := int32(binary.NativeEndian.Uint32(reply[errorOffset:]))
	return binary.NativeEndian.Uint32(reply[sequenceOffset:]), unix.Errno(-negated), true
}
