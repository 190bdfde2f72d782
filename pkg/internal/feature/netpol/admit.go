package netpol

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/pods"
)

var (
	errBehind     = errors.New("the API server is not down, and the policies have yet to be read again")
	errNotInForce = errors.New("its policies are not in force yet")
	errLacksLists = errors.New("its policies wait for the list of all Pods, Nodes or Services from the API server")
)

// Admit lets a pod in once it can be said which policies select it. An audited pod need not wait for that.
func (n *netpol) Admit(ctx context.Context, request api.AddRequest) error {
	src := n.source.Load()
	settings := n.deps.Engine.State().Settings
	if src == nil || settings.NetworkPolicy == config.PolicyOff || settings.Audits(request.Namespace) {
		return nil
	}
	if src.watch.Behind(ctx) {
		return errBehind
	}
	var unknown error
	n.deps.Engine.Await(ctx, func(*engine.State) bool {
		unknown = src.store.Knows(request.Namespace, request.Name, request.UID)
		return unknown == nil
	})
	return unknown
}

// waiter knows which pods' policies are not in force yet.
type waiter struct {
	// pods has those of the last compile, by link.
	pods map[string]*waitingPod
	// compiles counts those.
	compiles int
	// awaitList has the addresses of the pods whose policies wait for the list of all Pods.
	awaitList []netip.Addr
}

type waitingPod struct {
	key podKey
	// needs is the first version of the host's rules with the pod. It waits for
	// that one, since in a busy cluster the host never has the latest.
	needs hostVersion
	// compile is the last that it was part of.
	compile int
}

// podKey is all that makes a pod the same to its policies, beside its link.
type podKey struct {
	name, uid string
	address   netip.Addr
}

func keyOf(pod pods.Pod) podKey {
	return podKey{name: pod.Name, uid: pod.UID, address: pod.Addresses[0]}
}

// compiled takes the pods that a version of the rules was made for, and those of them that wait for the list of all Pods.
func (w *waiter) compiled(list []pods.Pod, version hostVersion, awaitList []netip.Addr) {
	if w.pods == nil {
		w.pods = map[string]*waitingPod{}
	}
	w.compiles++
	for _, pod := range list {
		known := w.pods[pod.Link]
		lackedPeers := slices.Contains(w.awaitList, pod.Addresses[0])
		if known == nil || known.key != keyOf(pod) || lackedPeers || known.needs.store != version.store {
			known = &waitingPod{key: keyOf(pod), needs: version}
			w.pods[pod.Link] = known
		}
		known.compile = w.compiles
	}
	maps.DeleteFunc(w.pods, func(_ string, pod *waitingPod) bool { return pod.compile != w.compiles })
	w.awaitList = awaitList
}

// waiting returns the pods whose policies are not in force, by link.
func (w *waiter) waiting(list []pods.Pod, enforced hostVersion) map[string]error {
	waiting := map[string]error{}
	for _, pod := range list {
		compiled := w.pods[pod.Link]
		switch {
		case slices.Contains(w.awaitList, pod.Addresses[0]):
			waiting[pod.Link] = errLacksLists
		case compiled == nil || compiled.key != keyOf(pod) || !enforced.includes(compiled.needs):
			waiting[pod.Link] = errNotInForce
		}
	}
	return waiting
}
