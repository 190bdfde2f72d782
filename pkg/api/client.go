package api

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"time"
)

// Client calls an agent. Each of its errors is an *Error.
type Client struct {
	socket string
}

// NewClient returns a client for the agent that listens on a unix socket.
func NewClient(socket string) *Client { return &Client{socket: socket} }

// Status returns the agent's state.
func (c *Client) Status(ctx context.Context) (status Status, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/status", nil, &status)
	return status, err
}

// Nodes returns the cluster's nodes, by name.
func (c *Client) Nodes(ctx context.Context) (nodes []Node, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/nodes", nil, &nodes)
	return nodes, err
}

// Pods returns the node's pods, by address.
func (c *Client) Pods(ctx context.Context) (pods []Pod, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/pods", nil, &pods)
	return pods, err
}

// vocabulary is the newest that package openflow has.
const vocabulary = "2"

// Flows returns the flows that the agent wants, in the syntax of ovs-ofctl. What a newer agent has
// beyond this release is in hexadecimal, just as openflow.Flow.String would write it.
func (c *Client) Flows(ctx context.Context) (flows []string, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/flows?vocabulary="+vocabulary, nil, &flows)
	return flows, err
}

// Policies returns the NetworkPolicies that select the node's pods, by name.
func (c *Client) Policies(ctx context.Context) (policies []Policy, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/policies", nil, &policies)
	return policies, err
}

// EgressRule returns the id of a rule that allows a connection, or 0 if none does.
func (c *Client) EgressRule(ctx context.Context, connection Connection) (id uint32, err error) {
	err = c.call(ctx, http.MethodPost, "/v1/egress-rule", connection, &id)
	return id, err
}

// Add returns once the pod's flows are in the switch. It may be repeated.
// If leased is not nil, it may be called before that with the likely result.
func (c *Client) Add(ctx context.Context, request AddRequest, leased func(Interface)) (result Interface, err error) {
	err = c.callWithHints(ctx, http.MethodPost, "/v1/pods", request, &result, func(header http.Header) {
		var early Interface
		if leased != nil && json.Unmarshal([]byte(header.Get(HeaderInterface)), &early) == nil {
			leased(early)
		}
	})
	return result, err
}

// Check fails unless the pod is attached.
func (c *Client) Check(ctx context.Context, a Attachment) (result Interface, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/pods/"+a.Link(), nil, &result)
	return result, err
}

// Delete removes a pod, if it exists.
func (c *Client) Delete(ctx context.Context, a Attachment) error {
	return c.call(ctx, http.MethodDelete, "/v1/pods/"+a.Link(), nil, nil)
}

// Collect removes all pods but the given ones.
func (c *Client) Collect(ctx context.Context, keep []Attachment) error {
	return c.call(ctx, http.MethodPost, "/v1/gc", append([]Attachment{}, keep...), nil)
}

// Pause suspends repair for a time. Zero resumes it.
func (c *Client) Pause(ctx context.Context, d time.Duration) error {
	return c.call(ctx, http.MethodPost, "/v1/pause?for="+url.QueryEscape(d.String()), nil, nil)
}

func (c *Client) call(ctx context.Context, method, path string, in, out any) error {
	return c.callWithHints(ctx, method, path, in, out, func(http.Header) {})
}

// callWithHints gives hint the header of each interim response.
func (c *Client) callWithHints(ctx context.Context, method, path string, in, out any, hint func(http.Header)) error {
	body, err := json.Marshal(in)
	if err != nil {
		return &Error{CodeInvalid, err.Error()}
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://plaitd"+path, bytes.NewReader(body))
	if err != nil {
		return &Error{CodeInvalid, err.Error()}
	}
	status, body, err := c.exchange(ctx, request, hint)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return &Error{CodeInvalid, fmt.Sprintf("only root may use %s", c.socket)}
	case err != nil:
		return &Error{CodeUnavailable, fmt.Sprintf("the Plait agent does not answer: %v", err)}
	case status != http.StatusOK:
		failure := &Error{CodeInternal, fmt.Sprintf("the Plait agent answered %d %s", status, http.StatusText(status))}
		_ = json.Unmarshal(body, failure)
		return failure
	case out == nil:
		return nil
	}
	if err := json.Unmarshal(body, out); err != nil {
		return &Error{CodeInternal, fmt.Sprintf("read the Plait agent's answer: %v", err)}
	}
	return nil
}

// exchange does without an http.Transport, which would slow the plugin's start for every pod.
func (c *Client) exchange(ctx context.Context, request *http.Request, hint func(http.Header)) (status int, body []byte, err error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.socket)
	if err != nil {
		return 0, nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	replies := bufio.NewReader(conn)
	for err = request.Write(conn); err == nil; {
		var reply *http.Response
		if reply, err = http.ReadResponse(replies, request); err != nil {
			break
		}
		body, err = io.ReadAll(reply.Body)
		if _ = reply.Body.Close(); err == nil && reply.StatusCode >= http.StatusOK {
			return reply.StatusCode, body, nil
		}
		hint(reply.Header)
	}
	return 0, nil, cmp.Or(ctx.Err(), err)
}
