// Package cni is Plait's CNI plugin. It makes a pod's veth and configures the
// pod's end; the agent leases the addresses and programs the switch.
package cni

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	cniversion "github.com/containernetworking/cni/pkg/version"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/ifb"
	"github.com/plait-net/plait/pkg/internal/version"
)

const (
	// agentTimeout is how long ADD waits for an agent that is starting, and DEL, CHECK and STATUS for one that hangs.
	agentTimeout = 5 * time.Second
	// callTimeout bounds the requests of one run of the plugin.
	callTimeout = 30 * time.Second
)

// Main runs the verb that the environment names, and exits on failure.
func Main() {
	verbs := skel.CNIFuncs{
		Add:    verb(add),
		Del:    verb(del),
		Check:  verb(check),
		GC:     verb(collect),
		Status: verb(status),
	}
	versions := cniversion.PluginSupports("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")
	skel.PluginMainFuncs(verbs, versions, "CNI plugin of the Plait pod network, version "+version.String())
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
		Bandwidth struct {
			IngressRate uint64
			EgressRate  uint64
		}
	}
}

// verb wraps one of the plugin's verbs for the CNI library.
func verb(run func(context.Context, *call) error) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		c, err := newCall(args)
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
		defer cancel()
		return withCNICode(run(ctx, c))
	}
}

func newCall(args *skel.CmdArgs) (*call, error) {
	var conf types.NetConf
	opts := options{Socket: api.DefaultSocket}
	confErr := json.Unmarshal(args.StdinData, &conf)
	optsErr := json.Unmarshal(args.StdinData, &opts)
	if err := errors.Join(confErr, optsErr); err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "cannot read the network configuration", err.Error())
	}
	rates := opts.RuntimeConfig.Bandwidth
	return &call{
		NetConf:    conf,
		Attachment: api.Attachment{ContainerID: args.ContainerID, IfName: args.IfName},
		args:       args,
		agent:      api.NewClient(opts.Socket),
		bandwidth:  api.NewBandwidth(rates.IngressRate, rates.EgressRate),
	}, nil
}

// del needs no agent: one that starts later frees whatever has no link.
func del(ctx context.Context, c *call) error {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	_ = c.agent.Delete(ctx, c.Attachment)
	if err := deleteVeth(c.Link()); err != nil {
		return err
	}

	sandbox, err := openSandbox(c.args.Netns)
	if err != nil {
		// The namespace is gone, and its rules with it.
		return ifb.Delete(c.ContainerID)
	}
	defer sandbox.close()
	if err := sandbox.pruneSourceRules(); err != nil {
		return err
	}
	attached, err := sandbox.isAttached(c.ContainerID)
	if err != nil {
		return err
	}
	if attached {
		return nil // another interface may still send through the ifb device
	}
	return ifb.Delete(c.ContainerID)
}

// collect is the verb GC.
func collect(ctx context.Context, c *call) error {
	var valid []api.Attachment
	for _, a := range c.ValidAttachments {
		valid = append(valid, api.Attachment{ContainerID: a.ContainerID, IfName: a.IfName})
	}
	return c.agent.Collect(ctx, valid)
}

func status(ctx context.Context, c *call) error {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	agent, err := c.agent.Status(ctx)
	switch {
	case err != nil:
		return types.NewError(codeNotAvailable, err.Error(), "")
	case agent.Ready:
		return nil
	case agent.SwitchDown && agent.Pods > 0:
		return types.NewError(codeLimitedConnectivity, agent.Reason, "")
	default:
		return types.NewError(codeNotAvailable, agent.Reason, "")
	}
}
