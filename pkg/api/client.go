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

// vocabulary is the newest version of the flows' text that package openflow writes. See openflow.Flow.Text.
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

// ClusterPolicies returns the ClusterNetworkPolicies that select the node's pods, in the order in which they are applied.
func (c *Client) ClusterPolicies(ctx context.Context) (policies []ClusterPolicy, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/cluster-policies", nil, &policies)
	return policies, err
}

// Services returns those that the node serves or has refused, by name. With a name, which is
// namespace/name, it returns only that one, if it exists.
func (c *Client) Services(ctx context.Context, name string) (services []Service, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/services?name="+url.QueryEscape(name), nil, &services)
	return services, err
}

// EgressRule returns the id of a rule that allows a connection, or 0 if none does.
func (c *Client) EgressRule(ctx context.Context, connection Connection) (id uint32, err error) {
	err = c.call(ctx, http.MethodPost, "/v1/egress-rule", connection, &id)
	return id, err
}

// Connections returns those that the node's switch has open.
func (c *Client) Connections(ctx context.Context, filter Filter) (connections Connections, err error) {
	err = c.call(ctx, http.MethodPost, "/v1/connections", filter, &connections)
	return connections, err
}

// Watch hands each line of a watch to see, until the watch or ctx ends.
func (c *Client) Watch(ctx context.Context, request WatchRequest, see func(Sighting)) error {
	return c.exchange(ctx, http.MethodPost, "/v1/watch", request, func(http.Header) {}, func(body io.Reader) error {
		lines := json.NewDecoder(body)
		for {
			var sighting Sighting
			switch err := lines.Decode(&sighting); {
			case errors.Is(err, io.EOF):
				return nil
			case err != nil:
				return err
			}
			see(sighting)
		}
	})
}

// Add returns once the pod's flows are in the switch. It may be repeated.
// If leased is not nil, it may be called before that with the likely result.
func (c *Client) Add(ctx context.Context, request AddRequest, leased func(Interface)) (result Interface, err error) {
	onInterim := func(header http.Header) {
		if leased == nil {
			return
		}
		var likely Interface
		if err := json.Unmarshal([]byte(header.Get(HeaderInterface)), &likely); err == nil {
			leased(likely)
		}
	}
	err = c.callWithInterim(ctx, http.MethodPost, "/v1/pods", request, &result, onInterim)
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
	if keep == nil {
		keep = []Attachment{} // JSON has an empty list then, not null
	}
	return c.call(ctx, http.MethodPost, "/v1/gc", keep, nil)
}

// Pause suspends repair for a time. Zero resumes it.
func (c *Client) Pause(ctx context.Context, d time.Duration) error {
	return c.call(ctx, http.MethodPost, "/v1/pause?for="+url.QueryEscape(d.String()), nil, nil)
}

// call sends in as JSON, and decodes the answer into out unless that is nil.
func (c *Client) call(ctx context.Context, method, path string, in, out any) error {
	return c.callWithInterim(ctx, method, path, in, out, func(http.Header) {})
}

// callWithInterim is call, and also gives onInterim the header of each interim (1xx) response.
func (c *Client) callWithInterim(ctx context.Context, method, path string, in, out any, onInterim func(http.Header)) error {
	var body []byte
	err := c.exchange(ctx, method, path, in, onInterim, func(r io.Reader) (err error) {
		body, err = io.ReadAll(r)
		return err
	})
	if err != nil || out == nil {
		return err
	}
	if err := json.Unmarshal(body, out); err != nil {
		return &Error{Code: CodeInternal, Message: fmt.Sprintf("read the Plait agent's answer: %v", err)}
	}
	return nil
}

// exchange sends in as JSON, and has read take the body of a success.
func (c *Client) exchange(
	ctx context.Context, method, path string, in any, onInterim func(http.Header), read func(io.Reader) error,
) error {
	request, err := newRequest(ctx, method, path, in)
	if err != nil {
		return &Error{Code: CodeInvalid, Message: err.Error()}
	}
	var refusal *Error
	err = c.roundTrip(ctx, request, onInterim, func(response *http.Response) error {
		if response.StatusCode == http.StatusOK {
			return read(response.Body)
		}
		body, err := io.ReadAll(response.Body)
		refusal = decodeError(response.StatusCode, body)
		return err
	})
	switch {
	case errors.Is(err, fs.ErrPermission):
		return &Error{Code: CodeInvalid, Message: fmt.Sprintf("only root may use %s", c.socket)}
	case err != nil:
		return &Error{Code: CodeUnavailable, Message: fmt.Sprintf("the Plait agent does not answer: %v", cmp.Or(ctx.Err(), err))}
	case refusal != nil:
		return refusal
	}
	return nil
}

func newRequest(ctx context.Context, method, path string, in any) (*http.Request, error) {
	body, err := json.Marshal(in)
	if err != nil {
		return nil, err
	}
	return http.NewRequestWithContext(ctx, method, "http://plaitd"+path, bytes.NewReader(body))
}

// decodeError returns the Error in the body of a failure. If the body holds none, the error names the HTTP status.
func decodeError(status int, body []byte) *Error {
	failure := &Error{
		Code:    CodeInternal,
		Message: fmt.Sprintf("the Plait agent answered %d %s", status, http.StatusText(status)),
	}
	_ = json.Unmarshal(body, failure)
	return failure
}

// roundTrip sends a request on a new connection, and gives the final response to onFinal.
// It does without an http.Transport, which would slow the plugin's start for every pod.
func (c *Client) roundTrip(
	ctx context.Context, request *http.Request, onInterim func(http.Header), onFinal func(*http.Response) error,
) error {
	var dialer net.Dialer
	conn, err := dialer.DialContext(ctx, "unix", c.socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	// Closing the connection interrupts a read or a write.
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()

	if err := request.Write(conn); err != nil {
		return err
	}
	responses := bufio.NewReader(conn)
	for {
		response, err := http.ReadResponse(responses, request) //nolint:bodyclose // closing the connection does that
		if err != nil {
			return err
		}
		if response.StatusCode >= http.StatusOK {
			return onFinal(response)
		}
		onInterim(response.Header)
	}
}
