package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/ipam"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/podname"
	"github.com/plait-net/plait/pkg/internal/pods"
)

const (
	// readyTime is how long an ADD waits for the agent to become ready.
	readyTime = time.Second
	// attachTime is how long it then waits for the pod's flows.
	attachTime = 20 * time.Second
	// detachTime is how long a DEL waits for them to go. It succeeds either way.
	detachTime = 3 * time.Second
)

// word is text that can stand in a lease file or a link's alias.
var word = regexp.MustCompile(`^[!-~]{0,1000}$`)

// serveAdd tells the plugin of the lease at once, so that it configures the pod while the switch adds the port.
func (a *agent) serveAdd(w http.ResponseWriter, r *http.Request) {
	leased := func(iface api.Interface) {
		if text, err := json.Marshal(iface); err == nil {
			w.Header().Set(api.HeaderInterface, string(text))
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Del(api.HeaderInterface)
		}
	}
	route(timed(a, "add", func(r *http.Request) (api.Interface, error) { return a.addPod(r, leased) }))(w, r)
}

func (a *agent) addPod(r *http.Request, leased func(api.Interface)) (api.Interface, error) {
	request, err := decode[api.AddRequest](r)
	if err != nil {
		return api.Interface{}, err
	}
	if request.ContainerID == "" || request.IfName == "" || !word.MatchString(request.ContainerID+request.IfName+request.Namespace+request.Name) {
		return api.Interface{}, fail(api.CodeInvalid, "a pod needs a container id and an interface name; they and the pod's name must be printable ASCII without spaces")
	}
	ctx, cancel := context.WithTimeout(r.Context(), readyTime)
	defer cancel()
	s, _ := a.await(ctx, func(s *state) bool {
		if err = s.unready; err == nil && s.enforces() {
			err = s.policies.Knows(request.Namespace, request.Name, request.UID)
		}
		return err == nil
	})
	if err == nil && s.enforces() && a.kube.PoliciesBehind(ctx) {
		err = errors.New("the API server is not down, and the NetworkPolicies have yet to be read again")
	}
	if err != nil {
		return api.Interface{}, fail(api.CodeUnavailable, "the Plait agent is not ready: %v", err)
	}
	pod, err := a.pods.Add(r.Context(), request, s.plan.Subnets, s.plan.MTU)
	if err != nil {
		a.log.Warn("cannot add a pod", zap.String("pod", podname.Of(request.Namespace, request.Name)), zap.Error(err))
		return api.Interface{}, fail(codeOf(err), "%v", err)
	}
	leased(podInterface(s.plan, pod))
	ctx, cancel = context.WithTimeout(r.Context(), attachTime)
	defer cancel()
	policed := policyCheck(pod)
	s, _ = a.await(ctx, func(s *state) bool {
		_, exists := a.pods.Get(pod.Link)
		return policed(s) && s.detached(pod) == nil || !exists
	})
	if err = s.detached(pod); err == nil && !policed(s) {
		err = cmp.Or(s.unready, a.sourceTrouble(), errors.New("its NetworkPolicies are not in force yet"))
	}
	if err != nil {
		// The pod stays, for the caller to try again or delete it.
		return api.Interface{}, fail(api.CodeUnavailable, "pod %s is not attached to bridge %s: %v", pod, api.Bridge, err)
	}
	if err := s.attached[pod.Link].meterErr; err != nil {
		return api.Interface{}, fail(api.CodeInternal, "the switch cannot limit the bandwidth of pod %s: %v", pod, err)
	}
	a.log.Info("added a pod", zap.Stringer("pod", pod), zap.String("link", pod.Link))
	return podInterface(s.plan, pod), nil
}

func codeOf(err error) api.Code {
	switch {
	case errors.As(err, new(ipam.FullError)):
		return api.CodeFull
	case errors.Is(err, pods.ErrNameTooLong):
		return api.CodeInvalid
	case errors.Is(err, pods.ErrNoLink):
		return api.CodeUnknown
	case errors.As(err, new(*fs.PathError)), errors.As(err, new(*os.LinkError)):
		return api.CodeStorage
	}
	return api.CodeInternal
}

// detached returns why a pod's flows are not in the switch.
func (s *state) detached(pod pods.Pod) error {
	switch at := s.attached[pod.Link]; {
	case at.address == pod.Addresses[0] && at.device == pod.Index && !s.switchDown:
		return nil
	case s.ports[pod.Link].Error != "":
		return errors.New(s.ports[pod.Link].Error)
	}
	return cmp.Or(s.unready, errors.New("ovs-vswitchd has not added its port"))
}

