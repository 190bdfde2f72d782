package nft

import (
	"encoding/binary"
	"errors"
	"fmt"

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
	// A batch must be sent in one piece.
	if err := c.requests.SetWriteBuffer(len(encoded) + writeBufferSlack); err != nil {
		return err
	}
	socket, err := c.requests.SyscallConn()
	if err != nil {
		return err
	}
	var sendErr error
	controlErr := socket.Control(func(fd uintptr) { sendErr = send(int(fd), encoded) })
	return errors.Join(controlErr, sendErr)
}

// send gives a batch to the kernel, which has finished with it when the call returns, and reads the replies.
func send(socket int, encoded []byte) error {
	if err := unix.Sendto(socket, encoded, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return fmt.Errorf("send: %w", err)
	}
	rejection := &Rejection{Owners: map[uint32]error{}}
	acknowledged := false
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
		return rejection
	}
	if !acknowledged {
		return errors.New("the kernel does not answer")
	}
	return nil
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
