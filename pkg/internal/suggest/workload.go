package suggest

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/podname"
)

// volatileLabels are set by controllers, and differ between a workload's pods, its revisions or its runs.
var volatileLabels = []string{
	"pod-template-hash",
	"pod-template-generation",
	"rollouts-pod-template-hash",
	"controller-revision-hash",
	"controller-uid",
	"job-name",
	"apps.kubernetes.io/pod-index",
	"batch.kubernetes.io/controller-uid",
	"batch.kubernetes.io/job-completion-index",
	"batch.kubernetes.io/job-name",
	"statefulset.kubernetes.io/pod-name",
	// These two are copied from the pod's node.
	"topology.kubernetes.io/region",
	"topology.kubernetes.io/zone",
}

// changingLabels give a pod's version, or its present part in a replicated server.
// A controller's selector may keep them, since it never changes.
var changingLabels = []string{
	"version",
	"chart",
	"app.kubernetes.io/version",
	"helm.sh/chart",
	"service.istio.io/canonical-revision",
	"tags.datadoghq.com/version",
	"cnpg.io/instanceName",
	"cnpg.io/instanceRole",
	"postgres-operator.crunchydata.com/role",
	"redis-role",
	"spilo-role",
	"vault-active",
}

// changingRoles are the values of the label "role" that a failover changes. Others, such as "frontend", say what a pod is.
var changingRoles = []string{"primary", "secondary", "master", "slave", "replica", "standby", "leader", "follower"}

// bareKind stands for the owner's kind of a pod that has none.
const bareKind = "Pod"

// workload is the pods of a namespace that have one selector.
type workload struct {
	namespace string
	// kind and name are those of its first pod's owner, or of that pod itself.
	kind string
	name string
	// selector is empty if its pods have no stable label.
	selector metav1.LabelSelector
	// usesPodLabels is true if a pod has no controller that vouches for the selector.
	usesPodLabels bool
	pods          []Pod
}

func (w *workload) String() string { return w.kind + " " + w.namespace + "/" + w.name }

func (w *workload) canBeSelected() bool {
	return len(w.selector.MatchLabels)+len(w.selector.MatchExpressions) > 0
}

func (w *workload) selectorText() string { return metav1.FormatLabelSelector(&w.selector) }

// matcher returns nothing for a selector that is empty or cannot be read.
func (w *workload) matcher() labels.Selector {
	selector, err := metav1.LabelSelectorAsSelector(&w.selector)
	if err != nil || !w.canBeSelected() {
		return labels.Nothing()
	}
	return selector
}

// workloadOf returns a workload of only that pod.
func workloadOf(pod Pod) *workload {
	w := &workload{
		namespace: pod.Namespace,
		kind:      cmp.Or(pod.Owner.Kind, bareKind),
		name:      cmp.Or(pod.Owner.Name, pod.Name),
		pods:      []Pod{pod},
	}
	if pod.Owner.Selector != nil {
		w.selector = withoutVolatile(*pod.Owner.Selector)
	}
	if !w.canBeSelected() {
		w.selector = withoutVolatile(metav1.LabelSelector{MatchLabels: pod.Labels})
		maps.DeleteFunc(w.selector.MatchLabels, isChanging)
		w.usesPodLabels = true
	}
	return w
}

func isChanging(key, value string) bool {
	return slices.Contains(changingLabels, key) || key == "role" && slices.Contains(changingRoles, value)
}

// Selector returns the one by which a rule would select the pod, or "" if there is none.
func (pod Pod) Selector() string {
	w := workloadOf(pod)
	if !w.canBeSelected() {
		return ""
	}
	return w.selectorText()
}

func withoutVolatile(selector metav1.LabelSelector) metav1.LabelSelector {
	stable := selector.DeepCopy()
	maps.DeleteFunc(stable.MatchLabels, func(key, _ string) bool { return slices.Contains(volatileLabels, key) })
	stable.MatchExpressions = slices.DeleteFunc(stable.MatchExpressions, func(r metav1.LabelSelectorRequirement) bool {
		return slices.Contains(volatileLabels, r.Key)
	})
	return *stable
}

// member is a pod and its workload.
type member struct {
	pod      Pod
	workload *workload
}

// directory finds the pod that a party stands for.
type directory struct {
	// workloads is sorted by the names of their first pods.
	workloads []*workload
	byName    map[string]member
	byAddress map[netip.Addr][]member
}

func newDirectory(pods []Pod) directory {
	d := directory{byName: map[string]member{}, byAddress: map[netip.Addr][]member{}}
	inOrder := func(a, b Pod) int { return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name)) }
	byKey := map[string]*workload{}
	for _, pod := range slices.SortedFunc(slices.Values(pods), inOrder) {
		w := workloadOf(pod)
		key := w.String()
		if w.canBeSelected() {
			key = w.namespace + "/" + w.selectorText()
		}
		if earlier := byKey[key]; earlier != nil {
			earlier.pods = append(earlier.pods, pod)
			earlier.usesPodLabels = earlier.usesPodLabels || w.usesPodLabels
		} else {
			byKey[key] = w
			d.workloads = append(d.workloads, w)
		}
		m := member{pod: pod, workload: byKey[key]}
		d.byName[podname.Of(pod.Namespace, pod.Name)] = m
		for _, addr := range pod.Addresses {
			d.byAddress[addr] = append(d.byAddress[addr], m)
		}
	}
	return d
}

// find returns the zero member for an unknown pod.
// It takes a party without a name by its address, unless several pods have had that, or it is from before the watch.
func (d directory) find(party api.Party, isPast bool) member {
	if holders := d.byAddress[party.Address]; party.Name == "" && !isPast && len(holders) == 1 {
		return holders[0]
	}
	return d.byName[party.Name]
}
