package inspect

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/pkg/api"
)

// replaceKubeProxy is the key of a setting. Every agent that can list Services has it.
const replaceKubeProxy = "replaceKubeProxy"

// listServices answers OpServices. Where the agent knows no Services it says why, since an empty list would mislead.
func (n *node) listServices() ([]api.Service, error) {
	status, err := n.status()
	if err != nil {
		return nil, err
	}
	if !ListsServices(status.ServiceMode) {
		return nil, whyNoServices(status)
	}
	services, err := n.fetchServices(n.request.Service)
	if called := n.request.Called; called.IsValid() {
		services = slices.DeleteFunc(services, func(s api.Service) bool { return !mayAnswer(s, called) })
	}
	return services, err
}

// fetchServices returns the Service with the given name, or all for "". It returns none if the agent knows none.
func (n *node) fetchServices(name string) ([]api.Service, error) {
	status, err := n.status()
	if err != nil || !knowsOfServices(status) {
		return nil, err
	}
	return withTimeout(n.ctx, func(ctx context.Context) ([]api.Service, error) { return n.agent.Services(ctx, name) })
}

// knowsOfServices is false for an agent of a release that always left Services to kube-proxy.
func knowsOfServices(status api.Status) bool {
	_, hasSetting := status.Settings[replaceKubeProxy]
	return hasSetting || status.ServiceMode != ""
}

func whyNoServices(status api.Status) error {
	switch {
	case status.ServiceMode == api.ServicesLeft:
		return errors.New("the agent may not read Services, and leaves them to kube-proxy; plaitctl status says more")
	case !knowsOfServices(status):
		return fmt.Errorf("the agent is of an older release, %s, which leaves Services to kube-proxy", status.Version)
	case status.Ready:
		return errors.New("the agent follows a nodes file, so there are no Services")
	}
	return fmt.Errorf("the agent has not read any Services yet; it is not ready: %s", status.Reason)
}

// mayAnswer reports whether a Service has a frontend at the address that is called, or its port for a node port.
func mayAnswer(service api.Service, called netip.AddrPort) bool {
	return slices.ContainsFunc(service.Frontends, func(frontend api.Frontend) bool {
		if frontend.Kind == NodePort {
			return frontend.Address.Port() == called.Port()
		}
		return frontend.Address.Addr() == called.Addr()
	})
}
