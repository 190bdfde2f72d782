package cli

import (
	"context"
	"errors"
	"fmt"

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
	pods, err := w.findSwitchPods(ctx, w.pod)
	switch {
	case ref.is(podResource) && errors.As(err, new(noSuchPodError)):
		// It may be gone, have yet to start, or run on a node that cannot be asked.
		printError(fmt.Errorf("%w; looking for that name all the same", err))
		name, err := w.fullNameOf(ref)
		w.request.Pods = []string{name}
		return err
	case err != nil:
		return err
	case ref.is(podResource):
		w.request.Pods = []string{pods[0].name}
		return nil
	}
	w.workload = &workloadPods{namespace: namespacePart(pods[0].name), has: map[string]bool{}}
	w.workload.add(pods)
	if w.request.Namespace == "" {
		w.request.Namespace = w.workload.namespace
	}
	return nil
}

// workloadPods knows which pods of a namespace are a workload's.
type workloadPods struct {
	namespace string
	has       map[string]bool
}

func (p *workloadPods) add(pods []endpoint) {
	for _, pod := range pods {
		p.has[pod.name] = true
	}
}

// selects applies the part of the filter that the agents cannot.
func (w *watchOptions) selects(ctx context.Context, event api.Event) bool {
	return w.workload == nil || w.isOfWorkload(ctx, event.Source) || w.isOfWorkload(ctx, event.Destination)
}

// isOfWorkload asks the API server once about each pod that it has not met, so that a watch outlasts a rollout.
func (w *watchOptions) isOfWorkload(ctx context.Context, party api.Party) bool {
	if party.Kind != api.PartyPod || party.Namespace() != w.workload.namespace {
		return false
	}
	if _, met := w.workload.has[party.Name]; !met {
		w.workload.has[party.Name] = false
		pods, err := w.findPods(ctx, w.pod)
		if err != nil && ctx.Err() == nil {
			printError(fmt.Errorf("cannot tell whether %s is a pod of %s: %w", party.Name, w.pod, err))
		}
		w.workload.add(pods)
	}
	return w.workload.has[party.Name]
}
