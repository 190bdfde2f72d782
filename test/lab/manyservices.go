package lab

import (
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// StoreServices writes so many IPv4 Services, with one EndpointSlice each, straight into etcd, and restarts the
// API server on them. A Service needs its cluster IP, and a slice its kind and API version.
func (a *API) StoreServices(count int, service func(int) *corev1.Service, slice func(int) *discoveryv1.EndpointSlice) {
	a.lab.t.Helper()
	a.store(0, count, func(i int) (key string, value []byte) {
		o := service(i)
		return "/registry/services/specs/" + o.Namespace + "/" + o.Name, protobuf("Service", o)
	})
	a.store(0, count, func(i int) (key string, value []byte) {
		o := slice(i)
		return "/registry/endpointslices/" + o.Namespace + "/" + o.Name, []byte(jsonText(o))
	})
	// The API server would otherwise make these one by one before it is ready.
	a.store(0, count, func(i int) (key string, value []byte) {
		o := allocationOf(service(i))
		return "/registry/ipaddresses/" + o.Name, []byte(jsonText(o))
	})
	a.startOn(ServicesPath, SlicesPath)
}

// allocationOf returns the API server's record that a Service has its cluster IP.
func allocationOf(service *corev1.Service) *networkingv1.IPAddress {
	return &networkingv1.IPAddress{
		TypeMeta: metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "IPAddress"},
		ObjectMeta: metav1.ObjectMeta{
			Name:              service.Spec.ClusterIP,
			CreationTimestamp: service.CreationTimestamp,
			Labels: map[string]string{
				"ipaddress.kubernetes.io/ip-family":  "IPv4",
				"ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
			},
		},
		Spec: networkingv1.IPAddressSpec{
			ParentRef: &networkingv1.ParentReference{Resource: "services", Namespace: service.Namespace, Name: service.Name},
		},
	}
}
