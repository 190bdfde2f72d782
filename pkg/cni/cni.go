// Package cni is Plait's CNI plugin. It makes a pod's veth and configures the
// pod's end; the agent leases the addresses and programs the switch.
package cni

import (
	"context"
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/ifb"
)

const (
	// patience is how long ADD waits for an agent that is starting, and other verbs for one that hangs.
	patience = 5 * time.Second
	// timeout bounds one request to an agent that hangs.
	timeout = 30 * time.Second

	// Error codes of STATUS.
	errNotAvailable        = 50
	errLimitedConnectivity = 51
)

// Main runs the verb that the environment names, and exits on failure.
func Main() {
	skel.PluginMainFuncs(
		skel.CNIFuncs{Add: verb(add), Del: verb(del), Check: verb(check), GC: verb(collect), Status: verb(status)},
		version.PluginSupports("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"), "CNI plugin of the Plait pod network")
}

// call is one run of the plugin.
type call struct {
	types.NetConf
	api.Attachment
	args      *skel.CmdArgs
	agent     *api.Client
	bandwidth api.Bandwidth
}

// options are the keys of the configuration that types.NetConf lacks.
type options struct {
	Socket        string
	RuntimeConfig struct {
		// Bandwidth has rates in bits a second. The bursts beside them are not read:
		// runtimes pass hundreds of megabytes, under which a limit would take effect only after minutes.
		Bandwidth struct{ IngressRate, EgressRate uint64 }
	}
}

func verb(run func(context.Context, *call) error) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		c := &call{args: args, Attachment: api.Attachment{ContainerID: args.ContainerID, IfName: args.IfName}}
		own := options{Socket: api.DefaultSocket}
		if err := errors.Join(json.Unmarshal(args.StdinData, &c.NetConf), json.Unmarshal(args.StdinData, &own)); err != nil {
			return types.NewError(types.ErrDecodingFailure, "cannot read the network configuration", err.Error())
		}
		c.agent = api.NewClient(own.Socket)
		c.bandwidth = api.NewBandwidth(own.RuntimeConfig.Bandwidth.IngressRate, own.RuntimeConfig.Bandwidth.EgressRate)
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		return coded(run(ctx, c))
	}
}

var codes = map[api.Code]uint{
	api.CodeUnavailable: types.ErrTryAgainLater,
	api.CodeInvalid:     types.ErrInvalidEnvironmentVariables,
	api.CodeUnknown:     types.ErrUnknownContainer,
	api.CodeStorage:     types.ErrIOFailure,
	api.CodeFull:        100, // codes from here on are the plugin's own
}

func coded(err error) error {
	var failure *api.Error
	switch {
	case !errors.As(err, &failure) || codes[failure.Code] == 0:
		return err
	case failure.Code == api.CodeUnavailable:
		return types.NewError(types.ErrTryAgainLater, "try again later: "+err.Error(), "")
	}
	return types.NewError(codes[failure.Code], err.Error(), "")
}

func unavailable(err error) bool {
	var failure *api.Error
	return errors.As(err, &failure) && failure.Code == api.CodeUnavailable
}

func add(ctx context.Context, c *call) error {
	if c.IPAM.Type != "" {
		return types.NewError(types.ErrUnsupportedField, "plait-cni leases its own addresses, so it takes no ipam section", "")
	}
	sandbox, err := enter(c.args.Netns)
	if err != nil {
		return err
	}
	defer sandbox.close()
	// The link comes first, so that a lease without a link is always a leak.
	hostMAC, err := sandbox.makeVeth(c.Link(), c.IfName)
	if err != nil {
		return err
	}
	request := api.AddRequest{
		Attachment: c.Attachment, Namespace: argument(c.args.Args, "K8S_POD_NAMESPACE"),
		Name: argument(c.args.Args, "K8S_POD_NAME"), UID: argument(c.args.Args, "K8S_POD_UID"),
		Bandwidth: c.bandwidth,
	}
	iface, err := c.attach(ctx, request, sandbox)
	if err != nil {
		return errors.Join(err, del(context.WithoutCancel(ctx), c))
	}
	return types.PrintResult(c.result(hostMAC.String(), iface), c.CNIVersion)
}

// attach configures the pod's end as soon as it has a lease, and returns once its flows are in.
func (c *call) attach(ctx context.Context, request api.AddRequest, sandbox *sandbox) (api.Interface, error) {
	var configured *api.Interface
	var failure error
	configure := func(iface api.Interface) {
		if configured == nil {
			configured, failure = &iface, sandbox.configure(c.IfName, iface)
		}
	}
	iface, err := c.agent.Add(ctx, request, configure)
	for deadline := time.Now().Add(patience); unavailable(err) && time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
		iface, err = c.agent.Add(ctx, request, configure)
	}
	if err != nil {
		return iface, err
	}
	if configure(iface); failure == nil && !reflect.DeepEqual(*configured, iface) {
		failure = &api.Error{Code: api.CodeUnavailable, Message: "the node's MTU or subnets changed while the pod was added"}
	}
	return iface, failure
}

func (c *call) result(hostMAC string, iface api.Interface) *current.Result {
	result := &current.Result{CNIVersion: current.ImplementedSpecVersion, DNS: c.DNS, Interfaces: []*current.Interface{
		{Name: c.Link(), Mac: hostMAC, Mtu: iface.MTU},
		{Name: c.IfName, Mac: iface.MAC, Mtu: iface.MTU, Sandbox: c.args.Netns},
	}}
	for _, a := range iface.Addresses {
		result.IPs = append(result.IPs, &current.IPConfig{Interface: current.Int(1), Address: *ipNet(a.Prefix), Gateway: a.Gateway.AsSlice()})
		result.Routes = append(result.Routes, &types.Route{Dst: *everywhere(a.Gateway), GW: a.Gateway.AsSlice()})
	}
	return result
}

// del needs no agent: one that starts later frees whatever has no link.
func del(ctx context.Context, c *call) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	_ = c.agent.Delete(ctx, c.Attachment)
	if err := deleteVeth(c.Link()); err != nil {
		return err
	}
	sandbox, err := enter(c.args.Netns)
	if err != nil { // the namespace is gone, and its rules with it
		return ifb.Delete(c.ContainerID)
	}
	defer sandbox.close()
	if err := sandbox.pruneSourceRules(); err != nil {
		return err
	}
	attached, err := sandbox.isAttached(c.ContainerID)
	if attached || err != nil {
		return err // another interface may still send through the device
	}
	return ifb.Delete(c.ContainerID)
}

func collect(ctx context.Context, c *call) error {
	var keep []api.Attachment
	for _, a := range c.ValidAttachments {
		keep = append(keep, api.Attachment{ContainerID: a.ContainerID, IfName: a.IfName})
	}
	return c.agent.Collect(ctx, keep)
}

func status(ctx context.Context, c *call) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	switch s, err := c.agent.Status(ctx); {
	case err != nil:
		return types.NewError(errNotAvailable, err.Error(), "")
	case !s.Ready && s.Pods > 0 && s.SwitchDown:
		return types.NewError(errLimitedConnectivity, s.Reason, "")
	case !s.Ready:
		return types.NewError(errNotAvailable, s.Reason, "")
	}
	return nil
}

// argument returns one value of CNI_ARGS. Runtimes pass many that are not for us.
func argument(args, name string) string {
	for pair := range strings.SplitSeq(args, ";") {
		if value, ok := strings.CutPrefix(pair, name+"="); ok {
			return value
		}
	}
	return ""
}
