package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/plait-net/plait/pkg/api"
)

// chooseFilter turns --namespace and --pod into the request's filter.
func (w *watchOptions) chooseFilter(ctx context.Context) error {
	w.request.Namespace = w.namespace
	if w.pod == "" {
		return nil
	}
	ref, err := parseReference(w.pod)
	if err != nil {
		return fmt.Errorf("--pod: %w", err)
	}
	// A namespace may be called cnp, and earlier releases read it so.
	isClusterPolicy := ref.resource == clusterPolicyResource && !ref.mayBeNamespaced()
	if ref.resource == nodeResource || ref.resource == policyResource || isClusterPolicy {
		return ref.wrongKind("a pod, a workload or a Service")
	}
	pods, err := w.findSwitchPods(ctx, w.pod)
	switch {
	case ref.is(podResource) && errors.As(err, new(noSuchPodError)):
		// It may be gone, have yet to start, or run on a node that cannot be asked.
		printError(fmt.Errorf("%w; looking for that name all the same", err))
		name, err := w.fullNameOf(ref)
		w.request.Pods = []string{name}
		return err
	case ref.is(podResource) && err != nil:
		return err
	case err == nil && (ref.is(podResource) || pods[0].name == w.pod):
		w.request.Pods = []string{pods[0].name}
		return nil
	}
	// A workload need not have a running pod.
	workload, selectorErr := w.findWorkload(ctx, ref)
	if selectorErr != nil {
		return cmp.Or(err, selectorErr) // the first has the closest names
	}
	w.workload = workload
	w.request.Namespace = cmp.Or(w.namespace, workload.namespace)
	return nil
}

// workloadPods knows which pods are a workload's or a Service's.
type workloadPods struct {
	cluster         *cluster
	namespace, name string
	selector        labels.Selector
	// has is by namespace/name, for the pods that were asked about.
	has map[string]bool
}

func (w *watchOptions) findWorkload(ctx context.Context, ref reference) (*workloadPods, error) {
	namespace, err := w.namespaceOf(ref)
	if err != nil {
		return nil, err
	}
	c, err := w.cluster()
	if err != nil {
		return nil, err
	}
	text, err := c.podSelector(ctx, ref.resource, namespace+"/"+ref.name)
	if err != nil || text == "" {
		return nil, cmp.Or(err, errors.New("it has no selector"))
	}
	selector, err := labels.Parse(text)
	if err != nil {
		return nil, err
	}
	return &workloadPods{cluster: c, namespace: namespace, name: ref.name, selector: selector, has: map[string]bool{}}, nil
}

// selects applies the part of the filter that the agents cannot.
func (w *watchOptions) selects(ctx context.Context, event api.Event) bool {
	return w.workload == nil || w.workload.includes(ctx, event.Source) || w.workload.includes(ctx, event.Destination)
}

// includes reads the labels of each pod that it has not met, so that a watch outlasts a rollout.
// A pod that is gone goes by its name, which a controller begins with its own.
func (p *workloadPods) includes(ctx context.Context, party api.Party) bool {
	name, inNamespace := strings.CutPrefix(party.Name, p.namespace+"/")
	if party.Kind != api.PartyPod || !inNamespace || unfitForPath(name) {
		return false
	}
	if has, met := p.has[party.Name]; met {
		return has
	}
	pod, err := get[metav1.PartialObjectMetadata](ctx, p.cluster, podResource.path(p.namespace)+"/"+name, nil)
	p.has[party.Name] = p.selector.Matches(labels.Set(pod.Labels))
	if err != nil && ctx.Err() == nil {
		printError(fmt.Errorf("going by the name of pod %s, for want of its labels: %w", party.Name, err))
		p.has[party.Name] = strings.HasPrefix(name, p.name+"-")
	}
	return p.has[party.Name]
}
