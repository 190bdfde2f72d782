package cli

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/plait-net/plait/pkg/internal/suggest"
)

// maxOwnerDepth reaches a Deployment through its ReplicaSet, and a CronJob through its Job.
const maxOwnerDepth = 2

// ownerKey is a pod's own controller.
type ownerKey struct {
	namespace string
	kind      string
	name      string
}

// controller is what is read of a pod's owner.
type controller struct {
	metav1.ObjectMeta `json:"metadata"`
	workload
}

// ownerOf reads each controller once.
func (r *podRecord) ownerOf(ctx context.Context, pod corev1.Pod) suggest.Owner {
	ref := metav1.GetControllerOf(&pod)
	if ref == nil {
		return suggest.Owner{}
	}
	key := ownerKey{namespace: pod.Namespace, kind: ref.Kind, name: ref.Name}
	r.mu.Lock()
	owner, known := r.owners[key]
	r.mu.Unlock()
	if known {
		return owner
	}

	owner = r.readOwner(ctx, pod.Namespace, ref)
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.owners) < maxRecordedPods {
		r.owners[key] = owner
	}
	return owner
}

// readOwner goes up as far as it can read, and takes the last selector on the way.
func (r *podRecord) readOwner(ctx context.Context, namespace string, ref *metav1.OwnerReference) suggest.Owner {
	var owner suggest.Owner
	for depth := 0; ref != nil && depth < maxOwnerDepth; depth++ {
		owner.Kind = ref.Kind
		owner.Name = ref.Name
		group := schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind).Group
		kind := resourceNamed(ref.Kind + "." + group)
		if !slices.Contains(workloadResources, kind) || unfitForPath(ref.Name) {
			break
		}
		object, err := get[controller](ctx, r.cluster, kind.path(namespace)+"/"+ref.Name, nil)
		if err != nil {
			if !apierrors.IsNotFound(err) {
				r.fail("read the "+kind.plural+" of "+namespace+", so their pods' own labels are used", err)
			}
			break
		}
		owner.Selector = object.Spec.Selector
		ref = metav1.GetControllerOf(&object)
	}
	return owner
}
