package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/plait-net/plait/pkg/internal/nearest"
)

// workload is what Deployments, Jobs and the like have in common.
type workload struct {
	Spec struct {
		Selector *metav1.LabelSelector `json:"selector"`
	} `json:"spec"`
}

// selectedPods returns the running pods that a workload or a Service selects, ready ones first.
func (o *options) selectedPods(ctx context.Context, ref reference) ([]endpoint, error) {
	namespace, err := o.namespaceOf(ref)
	if err != nil {
		return nil, err
	}
	fullName := namespace + "/" + ref.name
	title := ref.resource.title + " " + fullName
	c, err := o.cluster()
	if errors.Is(err, errNoCluster) {
		return nil, fmt.Errorf("finding the pods of %s needs a kubeconfig; give one with --kubeconfig, or name a pod", title)
	}
	if err != nil {
		return nil, err
	}

	selector, err := c.podSelector(ctx, ref.resource, fullName)
	switch {
	case apierrors.IsNotFound(err):
		return nil, c.noSuchObject(ctx, ref.resource, fullName)
	case err != nil:
		return nil, fmt.Errorf("read %s: %w", title, err)
	case selector == "":
		return nil, fmt.Errorf("the %s has no selector, and so no pods", title)
	}
	return c.runningPods(ctx, title, namespace, selector)
}

// runningPods returns the running pods that the selector of an object selects, ready ones first. There is at least one.
func (c *cluster) runningPods(ctx context.Context, title, namespace, selector string) ([]endpoint, error) {
	list, err := get[corev1.PodList](ctx, c, podResource.path(namespace), query{"labelSelector": selector})
	if err != nil {
		return nil, fmt.Errorf("list the pods of %s: %w", title, err)
	}
	if len(list.Items) == 0 {
		return nil, fmt.Errorf("the %s selects no pod, with the selector %q", title, selector)
	}
	pods, err := runningEndpoints(list.Items)
	if err != nil {
		return nil, fmt.Errorf("the %s has no running pod: %w", title, err)
	}
	return pods, nil
}

// podSelector returns the label selector of a workload or a Service, or "" if it has none.
func (c *cluster) podSelector(ctx context.Context, kind *resource, fullName string) (string, error) {
	objectPath := kind.objectPath(fullName)
	if kind == serviceResource {
		s, err := get[corev1.Service](ctx, c, objectPath, nil)
		return labels.Set(s.Spec.Selector).String(), err
	}
	w, err := get[workload](ctx, c, objectPath, nil)
	if err != nil {
		return "", err
	}
	selector, err := metav1.LabelSelectorAsSelector(w.Spec.Selector)
	if err != nil {
		return "", err
	}
	return selector.String(), nil
}

// runningEndpoints returns the pods that are on the network, ready ones first. If none is, it says why the first is not.
func runningEndpoints(pods []corev1.Pod) ([]endpoint, error) {
	var serving, others []endpoint
	var firstErr error
	for _, pod := range pods {
		e, err := podEndpoint(pod)
		switch {
		case err != nil:
			firstErr = cmp.Or(firstErr, err)
		case hasReadyCondition(pod) && pod.DeletionTimestamp == nil:
			serving = append(serving, e)
		default:
			others = append(others, e)
		}
	}
	if len(serving)+len(others) == 0 {
		return nil, firstErr
	}
	return slices.Concat(serving, others), nil
}

func (c *cluster) noSuchObject(ctx context.Context, kind *resource, fullName string) error {
	// The suggestions are a courtesy, so an incomplete list will do.
	names, _ := c.objectNames(ctx, kind, "")
	if len(names) == 0 {
		// The user may only have the right to list one namespace.
		names, _ = c.objectNames(ctx, kind, namespacePart(fullName))
	}
	closest := cmp.Or(nearest.Names(fullName, names, maxSuggestions), "none")
	return fmt.Errorf("no %s is named %q; the closest names are %s", kind.title, fullName, closest)
}

// objectNames lists the first objects of a namespace, or for "" of all, by their full names.
func (c *cluster) objectNames(ctx context.Context, kind *resource, namespace string) ([]string, error) {
	objects, err := c.listMetadata(ctx, kind.path(namespace), query{"limit": strconv.Itoa(maxListedObjects)})
	var names []string
	for _, object := range objects {
		names = append(names, path.Join(object.Namespace, object.Name))
	}
	return names, err
}
