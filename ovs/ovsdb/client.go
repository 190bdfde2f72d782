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

// maxMessage is far more than the tables of a switch with thousands of ports need.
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
	calls  map[string]call
	update func(json.RawMessage) error
}

type call struct {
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
	c := &Client{sock: sock, done: make(chan struct{}), calls: map[string]call{}}
	c.reader.Go(func() { c.fail(c.read(sock)) })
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

func (c *Client) fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.err = err
		_ = c.sock.Close()
		close(c.done)
	}
}

func (c *Client) read(r io.Reader) error {
	limited := &io.LimitedReader{R: r}
	decoder := json.NewDecoder(limited)
	for {
		limited.N = maxMessage
		var m message
		switch err := decoder.Decode(&m); {
		case err == nil:
		case limited.N == 0:
			return fmt.Errorf("OVSDB message exceeds %d MiB", maxMessage>>20)
		case errors.Is(err, io.EOF):
			return errors.New("the database server closed the connection")
		default:
			return fmt.Errorf("read OVSDB message: %w", err)
		}
		if err := c.dispatch(m); err != nil {
			return err
		}
	}
}

func (c *Client) dispatch(m message) error {
	c.mu.Lock()
	update := c.update
	k, awaited := c.calls[string(m.ID)]
	if m.Method == "" {
		delete(c.calls, string(m.ID))
	}
	c.mu.Unlock()

	switch {
	case m.Method == "echo":
		return c.send(map[string]any{"id": m.ID, "result": m.Params, "error": nil})
	case m.Method == "update" && update != nil:
		if len(m.Params) != 2 {
			return fmt.Errorf("OVSDB update with %d parameters", len(m.Params))
		}
		return update(m.Params[1])
	case m.Method != "" || !awaited:
	case m.Error != nil && string(m.Error) != "null":
		k.result <- fmt.Errorf("the database server refused: %.500s", m.Error)
	default:
		k.result <- k.handle(m.Result)
	}
	return nil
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

func (c *Client) call(ctx context.Context, method string, params []any, handle func(json.RawMessage) error) error {
	k := call{handle, make(chan error, 1)}
	c.mu.Lock()
	c.lastID++
	id := c.lastID
	c.calls[strconv.FormatUint(id, 10)] = k
	c.mu.Unlock()
	defer context.AfterFunc(ctx, func() { c.fail(fmt.Errorf("the database server did not answer: %w", ctx.Err())) })()

	if err := c.send(map[string]any{"id": id, "method": method, "params": params}); err != nil {
		return err
	}
	select {
	case err := <-k.result:
		return err
	case <-c.done:
		if len(k.result) > 0 { // the answer came before the end
			return <-k.result
		}
		return c.Err()
	}
}
