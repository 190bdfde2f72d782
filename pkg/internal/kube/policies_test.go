package kube

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/plait-net/plait/pkg/internal/podname"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// expectedPod is what the agent should make of a Pod that the official decoder has read.
func expectedPod(o *corev1.Pod) *policy.Pod {
	pod := &policy.Pod{Namespace: o.Namespace, Name: podname.Of(o.Namespace, o.Name), UID: string(o.UID)}
	pod.Leaving = o.DeletionTimestamp != nil
	if mirrored, ok := o.Annotations[corev1.MirrorPodAnnotationKey]; ok {
		pod.UID = mirrored
	}
	if !o.CreationTimestamp.IsZero() {
		pod.Created = o.CreationTimestamp.Unix()
	}
	var labels []string
	for key, value := range o.Labels {
		labels = append(labels, key+"="+value)
	}
	pod.Labels = policy.MakeLabels(labels)
	sidecars := slices.DeleteFunc(slices.Clone(o.Spec.InitContainers), func(c corev1.Container) bool {
		return c.RestartPolicy == nil || *c.RestartPolicy != corev1.ContainerRestartPolicyAlways
	})
	for _, c := range slices.Concat(o.Spec.Containers, sidecars) {
		for _, port := range c.Ports {
			if number := uint16(port.ContainerPort); port.Name != "" && number != 0 {
				name := policy.PortName{Name: port.Name, Protocol: policy.ParseProtocol(string(port.Protocol))}
				pod.Ports = append(pod.Ports, policy.NamedPort{PortName: name, Number: number})
			}
		}
	}
	ended := o.Status.Phase == corev1.PodSucceeded || o.Status.Phase == corev1.PodFailed
	for _, ip := range o.Status.PodIPs {
		if addr := parseAddress([]byte(ip.IP)); addr.IsValid() && !o.Spec.HostNetwork && !ended {
			pod.Addresses = append(pod.Addresses, addr)
		}
	}
	return pod
}

func podMustAgree(t *testing.T, o *corev1.Pod) {
	t.Helper()
	raw, podErr := o.Marshal()
	rawNamespace, namespaceErr := (&corev1.Namespace{ObjectMeta: o.ObjectMeta}).Marshal()
	var d decoder
	got, namespace, want := decodePod(&d, raw), decodeNamespace(&d, rawNamespace), expectedPod(o)
	err := errors.Join(podErr, namespaceErr, d.err)
	if err != nil || !reflect.DeepEqual(got, want) || namespace != (policy.Namespace{Name: o.Name, Labels: want.Labels}) {
		t.Fatalf("read %+v and %+v in place of %+v: %v", got, namespace, want, err)
	}
}

func randomPod(random *rand.Rand) *corev1.Pod {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	containers := func() (all []corev1.Container) {
		for range random.IntN(3) {
			c := corev1.Container{Name: "main", Image: "none"}
			if restart := pick("", "Always", "Never"); restart != "" {
				c.RestartPolicy = new(corev1.ContainerRestartPolicy(restart))
			}
			for range random.IntN(3) {
				c.Ports = append(c.Ports, corev1.ContainerPort{
					Name: pick("", "http", "dns"), Protocol: corev1.Protocol(pick("", "TCP", "UDP", "SCTP")),
					HostPort: random.Int32N(9), ContainerPort: random.Int32N(1 << 16),
				})
			}
			all = append(all, c)
		}
		return all
	}
	o := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pick("shop", "ops"), Name: fmt.Sprint("p", random.Int()), UID: types.UID(pick("a", "b")),
			CreationTimestamp: metav1.NewTime(time.Unix(random.Int64N(1<<32), 0)),
			Labels:            map[string]string{pick("a", "b"): pick("", "c"), pick("a.b/c", "d"): "e"},
			Annotations:       map[string]string{pick(corev1.MirrorPodAnnotationKey, "other"): "c"},
		},
		Spec: corev1.PodSpec{
			HostNetwork: random.IntN(4) == 0, HostPID: random.IntN(2) == 0,
			Containers: containers(), InitContainers: containers(),
		},
		Status: corev1.PodStatus{
			Phase:   corev1.PodPhase(pick("Pending", "Running", "Running", "Succeeded", "Failed")),
			HostIPs: []corev1.HostIP{{IP: "192.0.2.1"}},
		},
	}
	if random.IntN(4) == 0 {
		o.DeletionTimestamp = &o.CreationTimestamp
	}
	for range random.IntN(3) {
		ip := pick("10.1.0.2", "fd00::2", "junk")
		o.Status.PodIP, o.Status.PodIPs = cmp.Or(o.Status.PodIP, ip), append(o.Status.PodIPs, corev1.PodIP{IP: ip})
	}
	return o
}

func TestPodAndNamespaceDecodersAgreeWithTheOfficialOnes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 5000 {
		podMustAgree(t, randomPod(random))
	}
}

func FuzzDecodePod(f *testing.F) {
	for seed := range uint64(4) {
		raw, _ := randomPod(rand.New(rand.NewPCG(seed, 0))).Marshal()
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, raw []byte) {
		decodePod(new(decoder), raw)
		if o := new(corev1.Pod); o.Unmarshal(raw) == nil {
			podMustAgree(t, o)
		}
	})
}
