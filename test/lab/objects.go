package lab

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Apply makes an object in a collection, or replaces the fields that an earlier Apply has set.
func (a *API) Apply(collection, name, apiVersion, kind, fields string) error {
	body := fmt.Appendf(nil, "{apiVersion: %s, kind: %s, %s}", apiVersion, kind, fields)
	request := a.Client.Patch(types.ApplyPatchType).AbsPath(collection, name)
	return a.Try(request.Param("fieldManager", "lab").Param("force", "true").Body(body), nil)
}

func jsonText[T any](value T) string {
	text, _ := json.Marshal(value)
	return string(text)
}

// Namespace makes a namespace, or sets its labels.
func (a *API) Namespace(name string, labels map[string]string) {
	a.lab.t.Helper()
	metadata := jsonText(metav1.ObjectMeta{Name: name, Labels: labels})
	Must(a.lab.t, a.Apply("/api/v1/namespaces", name, "v1", "Namespace", "metadata: "+metadata))
}

// Policy makes or replaces the NetworkPolicy namespace/name. Its spec is YAML in braces, and "" deletes it.
func (a *API) Policy(full, spec string) {
	a.lab.t.Helper()
	namespace, name, _ := strings.Cut(full, "/")
	collection := "/apis/networking.k8s.io/v1/namespaces/" + namespace + "/networkpolicies"
	if spec == "" {
		a.Delete(collection + "/" + name)
		return
	}
	body := fmt.Appendf(nil, "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: %s}\nspec: %s", name, spec)
	err := a.Try(a.Client.Post().AbsPath(collection).SetHeader("Content-Type", "application/yaml").Body(body), nil)
	if apierrors.IsAlreadyExists(err) {
		err = a.Try(a.Client.Put().AbsPath(collection, name).SetHeader("Content-Type", "application/yaml").Body(body), nil)
	}
	Must(a.lab.t, err)
}

// PodPath returns the path of the Pod namespace/name.
func PodPath(full string) string {
	return "/api/v1/namespaces/" + strings.Replace(full, "/", "/pods/", 1)
}

// PodObject makes the Pod namespace/name on a node, or sets its labels.
func (a *API) PodObject(full, node string, labels map[string]string, ports ...corev1.ContainerPort) error {
	namespace, name, _ := strings.Cut(full, "/")
	fields := fmt.Sprintf("metadata: %s, spec: {nodeName: %s, containers: [{name: main, image: none, ports: %s}]}",
		jsonText(metav1.ObjectMeta{Name: name, Labels: labels}), node, jsonText(append([]corev1.ContainerPort{}, ports...)))
	return a.Apply("/api/v1/namespaces/"+namespace+"/pods", name, "v1", "Pod", fields)
}

// PodStatus reports a Pod's addresses, as a kubelet does.
func (a *API) PodStatus(full string, addrs ...netip.Addr) error {
	status := corev1.PodStatus{Phase: corev1.PodRunning, PodIP: addrs[0].String()}
	for _, addr := range addrs {
		status.PodIPs = append(status.PodIPs, corev1.PodIP{IP: addr.String()})
	}
	patch := []byte(`{"status":` + jsonText(status) + "}")
	return a.Try(a.Client.Patch(types.MergePatchType).AbsPath(PodPath(full), "status").Body(patch), nil)
}

// Schedule starts the pod namespace/name on the node as Kubernetes would: the object, then ADD, then the status.
func (n *Node) Schedule(full string, labels map[string]string, ports ...corev1.ContainerPort) *Pod {
	n.t.Helper()
	Must(n.t, n.lab.API.PodObject(full, n.Name, labels, ports...))
	pod := n.Pod(full)
	Must(n.t, n.lab.API.PodStatus(full, pod.Addresses...))
	return pod
}
