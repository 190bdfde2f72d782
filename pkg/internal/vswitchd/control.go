// Package vswitchd talks to a running ovs-vswitchd over its control socket. It is the one place
// that knows which versions of Open vSwitch have which faults, and how to work around them.
// docs/ovs.md describes each fault.
package vswitchd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
)

// Control reaches the ovs-vswitchd whose sockets are in RunDir, as ovs-appctl would.
type Control struct {
	RunDir string
}

// request and reply are the JSON-RPC 1.0 messages of the control socket.
type request struct {
	ID     int      `json:"id"`
	Method string   `json:"method"`
	Params []string `json:"params"`
}

type reply struct {
	Result string  `json:"result"`
	Error  *string `json:"error"`
}

// failure returns nil if the command has worked.
func (r reply) failure() error {
	if r.Error == nil {
		return nil
	}
	return errors.New(strings.TrimSpace(*r.Error))
}

// Run runs one command, such as "ofproto/trace", and returns its output.
func (c Control) Run(ctx context.Context, command string, args ...string) (string, error) {
	var answer reply
	err := c.call(ctx, command, args, func(conn net.Conn) error {
		if err := json.NewDecoder(conn).Decode(&answer); err != nil {
			return err
		}
		return answer.failure()
	})
	return answer.Result, err
}

// call sends a command, and has read take the reply.
func (c Control) call(ctx context.Context, command string, args []string, read func(net.Conn) error) error {
	if args == nil {
		args = []string{} // JSON-RPC needs an array, and nil is encoded as null
	}
	if err := c.exchange(ctx, request{Method: command, Params: args}, read); err != nil {
		return fmt.Errorf("ovs-vswitchd command %s: %w", command, err)
	}
	return nil
}

func (c Control) exchange(ctx context.Context, req request, read func(net.Conn) error) error {
	conn, err := c.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()

	err = json.NewEncoder(conn).Encode(req)
	if err == nil {
		err = read(conn)
	}
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("no answer: %w", ctx.Err())
	}
	return err
}

// dial uses the process id only as part of the socket's name, since it means nothing in another container.
func (c Control) dial(ctx context.Context) (net.Conn, error) {
	pidFile, err := os.ReadFile(filepath.Join(c.RunDir, "ovs-vswitchd.pid"))
	if err != nil {
		return nil, fmt.Errorf("it is not running, or runs without --pidfile: %w", err)
	}
	pid := strings.TrimSpace(string(pidFile))
	socket := filepath.Join(c.RunDir, "ovs-vswitchd."+pid+".ctl")
	var dialer net.Dialer
	return dialer.DialContext(ctx, "unix", socket)
}

// Version asks for the version. It returns the unknown version if it cannot read the answer.
func (c Control) Version(ctx context.Context) (Version, error) {
	output, err := c.Run(ctx, "version")
	return ParseVersion(output), err
}
