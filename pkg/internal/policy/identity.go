package policy

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/plait-net/plait/flows"
)

// An identity is a hash of all that a cluster policy can see of a pod, its namespace's labels too.
// So whether a rule selects one never changes: when labels do, their pods get another.

// workload is the pods of a namespace that have the same labels and named ports.
type workload struct {
	id        flows.Identity
	namespace *peerNamespace
	labels    Labels
	ports     []NamedPort
	addresses int
}

// peerNamespace is a namespace that has pods.
type peerNamespace struct {
	id        flows.Identity
	labels    Labels
	workloads map[flows.Identity]*workload
}

// identities says who has each pod address in the cluster.
type identities struct {
	// byAddress has nil for a pod that is not known, or whose namespace is not.
	byAddress  map[netip.Addr]*workload
	namespaces map[flows.Identity]*peerNamespace
}

func newIdentities() identities {
	return identities{byAddress: map[netip.Addr]*workload{}, namespaces: map[flows.Identity]*peerNamespace{}}
}

// identityChanges is the workloads that have come and gone.
type identityChanges struct {
	added, removed []*workload
}

// hashOf is one that a tenant cannot steer to another's value. It is never 0, whichever bits are left out.
func hashOf(text string) uint64 {
	const topBit = 1 << 63
	sum := sha256.Sum256([]byte(text))
	return binary.BigEndian.Uint64(sum[:]) | topBit
}

// set takes the pod that has an address, or nil, and its namespace's labels. It reports whether the identity has changed.
func (x identities) set(addr netip.Addr, pod *Pod, namespace Labels, changes *identityChanges) bool {
	old, hadPod := x.byAddress[addr]
	hasPod := pod != nil && pod.Namespace != ""
	var next *workload
	if hasPod && pod.isKnown() && namespace.known() {
		next = x.join(pod, namespace, changes)
	}
	if old != nil {
		x.leave(old, changes)
	}
	if hasPod {
		x.byAddress[addr] = next
	} else {
		delete(x.byAddress, addr)
	}
	return hadPod != hasPod || old != next
}

func (x identities) join(pod *Pod, namespaceLabels Labels, changes *identityChanges) *workload {
	id := flows.Identity{Kind: flows.KnownPod, Namespace: hashOf(pod.Namespace + "\n" + namespaceLabels.text.Value())}
	namespace := x.namespaces[id]
	if namespace == nil {
		namespace = &peerNamespace{id: id, labels: namespaceLabels, workloads: map[flows.Identity]*workload{}}
		x.namespaces[id] = namespace
	}
	id.Workload = hashOf(fmt.Sprint(pod.Labels.text.Value(), "\n", pod.Ports))
	w := namespace.workloads[id]
	if w == nil {
		w = &workload{id: id, namespace: namespace, labels: pod.Labels, ports: pod.Ports}
		namespace.workloads[id] = w
		changes.added = append(changes.added, w)
	}
	w.addresses++
	return w
}

func (x identities) leave(w *workload, changes *identityChanges) {
	w.addresses--
	if w.addresses > 0 {
		return
	}
	delete(w.namespace.workloads, w.id)
	if len(w.namespace.workloads) == 0 {
		delete(x.namespaces, w.namespace.id)
	}
	changes.removed = append(changes.removed, w)
}

// at returns the identity at an address, unless no pod has it.
func (x identities) at(addr netip.Addr) (flows.Identity, bool) {
	w, hasPod := x.byAddress[addr]
	if w == nil {
		return flows.Identity{Kind: flows.UnknownPod}, hasPod
	}
	return w.id, true
}