func podInterface(p plan.Plan, pod pods.Pod) api.Interface {
	iface := api.Interface{
		MAC: flows.PodMAC(pod.Addresses[0]).String(), GatewayMAC: flows.GatewayMAC().String(),
		MTU: pod.MTU, NoOffload: p.Datapath == ovs.Userspace,
	}
	for _, addr := range pod.Addresses {
		for _, subnet := range p.Subnets {
			if subnet.Contains(addr) {
				iface.Addresses = append(iface.Addresses, api.Address{Prefix: netip.PrefixFrom(addr, subnet.Bits()), Gateway: flows.Gateway(subnet)})
			}
		}
	}
	return iface
}

func (a *agent) checkPod(r *http.Request) (api.Interface, error) {
	pod, exists := a.pods.Get(r.PathValue("link"))
	if !exists {
		return api.Interface{}, fail(api.CodeUnknown, "the container has no lease or no link on this node")
	}
	s := a.state.Load()
	if err := s.detached(pod); err != nil {
		// The plugin judges by the pod's links alone while the fault is the node's.
		code := api.CodeUnavailable
		if !s.switchDown && (s.unready == nil || s.ports[pod.Link].Error != "") {
			code = api.CodeInternal
		}
		return api.Interface{}, fail(code, "pod %s is not attached to bridge %s: %v", pod, api.Bridge, err)
	}
	iface := podInterface(s.plan, pod)
	if len(iface.Addresses) < len(pod.Addresses) {
		return api.Interface{}, fail(api.CodeInternal, "pod %s %s", pod, misfit(s.plan, pod))
	}
	return iface, nil
}

func (a *agent) deletePod(r *http.Request) (struct{}, error) {
	if !pods.IsLink(r.PathValue("link")) {
		return struct{}{}, fail(api.CodeInvalid, "%.40q is not the name of a pod's link", r.PathValue("link"))
	}
	return struct{}{}, a.remove(r.Context(), r.PathValue("link"))
}

func (a *agent) remove(ctx context.Context, link string) error {
	pod, existed := a.pods.Get(link)
	err := a.pods.Remove(link, func() {
		ctx, cancel := context.WithTimeout(ctx, detachTime)
		defer cancel()
		a.await(ctx, func(s *state) bool {
			_, hasFlows := s.attached[link]
			_, hasPort := s.ports[link]
			return !hasFlows && !hasPort || s.switchDown
		})
	})
	if err != nil {
		return err
	}
	if existed {
		a.log.Info("deleted a pod", zap.Stringer("pod", pod), zap.String("link", link))
	}
	if _, err := a.pods.Reclaim(ctx); err != nil {
		a.duties.leases.Trigger() // it tries until the address is free
	}
	return nil
}

func (a *agent) collect(r *http.Request) (struct{}, error) {
	valid, err := decode[[]api.Attachment](r)
	if err != nil {
		return struct{}{}, err
	}
	doomed := map[string]bool{}
	links, err := pods.Links()
	for _, link := range links {
		doomed[link] = true
	}
	for _, pod := range a.pods.List() {
		doomed[pod.Link] = true
	}
	for _, attachment := range valid {
		delete(doomed, attachment.Link())
	}
	var removals sync.WaitGroup
	failures := make(chan error, len(doomed))
	for link := range doomed {
		removals.Go(func() { failures <- a.remove(r.Context(), link) })
	}
	removals.Wait()
	for range doomed {
		err = errors.Join(err, <-failures)
	}
	return struct{}{}, err
}

func (a *agent) listPods(*http.Request) ([]api.Pod, error) {
	s, list := a.state.Load(), []api.Pod{}
	for _, pod := range a.pods.List() {
		at := s.attached[pod.Link]
		p := api.Pod{
			Link: pod.Link, Name: pod.Name, Addresses: pod.Addresses, MTU: pod.MTU, Bandwidth: pod.Bandwidth,
			Port: int(at.port), Problem: misfit(s.plan, pod),
		}
		if at.meterErr != nil {
			p.Problem = "runs without its bandwidth limits: " + at.meterErr.Error()
		}
		if err := s.detached(pod); err != nil {
			p.Problem = "is not attached: " + err.Error()
		}
		list = append(list, p)
	}
	return list, nil
}
