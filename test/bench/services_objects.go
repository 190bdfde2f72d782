package main

import (
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/plait-net/plait/test/lab"
)

const (
	endpointsEach = 5
	// probeName is the one Service whose endpoints are real pods.
	probeName = "probe"
)

var probeAddress = netip.MustParseAddrPort("10.96.0.80:80")

// storeServices makes the probe through the API, and the others as copies of it. So all have
// the defaults and managed fields that the API server adds.
func (b *bench) storeServices(l *lab.Lab) {
	l.API.Create(lab.ServicesPath, `
metadata: {name: %s, labels: {app: %[1]s}}
spec: {clusterIP: %s, selector: {app: %[1]s}, ports: [{name: http, port: %[3]d, targetPort: %d}]}`,
		probeName, probeAddress.Addr(), probeAddress.Port(), lab.EchoPort)
	l.API.Create(lab.SlicesPath, `
metadata: {name: %s, labels: {kubernetes.io/service-name: %[1]s}}
addressType: IPv4
ports: [{name: http, port: %d}]
endpoints: []`, probeName, lab.EchoPort)
	var probe corev1.Service
	var probeSlice discoveryv1.EndpointSlice
	l.API.Get(lab.ServicesPath+"/"+probeName, &probe)
	l.API.Get(lab.SlicesPath+"/"+probeName, &probeSlice)

	service := func(i int) *corev1.Service {
		copied := probe.DeepCopy()
		rename(&copied.ObjectMeta, i)
		copied.Spec.ClusterIP = netip.AddrFrom4([4]byte{10, 96, byte(1 + i>>8), byte(i)}).String()
		copied.Spec.ClusterIPs = []string{copied.Spec.ClusterIP}
		return copied
	}
	slice := func(i int) *discoveryv1.EndpointSlice {
		copied := probeSlice.DeepCopy()
		rename(&copied.ObjectMeta, i)
		copied.Labels[discoveryv1.LabelServiceName] = copied.Name
		for k := range endpointsEach {
			copied.Endpoints = append(copied.Endpoints, remoteEndpoint(i*endpointsEach+k))
		}
		return copied
	}
	l.API.StoreServices(b.scale.count-1, service, slice)
}

func rename(object *metav1.ObjectMeta, i int) {
	object.Name = fmt.Sprint("app-", i)
	object.UID = types.UID(fmt.Sprintf("%036d", i))
	object.ResourceVersion = ""
}

// remoteEndpoint returns the entry that the controller writes for a ready pod on another node.
func remoteEndpoint(pod int) discoveryv1.Endpoint {
	address := netip.AddrFrom4([4]byte{10, byte(64 + pod>>16), byte(pod >> 8), byte(pod)})
	return discoveryv1.Endpoint{
		Addresses:  []string{address.String()},
		Conditions: discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
		NodeName:   new(fmt.Sprint("far-", pod/localPods)),
		TargetRef: &corev1.ObjectReference{
			Kind:      "Pod",
			Namespace: "default",
			Name:      fmt.Sprint("pod-", pod),
			UID:       types.UID(fmt.Sprintf("%036d", pod)),
		},
	}
}
