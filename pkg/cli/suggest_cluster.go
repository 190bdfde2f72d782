package cli

import (
	"context"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/plait-net/plait/pkg/internal/suggest"
)

// checkNamespace catches a mistyped name. A user who may not read namespaces does without that.
func (c *cluster) checkNamespace(ctx context.Context, namespace string) error {
	if unfitForPath(namespace) {
		return fmt.Errorf("%q cannot be the name of a namespace", namespace)
	}
	if _, err := c.fetch(ctx, "/api/v1/namespaces/"+namespace, nil); apierrors.IsNotFound(err) {
		return fmt.Errorf("no namespace is named %q", namespace)
	}
	return nil
}

// readSurroundings adds the cluster's DNS and the namespace's policies, or else why they cannot be read.
func (c *cluster) readSurroundings(ctx context.Context, found *suggest.Cluster) {
	check := func(what string, err error) {
		if err != nil {
			found.Failures = append(found.Failures, fmt.Sprintf("list %s: %v", what, err))
		}
	}
	services, err := get[corev1.ServiceList](ctx, c, serviceResource.path(suggest.DNSNamespace), nil)
	check("the Services, for DNS", err)
	daemonSets, err := get[appsv1.DaemonSetList](ctx, c, resourceNamed("daemonset").path(suggest.DNSNamespace), nil)
	check("the DaemonSets, for NodeLocal DNSCache", err)
	found.DNS = suggest.FindDNS(services.Items, daemonSets.Items)

	policies, err := get[metav1.PartialObjectMetadataList](ctx, c, policyResource.path(found.Namespace), nil)
	check("the existing policies", err)
	for _, policy := range policies.Items {
		found.Policies = append(found.Policies, policy.Name)
	}
}
