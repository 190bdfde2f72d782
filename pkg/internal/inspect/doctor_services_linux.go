package inspect

import (
	"fmt"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/hostproxy"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// checkServices names the Services that lead nowhere. That is never a fault of the node: one may be scaled to zero.
func (d *doctor) checkServices() {
	status := d.agentStatus()
	if !ListsServices(status.ServiceMode) {
		// The check of readiness reports what is amiss in that.
		d.pass("%v", whyNoServices(status))
		return
	}
	services, err := d.services()
	if err != nil {
		d.unknown("cannot list the Services: %v", err)
		return
	}
	if names := servicesWith(services, refuses); len(names) > 0 {
		d.note("unless they are scaled to zero, check their selectors, their target ports, and that their pods are ready",
			"Services without a ready endpoint refuse calls: %s", strings.Join(keep.Abridge(names), ", "))
	}
	if names := servicesWith(services, drops); len(names) > 0 {
		d.note("if this node calls them, run one of their pods here, or set internalTrafficPolicy to Cluster",
			"Services with internalTrafficPolicy Local and no endpoint on this node drop calls: %s",
			strings.Join(keep.Abridge(names), ", "))
	}
	d.pass("none of %d lacks endpoints", len(services))
}

func refuses(backends api.Backends) bool { return len(backends.Endpoints) == 0 && !backends.Drop }

func drops(backends api.Backends) bool { return backends.Drop }

// servicesWith names the Services that have such backends at a cluster IP. If only some frontends do, it adds the first.
func servicesWith(services []api.Service, such func(api.Backends) bool) []string {
	var names []string
	for _, service := range services {
		clusterIPs := slices.DeleteFunc(slices.Clone(service.Frontends), func(f api.Frontend) bool { return f.Kind != ClusterIP })
		found := slices.DeleteFunc(slices.Clone(clusterIPs), func(f api.Frontend) bool { return !such(f.Backends) })
		switch len(found) {
		case 0:
		case len(clusterIPs):
			names = append(names, service.Name)
		default:
			names = append(names, fmt.Sprintf("%s (at %s/%s)", service.Name, found[0].Address, found[0].Protocol))
		}
	}
	return names
}

// checkProxy checks who serves Services to the host and to outside clients.
func (d *doctor) checkProxy() {
	status := d.agentStatus()
	if status.ServiceMode == "" {
		d.pass("the agent serves no Services, so that is left to others")
		return
	}
	proxy, err := findKubeProxy(d.ctx)
	if err != nil {
		d.unknown("cannot look for kube-proxy's rules: %v", err)
	}
	if status.ServiceMode == api.ServicesForAll {
		d.checkInPlaceOfKubeProxy(proxy)
	} else if err == nil {
		d.checkBesideKubeProxy(proxy)
	}
}

func (d *doctor) checkInPlaceOfKubeProxy(proxy kubeProxy) {
	if err := nft.Verify(hostproxy.TableName); err != nil {
		d.fail(d.repairRemedy(), "replaceKubeProxy is set, but %v", err)
	}
	switch {
	case proxy.running:
		d.note("to finish the switch, stop kube-proxy, and then run on this node: kube-proxy --cleanup",
			"replaceKubeProxy is set, and kube-proxy still runs")
	case len(proxy.rules) > 0:
		d.fail("once kube-proxy is stopped, run on this node: kube-proxy --cleanup",
			"kube-proxy has left rules, which go on serving Services that are deleted: %s", strings.Join(proxy.rules, ", "))
	}
	d.pass("Plait serves the host and outside clients, and kube-proxy has left no rules")
}

// checkBesideKubeProxy only makes notes. kube-proxy may answer at another address, and other proxies exist.
func (d *doctor) checkBesideKubeProxy(proxy kubeProxy) {
	switch {
	case proxy.running:
		d.pass("kube-proxy serves the host and outside clients")
	case len(proxy.rules) > 0:
		d.note("if it has stopped, start it; or set replaceKubeProxy, and then run on this node: kube-proxy --cleanup",
			"kube-proxy does not answer at %s, so its rules may be stale: %s", kubeProxyAddress, strings.Join(proxy.rules, ", "))
	default:
		d.note("unless another proxy does that, run kube-proxy or set replaceKubeProxy",
			"neither kube-proxy nor Plait seems to serve Services to the host and outside clients")
	}
}
