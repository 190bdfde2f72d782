package kube

import (
	"cmp"
	"context"
	"net/netip"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/plait-net/plait/pkg/internal/service"
)

const (
	servicesPath = "/api/v1/services"
	slicesPath   = "/apis/discovery.k8s.io/v1/endpointslices"

	// These label selectors leave out what belongs to other proxies, and to headless Services.
	proxied       = "!service.kubernetes.io/service-proxy-name"
	withClusterIP = "!" + corev1.IsHeadlessService
)

// ServiceWatch reads Services and EndpointSlices for one node.
type ServiceWatch struct {
	client *Client
	node   string

	services, slices health
}

// NewServiceWatch returns the watch for a node. It sends nothing.
func (c *Client) NewServiceWatch(node string) *ServiceWatch {
	return &ServiceWatch{client: c, node: node}
}

// Follow feeds a store until ctx ends.
func (w *ServiceWatch) Follow(ctx context.Context, store *service.Store) {
	services := vouchedResource(w.client, w.node, &w.services, "Services", servicesPath, decodeService)
	services.labels = proxied
	slices := vouchedResource(w.client, w.node, &w.slices, "EndpointSlices", slicesPath, w.decodeSlice)
	slices.labels = proxied + "," + withClusterIP

	var watches sync.WaitGroup
	watches.Go(func() { services.follow(ctx, store.Services()) })
	watches.Go(func() { slices.follow(ctx, store.Slices()) })
	watches.Wait()
}

// Trouble returns why one of the watches is failing, or nil if none is.
func (w *ServiceWatch) Trouble() error { return cmp.Or(w.services.trouble(), w.slices.trouble()) }

// Forbidden returns the API server's refusal, while the agent may not read one of the two.
func (w *ServiceWatch) Forbidden() error {
	for _, err := range []error{w.services.trouble(), w.slices.trouble()} {
		if apierrors.IsForbidden(err) {
			return err
		}
	}
	return nil
}

// Current reports whether the store has all that the API server has sent.
func (w *ServiceWatch) Current() bool { return w.services.current() && w.slices.current() }

// Servers returns the addresses at which the agent has called the API server.
func (w *ServiceWatch) Servers() []netip.AddrPort {
	w.client.mu.Lock()
	defer w.client.mu.Unlock()
	return w.client.dialed
}

func decodeService(d *decoder, b []byte) *service.Service {
	var object corev1.Service
	if object.Unmarshal(b) != nil {
		d.err = errMalformed
	}
	return service.ReadService(&object)
}

func (w *ServiceWatch) decodeSlice(d *decoder, b []byte) *service.Slice {
	var object discoveryv1.EndpointSlice
	if object.Unmarshal(b) != nil {
		d.err = errMalformed
	}
	return service.ReadSlice(&object, w.node)
}
