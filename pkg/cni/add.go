package cni

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/plait-net/plait/pkg/api"
)

// retryInterval is the pause between two requests to an agent that is not ready.
const retryInterval = 50 * time.Millisecond

func add(ctx context.Context, c *call) error {
	if c.IPAM.Type != "" {
		return types.NewError(types.ErrUnsupportedField, "plait-cni leases its own addresses, so it takes no ipam section", "")
	}
	sandbox, err := openSandbox(c.args.Netns)
	if err != nil {
		return err
	}
	defer sandbox.close()

	// The link comes first, so that a lease without a link is always a leak.
	hostMAC, err := sandbox.makeVeth(c.Link(), c.IfName)
	if err != nil {
		return err
	}
	iface, err := c.attach(ctx, sandbox)
	if err != nil {
		cleanupErr := del(context.WithoutCancel(ctx), c)
		return errors.Join(err, cleanupErr)
	}
	return types.PrintResult(c.result(hostMAC.String(), iface), c.CNIVersion)
}

// attach configures the pod's end as soon as it has a lease, and returns once its flows are in the switch.
func (c *call) attach(ctx context.Context, sandbox *sandbox) (api.Interface, error) {
	var configured *api.Interface
	var configureErr error
	configureOnce := func(iface api.Interface) {
		if configured != nil {
			return
		}
		configured = &iface
		configureErr = sandbox.configure(c.IfName, iface)
	}

	iface, err := c.addWithRetries(ctx, configureOnce)
	if err != nil {
		return api.Interface{}, err
	}
	configureOnce(iface) // in case the agent did not announce the lease early
	if configureErr != nil {
		return api.Interface{}, configureErr
	}
	// A retry may have been answered by a new agent, with other settings.
	if !reflect.DeepEqual(*configured, iface) {
		const message = "the node's MTU or subnets changed while the pod was added"
		return api.Interface{}, &api.Error{Code: api.CodeUnavailable, Message: message}
	}
	return iface, nil
}

// addWithRetries asks the agent to add the pod, and goes on asking for agentTimeout if it is unavailable.
func (c *call) addWithRetries(ctx context.Context, leased func(api.Interface)) (api.Interface, error) {
	request := api.AddRequest{
		Attachment: c.Attachment,
		Namespace:  c.argument("K8S_POD_NAMESPACE"),
		Name:       c.argument("K8S_POD_NAME"),
		UID:        c.argument("K8S_POD_UID"),
		Bandwidth:  c.bandwidth,
	}
	iface, err := c.agent.Add(ctx, request, leased)
	deadline := time.Now().Add(agentTimeout)
	for isUnavailable(err) && time.Now().Before(deadline) {
		time.Sleep(retryInterval)
		iface, err = c.agent.Add(ctx, request, leased)
	}
	return iface, err
}

// argument returns one value of CNI_ARGS. Runtimes pass many that are not for us.
func (c *call) argument(name string) string {
	for pair := range strings.SplitSeq(c.args.Args, ";") {
		if value, ok := strings.CutPrefix(pair, name+"="); ok {
			return value
		}
	}
	return ""
}

func (c *call) result(hostMAC string, iface api.Interface) *current.Result {
	hostEnd := &current.Interface{Name: c.Link(), Mac: hostMAC, Mtu: iface.MTU}
	podEnd := &current.Interface{Name: c.IfName, Mac: iface.MAC, Mtu: iface.MTU, Sandbox: c.args.Netns}
	const podEndIndex = 1
	result := &current.Result{
		CNIVersion: current.ImplementedSpecVersion,
		DNS:        c.DNS,
		Interfaces: []*current.Interface{hostEnd, podEnd},
	}
	for _, address := range iface.Addresses {
		result.IPs = append(result.IPs, &current.IPConfig{
			Interface: current.Int(podEndIndex),
			Address:   *ipNet(address.Prefix),
			Gateway:   address.Gateway.AsSlice(),
		})
		result.Routes = append(result.Routes, &types.Route{
			Dst: *defaultDestination(address.Gateway),
			GW:  address.Gateway.AsSlice(),
		})
	}
	return result
}
