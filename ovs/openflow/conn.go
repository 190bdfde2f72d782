package openflow

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"slices"
	"sync"
)

// Conn is a connection to one bridge. Its methods may be called concurrently.
//
// A call whose context ends closes the connection, because what the switch made
// of the request is then unknown.
type Conn struct {
	sock    net.Conn
	workers sync.WaitGroup
	done    chan struct{}
	echoes  chan []byte

	mu      sync.Mutex
	err     error
	lastXID uint32
	calls   []*call
	changed func()
	ignored func(Cookie) bool
	receive func(PacketIn)
}

// call is a conversation that owns a range of transaction ids.
type call struct {
	first, last uint32
	// handle sees each reply, and returns true for one that the caller waits for.
	handle  func(message) bool
	replied chan struct{}
}

// Dial connects to a bridge's management socket, such as /run/openvswitch/br0.mgmt.
func Dial(ctx context.Context, path string) (*Conn, error) {
	sock, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	return open(ctx, sock)
}

func open(ctx context.Context, sock net.Conn) (*Conn, error) {
	c := &Conn{sock: sock, done: make(chan struct{}), echoes: make(chan []byte, 1)}
	c.workers.Go(func() { c.fail(c.read()) })
	c.workers.Go(c.answerEchoes)
	// A switch that cannot speak 1.3 answers the hello with an error and hangs up.
	err := c.request(ctx, func(xid uint32) []byte {
		hello := appendMessage(nil, typeHello, xid, nil)
		return appendMessage(hello, typeEchoRequest, xid, nil)
	}, func(m message) (bool, error) { return m.kind == typeEchoReply, nil })
	if err != nil {
		c.Close()
		return nil, fmt.Errorf("negotiate OpenFlow 1.3: %w", err)
	}
	return c, nil
}

// Close ends the connection and waits for its goroutines.
func (c *Conn) Close() {
	c.fail(net.ErrClosed)
	c.workers.Wait()
}

// Done is closed when the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns why the connection ended, or nil while it is open.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

func (c *Conn) fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.err = err
		_ = c.sock.Close()
		close(c.done)
	}
}

func (c *Conn) read() error {
	r := bufio.NewReaderSize(c.sock, 2*maxMessage)
	for {
		m, err := readMessage(r)
		switch {
		case errors.Is(err, io.EOF):
			return errors.New("the switch closed the connection")
		case err != nil:
			return err
		case m.kind == typeHello:
		case m.version != version && m.kind != typeError:
			return fmt.Errorf("%w: version %d", errMalformed, m.version)
		case m.kind == typeEchoRequest:
			// The reader never writes: OVS stops reading while its replies go unread.
			select {
			case c.echoes <- appendMessage(nil, typeEchoReply, m.xid, m.body):
			default:
			}
		case m.kind == typePacketIn:
			if err := c.deliver(m); err != nil {
				return err
			}
		default:
			c.dispatch(m)
		}
	}
}

func (c *Conn) answerEchoes() {
	for {
		select {
		case reply := <-c.echoes:
			_ = c.write(reply) // a failure ends the connection, and so this loop
		case <-c.done:
			return
		}
	}
}

func (c *Conn) deliver(m message) error {
	c.mu.Lock()
	receive := c.receive
	c.mu.Unlock()
	packet, err := parsePacketIn(m.body)
	if err == nil && receive != nil {
		receive(packet)
	}
	return err
}

func (c *Conn) dispatch(m message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m.xid == 0 { // the switch has sent it unasked
		update := m.kind == typeMultipartReply && foreignUpdate(m.body, c.ignored)
		if c.changed != nil && (update || m.isVendor(vendorONF, onfMonitorResumed)) {
			c.changed()
		}
		return
	}
	for _, k := range c.calls {
		if k.first <= m.xid && m.xid <= k.last && k.handle(m) {
			select {
			case k.replied <- struct{}{}:
			default:
			}
		}
	}
}

// write sends whole messages. A net.Conn does not interleave concurrent writes.
func (c *Conn) write(b []byte) error {
	if _, err := c.sock.Write(b); err != nil {
		c.fail(err)
		return c.Err()
	}
	return nil
}

// start opens a call with n transaction ids. Its handler does not run after end has returned.
func (c *Conn) start(ctx context.Context, n uint32, handle func(k *call, m message) bool) (k *call, end func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lastXID >= math.MaxUint32-n {
		c.lastXID = 0
	}
	k = &call{first: c.lastXID + 1, last: c.lastXID + n, replied: make(chan struct{}, 1)}
	k.handle = func(m message) bool { return handle(k, m) }
	c.lastXID = k.last
	c.calls = append(c.calls, k)
	stop := context.AfterFunc(ctx, func() { c.fail(fmt.Errorf("the switch did not answer: %w", ctx.Err())) })
	return k, func() {
		stop()
		c.mu.Lock()
		defer c.mu.Unlock()
		c.calls = slices.DeleteFunc(c.calls, func(other *call) bool { return other == k })
	}
}

// exchange sends b and waits for the reply that the call's handler accepts.
func (c *Conn) exchange(k *call, b []byte) error {
	if err := c.write(b); err != nil {
		return err
	}
	select {
	case <-k.replied:
		return nil
	case <-c.done:
	}
	select {
	case <-k.replied: // before the end
		return nil
	default:
		return c.Err()
	}
}

// request runs a call with one transaction id, until handle is done or the switch refuses.
func (c *Conn) request(ctx context.Context, build func(xid uint32) []byte, handle func(message) (done bool, err error)) error {
	var done bool
	var failure error
	k, end := c.start(ctx, 1, func(_ *call, m message) bool {
		switch {
		case done || failure != nil:
		case m.kind == typeError:
			failure = parseError(m.body)
		default:
			done, failure = handle(m)
		}
		return done || failure != nil
	})
	err := c.exchange(k, build(k.first))
	end()
	if failure != nil {
		return failure
	}
	return err
}
