package local

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/ipam"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/podname"
	"github.com/plait-net/plait/pkg/internal/pods"
	"github.com/plait-net/plait/pkg/internal/server"
)

const (
	// admitTime is how long an ADD waits for the agent to become ready for its pod.
	admitTime = time.Second
	// attachTime is how long it then waits for the pod's flows.
	attachTime = 20 * time.Second
)

// word is text that can stand in a lease file or a link's alias.
var word = regexp.MustCompile(`^[!-~]*$`)

// longestNames bounds the sum of a request's names.
const longestNames = 1000

// serveAdd tells the plugin of the lease at once, so that it configures the pod while the switch adds the port.
func (l *local) serveAdd(w http.ResponseWriter, r *http.Request) {
	leased := func(iface api.Interface) {
		if text, err := json.Marshal(iface); err == nil {
			w.Header().Set(api.HeaderInterface, string(text))
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Del(api.HeaderInterface)
		}
	}
	add := func(r *http.Request) (api.Interface, error) { return l.addPod(r, leased) }
	timed(l.cniTime, "add", add).ServeHTTP(w, r)
}

func (l *local) addPod(r *http.Request, leased func(api.Interface)) (api.Interface, error) {
	request, err := decodeAdd(r)
	if err != nil {
		return api.Interface{}, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), admitTime)
	defer cancel()
	state, err := l.deps.Engine.Admit(ctx, request)
	if err != nil {
		return api.Interface{}, server.Errorf(api.CodeUnavailable, "the Plait agent is not ready: %v", err)
	}
	pod, err := l.registry.Add(r.Context(), request, state.Plan.Subnets, state.Plan.MTU)
	if err != nil {
		l.deps.Log.Warn("cannot add a pod", zap.String("pod", podname.Of(request.Namespace, request.Name)), zap.Error(err))
		return api.Interface{}, server.Errorf(codeOf(err), "%v", err)
	}
	leased(interfaceOf(pod, state.Plan))

	// After a failure the pod stays, for the caller to try again or delete it.
	state = l.awaitStart(r.Context(), pod)
	if err := state.Unstartable(pod); err != nil {
		return api.Interface{}, notAttached(api.CodeUnavailable, pod, err)
	}
	if at, _ := state.Attachment(pod.Link); at.MeterErr != nil {
		return api.Interface{}, server.Errorf(api.CodeInternal,
			"the switch cannot limit the bandwidth of pod %s: %v", pod, at.MeterErr)
	}
	l.deps.Log.Info("added a pod", zap.Stringer("pod", pod), zap.String("link", pod.Link))
	return interfaceOf(pod, state.Plan), nil
}

func decodeAdd(r *http.Request) (api.AddRequest, error) {
	request, err := server.Decode[api.AddRequest](r)
	if err != nil {
		return request, err
	}
	names := request.ContainerID + request.IfName + request.Namespace + request.Name
	if request.ContainerID == "" || request.IfName == "" || len(names) > longestNames || !word.MatchString(names) {
		return request, server.Errorf(api.CodeInvalid,
			"a pod needs a container id and an interface name; they and the pod's name must be printable ASCII without spaces")
	}
	return request, nil
}

// awaitStart returns the state in which a pod may start or is gone, or else the last one when time is up.
func (l *local) awaitStart(ctx context.Context, pod pods.Pod) *engine.State {
	ctx, cancel := context.WithTimeout(ctx, attachTime)
	defer cancel()
	return l.deps.Engine.Await(ctx, func(state *engine.State) bool {
		_, exists := l.registry.Get(pod.Link)
		return !exists || state.Unstartable(pod) == nil
	})
}

func notAttached(code api.Code, pod pods.Pod, cause error) error {
	return server.Errorf(code, "pod %s is not attached to bridge %s: %v", pod, api.Bridge, cause)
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

// interfaceOf returns how the pod's end of its veth must be configured.
func interfaceOf(pod pods.Pod, p plan.Plan) api.Interface {
	iface := api.Interface{
		MAC:        flows.PodMAC(pod.Addresses[0]).String(),
		GatewayMAC: flows.GatewayMAC().String(),
		MTU:        pod.MTU,
		NoOffload:  p.Datapath == ovs.Userspace,
	}
	for _, addr := range pod.Addresses {
		for _, subnet := range p.Subnets {
			if subnet.Contains(addr) {
				address := api.Address{Prefix: netip.PrefixFrom(addr, subnet.Bits()), Gateway: flows.Gateway(subnet)}
				iface.Addresses = append(iface.Addresses, address)
			}
		}
	}
	return iface
}

// checkPod serves CNI's CHECK, with the result that an ADD would have.
func (l *local) checkPod(r *http.Request) (api.Interface, error) {
	pod, exists := l.registry.Get(r.PathValue("link"))
	if !exists {
		return api.Interface{}, server.Errorf(api.CodeUnknown, "the container has no lease or no link on this node")
	}
	state := l.deps.Engine.State()
	if err := state.Detached(pod); err != nil {
		// While the fault is the node's, the plugin judges by the pod's links alone.
		nodesFault := state.SwitchDown || state.Unready != nil && state.PortProblem(pod.Link) == nil
		if nodesFault {
			return api.Interface{}, notAttached(api.CodeUnavailable, pod, err)
		}
		return api.Interface{}, notAttached(api.CodeInternal, pod, err)
	}
	iface := interfaceOf(pod, state.Plan)
	if len(iface.Addresses) < len(pod.Addresses) {
		return api.Interface{}, server.Errorf(api.CodeInternal, "pod %s %s", pod, outdatedReason(pod, &state.Plan))
	}
	return iface, nil
}
