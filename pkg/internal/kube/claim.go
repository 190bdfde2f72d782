package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/plait-net/plait/pkg/api"
)

// subnetPatch applies only to the version of the Node that it names.
type subnetPatch struct {
	Metadata struct {
		ResourceVersion string `json:"resourceVersion"`
		// Annotations has nil for one that is to be removed.
		Annotations map[string]*string `json:"annotations"`
	} `json:"metadata"`
	Spec struct {
		PodCIDR  netip.Prefix   `json:"podCIDR,omitzero"`
		PodCIDRs []netip.Prefix `json:"podCIDRs,omitempty"`
	} `json:"spec,omitzero"`
}

// ClaimSubnets replaces a Node's claim, or withdraws it if there are no subnets.
// It fails with a conflict if the Node has changed since it was read.
func (c *Client) ClaimSubnets(ctx context.Context, node Holder, subnets []netip.Prefix) error {
	patch := patchWithoutClaim(node)
	if len(subnets) > 0 {
		claim := formatClaim(subnets)
		patch.Metadata.Annotations[api.AnnotationSubnetClaim] = &claim
	}
	return c.patchSubnets(ctx, node.Name, patch)
}

// TakeSubnets turns a Node's claim into its podCIDRs, in one step.
// It fails with a conflict if the Node has changed since it was read.
func (c *Client) TakeSubnets(ctx context.Context, node Holder) error {
	patch := patchWithoutClaim(node)
	patch.Spec.PodCIDR = node.Claim[0]
	patch.Spec.PodCIDRs = node.Claim
	return c.patchSubnets(ctx, node.Name, patch)
}

func patchWithoutClaim(node Holder) (patch subnetPatch) {
	patch.Metadata.ResourceVersion = node.Version
	patch.Metadata.Annotations = map[string]*string{api.AnnotationSubnetClaim: nil}
	return patch
}

func (c *Client) patchSubnets(ctx context.Context, name string, patch subnetPatch) error {
	body, err := json.Marshal(patch)
	if err == nil {
		err = c.rest.Patch(types.MergePatchType).AbsPath(nodesPath, name).Body(body).Do(ctx).Error()
	}
	if err != nil {
		return fmt.Errorf("give Node %s a subnet: %w", name, err)
	}
	return nil
}

func formatClaim(subnets []netip.Prefix) string {
	texts := make([]string, len(subnets))
	for i, subnet := range subnets {
		texts[i] = subnet.String()
	}
	return strings.Join(texts, ",")
}

// parseClaim returns nil for a text that no agent would write, since no agent takes such a claim either.
func parseClaim(text string) (subnets []netip.Prefix) {
	const families = 2
	for _, part := range strings.SplitN(text, ",", families) {
		subnet, err := netip.ParsePrefix(part)
		if err != nil || subnet != subnet.Masked() {
			return nil
		}
		subnets = append(subnets, subnet)
	}
	return subnets
}
