package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// clusterPolicyPrefix sets a ClusterNetworkPolicy's name apart from a NetworkPolicy's namespace/name.
// No namespace has a capital letter.
const clusterPolicyPrefix = "ClusterNetworkPolicy/"

// addPolicyOwner reads --policy.
func (f *flowsOptions) addPolicyOwner() error {
	ref, err := parseReference(f.policy)
	if err != nil || ref.resource != clusterPolicyResource {
		return f.addOwner(inspect.KindPolicy, f.policy, policyResource)
	}
	name := clusterPolicyPrefix + ref.name
	readings := []string{name}
	if ref.mayBeNamespaced() {
		readings = []string{f.policy, name}
	}
	f.owners = append(f.owners, owner{kind: inspect.KindPolicy, names: []string{name}, readings: readings})
	return nil
}

// policyNames names the policies of both kinds that a flow is a part of.
func policyNames(flow inspect.Flow) []string {
	names := slices.Clone(flow.Policies)
	for _, name := range flow.ClusterPolicies {
		names = append(names, clusterPolicyPrefix+name)
	}
	return names
}

// completePolicy offers the ClusterNetworkPolicies even before their kind is typed.
func (o *options) completePolicy(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
	names, directive := o.completeNames(policyResource, clusterPolicyResource)(cmd, args, prefix)
	if _, kind := typedKind(prefix); kind == nil {
		clusterWide := o.spellings(cmd.Context(), clusterPolicyResource, clusterPolicyResource.short+"/")
		names = append(names, completions(clusterWide, prefix)...)
	}
	return names, directive
}

// nodesOfPolicy returns the nodes of the pods that --policy selects. No other node has flows for it.
func (f *flowsOptions) nodesOfPolicy(ctx context.Context) ([]string, error) {
	c, err := f.cluster()
	if err != nil {
		return nil, err
	}
	wanted := &f.owners[slices.IndexFunc(f.owners, func(o owner) bool { return o.kind == inspect.KindPolicy })]
	reading, err := c.firstPolicy(ctx, wanted.readings)
	if err != nil {
		return nil, err
	}
	wanted.names = []string{reading}
	wanted.readings = nil

	var pods []endpoint
	if kind, name := policyObject(reading); kind == clusterPolicyResource {
		pods, err = c.podsOfClusterPolicy(ctx, name)
	} else {
		pods, err = c.podsOfPolicy(ctx, name)
	}
	if err != nil {
		return nil, err
	}
	pods, err = onPodNetwork(pods)
	return nodesOf(pods), err
}

// policyObject returns the kind and the name that a reading of --policy stands for.
func policyObject(reading string) (kind *resource, fullName string) {
	if name, isClusterWide := strings.CutPrefix(reading, clusterPolicyPrefix); isClusterWide {
		return clusterPolicyResource, name
	}
	return policyResource, reading
}

// firstPolicy returns the first reading of --policy that exists.
func (c *cluster) firstPolicy(ctx context.Context, readings []string) (string, error) {
	var err error
	for _, reading := range readings {
		kind, name := policyObject(reading)
		_, err = c.fetch(ctx, kind.objectPath(name), nil)
		if err == nil {
			return reading, nil
		}
	}
	kind, name := policyObject(readings[len(readings)-1])
	if apierrors.IsNotFound(err) {
		return "", c.noSuchObject(ctx, kind, name)
	}
	return "", fmt.Errorf("read %s %s to find its nodes, or name one with --node: %w", kind.title, name, err)
}

// podsOfPolicy returns the running pods that a NetworkPolicy selects. There is at least one.
func (c *cluster) podsOfPolicy(ctx context.Context, fullName string) ([]endpoint, error) {
	title := policyResource.title + " " + fullName
	policy, err := get[networkingv1.NetworkPolicy](ctx, c, policyResource.objectPath(fullName), nil)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", title, err)
	}
	selector, err := metav1.LabelSelectorAsSelector(&policy.Spec.PodSelector)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", title, err)
	}
	return c.runningPods(ctx, title, policy.Namespace, selector.String())
}

// podsOfClusterPolicy is podsOfPolicy for a ClusterNetworkPolicy.
func (c *cluster) podsOfClusterPolicy(ctx context.Context, name string) ([]endpoint, error) {
	title := clusterPolicyResource.title + " " + name
	policy, err := get[policyv1beta1.ClusterNetworkPolicy](ctx, c, clusterPolicyResource.objectPath(name), nil)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", title, err)
	}
	selected, err := c.subjectPods(ctx, policy.Spec.Subject)
	if err != nil {
		return nil, fmt.Errorf("find the pods of %s, or name a node with --node: %w", title, err)
	}
	if len(selected) == 0 {
		return nil, fmt.Errorf("the %s selects no pod", title)
	}
	pods, err := runningEndpoints(selected)
	if err != nil {
		return nil, fmt.Errorf("the %s has no running pod: %w", title, err)
	}
	return pods, nil
}

// subjectPods lists the pods that the subject of a ClusterNetworkPolicy selects.
func (c *cluster) subjectPods(ctx context.Context, subject policyv1beta1.ClusterNetworkPolicySubject) ([]corev1.Pod, error) {
	selectors := subject.Pods
	if subject.Namespaces != nil {
		selectors = &policyv1beta1.NamespacedPod{NamespaceSelector: *subject.Namespaces}
	}
	if selectors == nil {
		return nil, errors.New("its subject is of an unknown kind")
	}
	ofNamespaces, err := metav1.LabelSelectorAsSelector(&selectors.NamespaceSelector)
	if err != nil {
		return nil, err
	}
	ofPods, err := metav1.LabelSelectorAsSelector(&selectors.PodSelector)
	if err != nil {
		return nil, err
	}

	namespaces, err := c.listMetadata(ctx, "/api/v1/namespaces", query{"labelSelector": ofNamespaces.String()})
	if err != nil {
		return nil, err
	}
	isSelected := map[string]bool{}
	for _, namespace := range namespaces {
		isSelected[namespace.Name] = true
	}
	// A few requests cost less than the Pods of the whole cluster.
	const fewNamespaces = 20
	scopes := []string{""}
	if len(isSelected) <= fewNamespaces {
		scopes = slices.Sorted(maps.Keys(isSelected))
	}
	var pods []corev1.Pod
	for _, scope := range scopes {
		list, err := get[corev1.PodList](ctx, c, podResource.path(scope), query{"labelSelector": ofPods.String()})
		if err != nil {
			return nil, err
		}
		pods = append(pods, filter(list.Items, func(pod corev1.Pod) bool { return isSelected[pod.Namespace] })...)
	}
	return pods, nil
}
