package lab

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// Object returns the member as a Node of about 8 kB, like one with 50 images.
func (m Member) Object() *corev1.Node {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name: m.Name,
		Labels: map[string]string{
			"kubernetes.io/hostname": m.Name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
		},
		Annotations: map[string]string{
			"node.alpha.kubernetes.io/ttl": "0", "volumes.kubernetes.io/controller-managed-attach-detach": "true",
		},
	}}
	for _, subnet := range m.Subnets {
		node.Spec.PodCIDRs = append(node.Spec.PodCIDRs, subnet.String())
		node.Spec.PodCIDR = node.Spec.PodCIDRs[0]
	}
	node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeHostName, Address: m.Name}}
	if m.Address.IsValid() {
		internal := corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: m.Address.String()}
		node.Status.Addresses = append(node.Status.Addresses, internal)
	}
	node.Status.Capacity = corev1.ResourceList{
		"cpu": resource.MustParse("16"), "memory": resource.MustParse("64Gi"), "pods": resource.MustParse("110"),
	}
	for _, kind := range []corev1.NodeConditionType{corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure} {
		node.Status.Conditions = append(node.Status.Conditions, corev1.NodeCondition{
			Type: kind, Status: corev1.ConditionFalse, Reason: "KubeletHasNo" + string(kind), LastHeartbeatTime: metav1.Now(),
		})
	}
	for i := range 50 {
		image := fmt.Sprintf("registry.example/team/image-%02d", i)
		node.Status.Images = append(node.Status.Images, corev1.ContainerImage{
			Names:     []string{image + "@sha256:" + strings.Repeat(fmt.Sprintf("%02x", i), 32), image + ":v1.2.3"},
			SizeBytes: 100 << 20,
		})
	}
	return node
}

func (a *API) register(members []Member) {
	a.lab.t.Helper()
	var requests errgroup.Group
	requests.SetLimit(16)
	for _, m := range members {
		requests.Go(func() error {
			node := m.Object()
			err := a.Try(a.Client.Post().AbsPath("/api/v1/nodes").SetHeader("Content-Type", runtime.ContentTypeProtobuf).
				SetHeader("Accept", runtime.ContentTypeProtobuf).Body(protobuf("Node", node)), nil)
			if !apierrors.IsAlreadyExists(err) {
				return err
			}
			spec, _ := json.Marshal(map[string]corev1.NodeSpec{"spec": node.Spec})
			if err := a.Try(a.Client.Patch(types.MergePatchType).AbsPath("/api/v1/nodes", m.Name).Body(spec), nil); err != nil {
				return err
			}
			status, _ := json.Marshal(map[string]map[string][]corev1.NodeAddress{"status": {"addresses": node.Status.Addresses}})
			return a.Try(a.Client.Patch(types.MergePatchType).AbsPath("/api/v1/nodes", m.Name, "status").Body(status), nil)
		})
	}
	Must(a.lab.t, requests.Wait())
}

func protobuf(kind string, object interface{ Marshal() ([]byte, error) }) []byte {
	raw, _ := object.Marshal()
	envelope, _ := (&runtime.Unknown{TypeMeta: runtime.TypeMeta{APIVersion: "v1", Kind: kind}, Raw: raw}).Marshal()
	return append([]byte("k8s\x00"), envelope...)
}

// Heartbeat changes each member's status as a kubelet does, in no field that Plait uses.
func (a *API) Heartbeat(members ...Member) {
	a.lab.t.Helper()
	var requests errgroup.Group
	requests.SetLimit(16)
	for _, m := range members {
		requests.Go(func() error {
			const alive = `{"status":{"conditions":[{"type":"Ready","status":"True","message":"alive at %d"}]}}`
			patch := fmt.Appendf(nil, alive, time.Now().UnixNano())
			return a.Try(a.Client.Patch(types.StrategicMergePatchType).AbsPath("/api/v1/nodes", m.Name, "status").
				SetHeader("Accept", runtime.ContentTypeProtobuf).Body(patch), nil)
		})
	}
	Must(a.lab.t, requests.Wait())
}

// Node reads a Node.
func (a *API) Node(name string) (node corev1.Node) {
	a.lab.t.Helper()
	a.Get("/api/v1/nodes/"+name, &node)
	return node
}
