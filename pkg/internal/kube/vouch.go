package kube

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// vouchedResource returns a resource whose lists count only while the cluster has the agent's Node.
func vouchedResource[T any](c *Client, node string, h *health, kind, path string, decode func(*decoder, []byte) T) resource[T] {
	vouch := func(ctx context.Context, h *health) error { return c.requireNode(ctx, node, kind, h) }
	return resource[T]{client: c, node: node, kind: kind, path: path, decode: decode, health: h, vouch: vouch}
}

// requireNode refuses the lists of a cluster that lacks this node, such as one whose etcd has come back empty. Taking
// them would end every policy and Service while the pods still run. h is that of the list's watch, which shows why it waits.
func (c *Client) requireNode(ctx context.Context, node, kind string, h *health) error {
	const pollEvery, patience = 100 * time.Millisecond, time.Minute
	before := c.Self()
	found, err := c.listNode(ctx, node, h)
	if err != nil || len(found.Items) > 0 {
		return err
	}
	err = fmt.Errorf("the cluster has no Node %q, so its %s are not read", node, kind)
	h.setContentErr(err)
	// The error makes the reflector list again, which is of no use until the Node is back.
	appeared := func(context.Context) (bool, error) { return c.Self() != before, nil }
	_ = wait.PollUntilContextTimeout(ctx, pollEvery, patience, true, appeared)
	return err
}
