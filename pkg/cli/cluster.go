package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

const (
	// apiTimeout bounds one request to the API server.
	apiTimeout = time.Minute
	// unlimitedQPS turns client-go's rate limit off.
	unlimitedQPS = -1
)

var errNoCluster = errors.New("reaching another node needs a kubeconfig, or --via")

// cluster is a Kubernetes client. It has the user's own credentials, so the cluster's access rules apply.
type cluster struct {
	config *rest.Config
	rest   *rest.RESTClient
	// namespace is that of the kubeconfig's context.
	namespace string

	mu       sync.Mutex
	byNode   map[string]plaitPods // the cache of podsByNode
	byNodeAt time.Time
}

// connect makes a client from the kubeconfig. It sends no request.
func (o *options) connect() (*cluster, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = o.kubeconfig
	rules.MigrationRules = nil
	kubeconfig, err := rules.Load()
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	// Do not fall back on the service account of a pod that plaitctl runs in: it is not the user's.
	if len(kubeconfig.Clusters) == 0 {
		return nil, errNoCluster
	}

	loader := clientcmd.NewNonInteractiveClientConfig(*kubeconfig, o.context, &clientcmd.ConfigOverrides{}, rules)
	config, err := loader.ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	// This can only fail where ClientConfig does.
	namespace, _, _ := loader.Namespace()

	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, corev1.SchemeGroupVersion)
	config.GroupVersion = &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.QPS = unlimitedQPS
	config.UserAgent = "plaitctl"
	client, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, err
	}
	return &cluster{config: config, rest: client, namespace: namespace}, nil
}

// query holds the parameters of a URL.
type query map[string]string

// fetch returns the body at a path of the API server.
func (c *cluster) fetch(ctx context.Context, path string, params query) ([]byte, error) {
	return send(ctx, c.rest.Get().AbsPath(path), params)
}

func send(ctx context.Context, request *rest.Request, params query) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	for name, value := range params {
		request.Param(name, value)
	}
	result := request.Do(ctx)
	// Error has the server's own message, which the error of Raw lacks.
	body, _ := result.Raw()
	return body, result.Error()
}

// get returns the object or the list at a path of the API server.
func get[T any](ctx context.Context, c *cluster, path string, params query) (T, error) {
	var object T
	body, err := c.fetch(ctx, path, params)
	if err != nil {
		return object, err
	}
	err = json.Unmarshal(body, &object)
	return object, err
}

// listMetadata lists objects without their specs and statuses, which are most of a Node or a Pod.
func (c *cluster) listMetadata(ctx context.Context, path string, params query) ([]metav1.PartialObjectMetadata, error) {
	const metadataOnly = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
	body, err := send(ctx, c.rest.Get().AbsPath(path).SetHeader("Accept", metadataOnly), params)
	if err != nil {
		return nil, err
	}
	var list metav1.PartialObjectMetadataList
	err = json.Unmarshal(body, &list)
	return list.Items, err
}
