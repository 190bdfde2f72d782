package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// Advertised returns the addresses that the API server gives as its own. It asks until it has had one answer,
// and adds that to Servers.
func (c *Client) Advertised(ctx context.Context) ([]netip.Addr, error) {
	if known := c.advertised.Load(); known != nil {
		return *known, nil
	}
	const patience = 5 * time.Second
	var versions metav1.APIVersions
	body, err := c.rest.Get().AbsPath("/api").SetHeader("Accept", runtime.ContentTypeJSON).Timeout(patience).DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(body, &versions)
	}
	if err != nil {
		return nil, fmt.Errorf("ask the API server for its address: %w", err)
	}
	var addrs []netip.Addr
	for _, entry := range versions.ServerAddressByClientCIDRs {
		if server, err := netip.ParseAddrPort(entry.ServerAddress); err == nil {
			addrs = append(addrs, server.Addr().Unmap())
			c.addServer(server.Addr().Unmap())
		}
	}
	c.advertised.Store(&addrs)
	return addrs, nil
}
