// Package hook is what the chart's hook pods run: the test of "helm test", and the cleaning before "helm uninstall".
package hook

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
)

const (
	requestTimeout = 30 * time.Second

	coreAPI = "/api/v1"
	appsAPI = "/apis/apps/v1"
)

// Client reads and deletes objects in the namespace of Plait's release.
type Client struct {
	rest      *rest.RESTClient
	namespace string
}

// Connect prepares a client from the pod's service account. A server URL, if given, replaces the usual one.
func Connect(namespace, server string) (*Client, error) {
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("read the service account: %w", err)
	}
	if server != "" {
		config.Host = server
	}
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, corev1.SchemeGroupVersion)
	config.GroupVersion = &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.Timeout = requestTimeout
	client, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("prepare the API client: %w", err)
	}
	return &Client{rest: client, namespace: namespace}, nil
}

// pods returns the pods of the release and of its hooks.
func (c *Client) pods(ctx context.Context) ([]corev1.Pod, error) {
	selector := fmt.Sprintf("%s in (%s, %s, %s)", nameLabel, plaitName, testName, uninstallName)
	request := c.rest.Get().AbsPath(coreAPI).Namespace(c.namespace).Resource("pods").Param("labelSelector", selector)
	list, err := read[corev1.PodList](ctx, request)
	return list.Items, err
}

func (c *Client) daemonSet(ctx context.Context, name string) (appsv1.DaemonSet, error) {
	return read[appsv1.DaemonSet](ctx, c.rest.Get().AbsPath(appsAPI).Namespace(c.namespace).Resource("daemonsets").Name(name))
}

// delete does not mind if the object is gone already.
func (c *Client) delete(ctx context.Context, api, resource, name string) error {
	err := c.rest.Delete().AbsPath(api).Namespace(c.namespace).Resource(resource).Name(name).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func read[T any](ctx context.Context, request *rest.Request) (T, error) {
	var object T
	result := request.Do(ctx)
	if err := result.Error(); err != nil {
		return object, err
	}
	body, _ := result.Raw() // its error is the one above
	err := json.Unmarshal(body, &object)
	return object, err
}
