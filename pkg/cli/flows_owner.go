package cli

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// owner is a pod, a peer, a policy or a Service whose flows the user asks for.
type owner struct {
	kind string
	// names has one name, or one for each pod of a workload.
	names []string
	// readings has what the name of a policy or a Service may stand for. See chooseReading.
	readings []string
}

// findOwners reads --pod, --peer, --policy and --service.
func (f *flowsOptions) findOwners(ctx context.Context) error {
	if f.pod != "" {
		names, err := f.findPodOwners(ctx)
		if err != nil {
			return err
		}
		f.owners = append(f.owners, owner{kind: inspect.KindPod, names: names})
	}
	if f.peer != "" {
		name, err := parseNodeName(f.peer)
		if err != nil {
			return fmt.Errorf("--peer: %w", err)
		}
		f.owners = append(f.owners, owner{kind: inspect.KindPeer, names: []string{name}})
	}
	if err := f.addPolicyOwner(); err != nil {
		return err
	}
	return f.addOwner(inspect.KindService, f.service, serviceResource)
}

// findPodOwners returns the names that the pods of --pod have on their nodes.
func (f *flowsOptions) findPodOwners(ctx context.Context) ([]string, error) {
	ref, err := parseReference(f.pod)
	if err != nil {
		return nil, err
	}
	// One pod on a known node needs no search, and in a watch it may yet appear.
	if f.node != "" && ref.is(podResource) && !ref.mayBeNamespaced() {
		fullName, err := f.fullNameOf(ref)
		return []string{nameOnNode(fullName)}, err
	}
	f.pods, err = f.findSwitchPods(ctx, f.pod)
	return namesOnNodes(f.pods), err
}

func (f *flowsOptions) addOwner(kind, text string, r *resource) error {
	if text == "" {
		return nil
	}
	readings, err := f.readings(text, r)
	if err != nil {
		return err
	}
	f.owners = append(f.owners, owner{kind: kind, names: readings[len(readings)-1:], readings: readings})
	return nil
}

// chooseReading takes the first reading of a name that has flows. If none has, the last one stays.
func (o *owner) chooseReading(all []inspect.Flow) {
	for _, reading := range o.readings {
		candidate := owner{kind: o.kind, names: []string{reading}}
		if slices.ContainsFunc(all, candidate.owns) {
			*o = candidate
			return
		}
	}
}

// isAddress reports whether an owner is given by its address, as peers are while the agent is down.
func (o *owner) isAddress() bool {
	_, err := netip.ParseAddr(o.names[0])
	return err == nil
}

// flowKind returns the kind of flows whose owners must be known to find this one's.
func (o *owner) flowKind() string {
	if o.kind == inspect.KindPolicy && strings.HasPrefix(o.names[0], clusterPolicyPrefix) {
		return inspect.KindClusterPolicy
	}
	return o.kind
}

func (o *owner) owns(flow inspect.Flow) bool {
	return slices.ContainsFunc(ownerNames(flow, o.kind), func(name string) bool { return slices.Contains(o.names, name) })
}

// ownerNames returns a flow's owners of one kind. Only policies share flows.
func ownerNames(flow inspect.Flow, kind string) []string {
	switch {
	case kind == inspect.KindPolicy:
		return policyNames(flow)
	case flow.Owner == "":
		return nil
	case kind == flow.Kind, kind == inspect.KindService && flow.Kind == inspect.KindLearned:
		return []string{flow.Owner}
	case flow.Kind == inspect.KindSizeLimit && (kind == inspect.KindPeer || kind == inspect.KindPod):
		return []string{flow.Owner}
	}
	return nil
}
