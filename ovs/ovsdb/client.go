// Package ovsdb is a small client for the OVSDB protocol (RFC 7047):
// transactions, one monitor, and echoes.
package ovsdb

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"sync"
)

// maxMessage, in bytes, is far more than the tables of a switch with thousands of ports need.
const maxMessage = 32 << 20

// Client is a connection to an OVSDB server. Its methods may be called concurrently.
//
// A call whose context ends closes the connection, because what the server made
// of the request is then unknown.
type Client struct {
	sock   net.Conn
	reader sync.WaitGroup
	done   chan struct{}

	mu     sync.Mutex
	err    error
	lastID uint64
	// pending has the calls that wait for a reply, by the JSON text of their id.
	pending map[string]pendingCall
	// update handles the changes that the monitor reports. It is nil without a monitor.
	update func(json.RawMessage) error
}

type pendingCall struct {
	// handle runs in the reader, so it is ordered with monitor updates.
	handle func(json.RawMessage) error
	result chan error
}

// message is a request, a notification or a reply.
type message struct {
	ID     json.RawMessage   `json:"id"`
	Method string            `json:"method"`
	Params []json.RawMessage `json:"params"`
	Result json.RawMessage   `json:"result"`
	Error  json.RawMessage   `json:"error"`
}

// Dial connects to a server's unix socket.
func Dial(ctx context.Context, path string) (*Client, error) {
	sock, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	return open(sock), nil
}

func open(sock net.Conn) *Client {
	c := &Client{sock: sock, done: make(chan struct{}), pending: map[string]pendingCall{}}
	c.reader.Go(func() {
		err := c.read(sock)
		c.fail(err)
	})
	return c
}

// Close ends the connection and waits for its goroutine.
func (c *Client) Close() {
	c.fail(net.ErrClosed)
	c.reader.Wait()
}

// Done is closed when the connection has ended.
func (c *Client) Done() <-chan struct{} { return c.done }

// Err returns why the connection ended, or nil while it is open.
func (c *Client) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// Ping checks that the server still answers.
func (c *Client) Ping(ctx context.Context) error {
	return c.call(ctx, "echo", []any{}, func(json.RawMessage) error { return nil })
}

// fail ends the connection. Only the first error is kept.
func (c *Client) fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.err = err
		_ = c.sock.Close()
		close(c.done)
	}
}

// read handles the server's messages, and returns why the connection must end.
func (c *Client) read(r io.Reader) error {
	limited := &io.LimitedReader{R: r}
	decoder := json.NewDecoder(limited)
	for {
		limited.N = maxMessage // the limit is for each message
		var m message
		if err := decoder.Decode(&m); err != nil {
			return explainReadError(err, limited.N == 0)
		}
		if err := c.dispatch(m); err != nil {
			return err
		}
	}
}

func explainReadError(err error, limitReached bool) error {
	switch {
	case limitReached:
		return fmt.Errorf("OVSDB message exceeds %d MiB", maxMessage>>20)
	case errors.Is(err, io.EOF):
		return errors.New("the database server closed the connection")
	default:
		return fmt.Errorf("read OVSDB message: %w", err)
	}
}

// dispatch handles one message. It ignores the methods that it does not know.
func (c *Client) dispatch(m message) error {
	switch m.Method {
	case "":
		c.handleReply(m)
	case "echo":
		return c.send(map[string]any{"id": m.ID, "result": m.Params, "error": nil})
	case "update", "update2":
		return c.handleUpdate(m)
	}
	return nil
}

func (c *Client) handleReply(m message) {
	c.mu.Lock()
	pending, awaited := c.pending[string(m.ID)]
	delete(c.pending, string(m.ID))
	c.mu.Unlock()
	if !awaited {
		return
	}
	if m.Error != nil && string(m.Error) != "null" {
		pending.result <- fmt.Errorf("the database server refused: %.500s", m.Error)
		return
	}
	pending.result <- pending.handle(m.Result)
}

func (c *Client) handleUpdate(m message) error {
	c.mu.Lock()
	update := c.update
	c.mu.Unlock()
	if update == nil {
		return nil
	}
	// The parameters are the monitor's id and the changes.
	if len(m.Params) != 2 {
		return fmt.Errorf("OVSDB update with %d parameters", len(m.Params))
	}
	return update(m.Params[1])
}

func (c *Client) send(m map[string]any) error {
	b, err := json.Marshal(m)
	if err != nil {
		return err
	}
	if _, err := c.sock.Write(b); err != nil {
		c.fail(err)
		return c.Err()
	}
	return nil
}

// call sends a request, passes the result of its reply to handle, and returns handle's error.
func (c *Client) call(ctx context.Context, method string, params []any, handle func(json.RawMessage) error) error {
	pending := pendingCall{handle: handle, result: make(chan error, 1)}
	id := c.register(pending)
	stop := context.AfterFunc(ctx, func() {
		c.fail(fmt.Errorf("the database server did not answer: %w", ctx.Err()))
	})
	defer stop()

	if err := c.send(map[string]any{"id": id, "method": method, "params": params}); err != nil {
		return err
	}
	select {
	case err := <-pending.result:
		return err
	case <-c.done:
		if len(pending.result) > 0 {
			return <-pending.result // the reply came before the connection ended
		}
		return c.Err()
	}
}

// register returns the id for a call's request.
func (c *Client) register(call pendingCall) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastID++
	c.pending[strconv.FormatUint(c.lastID, 10)] = call
	return c.lastID
}
