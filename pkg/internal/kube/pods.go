package kube

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/plait-net/plait/pkg/internal/policy"
)

// PodsOn lists the Pods of one node, from the API server's cache.
func (c *Client) PodsOn(ctx context.Context, node string) ([]*policy.Pod, error) {
	pods := resource[*policy.Pod]{
		client:   c,
		kind:     "Pods",
		path:     podsPath,
		selector: fields.OneTermEqualSelector("spec.nodeName", node).String(),
		decode:   decodePod,
		health:   &health{},
	}
	result, err := pods.list(ctx, metav1.ListOptions{ResourceVersion: "0"})
	if err != nil {
		return nil, err
	}
	var all []*policy.Pod
	for _, item := range result.(*list).Items {
		all = append(all, item.(*object[*policy.Pod]).value)
	}
	return all, nil
}
