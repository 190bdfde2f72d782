package netpol

import (
	"context"
	"errors"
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

// podKey is all that makes a pod the same to its policies.
type podKey struct {
	link, name, uid string
	address         netip.Addr
}

func keyOf(pod pods.Pod) podKey {
	return podKey{link: pod.Link, name: pod.Name, uid: pod.UID, address: pod.Addresses[0]}
}

// waiter knows which pods' policies are not in force yet.
type waiter struct {
	// needs has the first version of the host's rules with each pod. A pod waits for
	// that one, since in a busy cluster the host never has the latest.
	needs map[podKey]hostVersion
	// awaitList has the addresses of the pods whose policies wait for the list of all Pods.
	awaitList []netip.Addr
}

// compiled takes the pods that a version of the rules was made for, and those of them that wait for the list of all Pods.
func (w *waiter) compiled(list []pods.Pod, version hostVersion, awaitList []netip.Addr) {
	needs := make(map[podKey]hostVersion, len(list))
	for _, pod := range list {
		first, known := w.needs[keyOf(pod)]
		lackedPeers := slices.Contains(w.awaitList, pod.Addresses[0])
		if !known || lackedPeers || first.store != version.store {
			first = version
		}
		needs[keyOf(pod)] = first
	}
	w.needs = needs
	w.awaitList = awaitList
}

// waiting returns the pods whose policies are not in force, by link.
func (w *waiter) waiting(list []pods.Pod, enforced hostVersion) map[string]error {
	waiting := map[string]error{}
	for _, pod := range list {
		need, compiled := w.needs[keyOf(pod)]
		switch {
		case slices.Contains(w.awaitList, pod.Addresses[0]):
			waiting[pod.Link] = errLacksLists
		case !compiled || !enforced.includes(need):
			waiting[pod.Link] = errNotInForce
		}
	}
	return waiting
}
