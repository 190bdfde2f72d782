package observe

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// portProtocols has those with ports, by their name in a call.
var portProtocols = map[string]flows.Protocol{"TCP": flows.TCP, "UDP": flows.UDP, "SCTP": flows.SCTP}

// directory gives addresses their names. Its methods may be called concurrently.
type directory struct {
	// self is the name of this node.
	self   string
	known  atomic.Pointer[knowledge]
	remote *remotePods

	mu sync.Mutex
	// isolations spares each packet of a flood a look at all policies. It is emptied with each tick.
	isolations map[isolationKey]isolation

	// These belong to the engine's goroutine. local indexes the pods of that version when it is first called.
	local       func() map[netip.Addr]*pods.Pod
	podsVersion int
}

// knowledge is what the other features knew at one step. It is never changed.
type knowledge struct {
	self     string
	cluster  *cluster.View
	services engine.Services
	policies engine.Policies
	local    func() map[netip.Addr]*pods.Pod
	attached map[string]engine.Attachment
}

type isolationKey struct {
	pod       netip.Addr
	direction flows.Direction
}

// isolation is the result of engine.Policies.Isolating.
type isolation struct {
	policies []string
	byLabels bool
}

// newDirectory takes a nil lister without an API server.
func newDirectory(self string, list podLister) *directory {
	return &directory{self: self, remote: newRemotePods(list), isolations: map[isolationKey]isolation{}}
}

// follow is called on the engine's goroutine.
func (d *directory) follow(in *engine.Inputs, result engine.Result) {
	if d.local == nil || d.podsVersion != in.PodsVersion {
		d.podsVersion = in.PodsVersion
		list := in.Pods
		d.local = sync.OnceValue(func() map[netip.Addr]*pods.Pod { return byAddress(list) })
	}
	d.known.Store(&knowledge{
		self:     d.self,
		cluster:  in.Cluster,
		services: in.Services,
		policies: in.Policies,
		local:    d.local,
		attached: result.Attached,
	})
}

func byAddress(list []pods.Pod) map[netip.Addr]*pods.Pod {
	index := make(map[netip.Addr]*pods.Pod, len(list))
	for i, pod := range list {
		for _, addr := range pod.Addresses {
			index[addr] = &list[i]
		}
	}
	return index
}

func (d *directory) tick() {
	d.remote.forgetOld()
	d.mu.Lock()
	defer d.mu.Unlock()
	clear(d.isolations)
}

// name is nameAtOnce, and may ask the API server about other nodes' pods. It takes the time of the call.
func (d *directory) name(ctx context.Context, call api.Call, at time.Time) api.Call {
	return d.nameRemote(ctx, d.nameAtOnce(call), at)
}

// nameRemote completes a call that nameAtOnce has named.
func (d *directory) nameRemote(ctx context.Context, call api.Call, at time.Time) api.Call {
	for _, party := range []*api.Party{&call.Source, &call.Destination} {
		if d.isRemoteAndNameless(*party) {
			party.Name = d.remote.nameAt(ctx, party.Node, party.Address, at)
		}
	}
	return call
}

func (d *directory) isRemoteAndNameless(p api.Party) bool {
	return p.Kind == api.PartyPod && p.Name == "" && p.Node != d.self
}

// nameAtOnce completes a call from its addresses and its frontend, with what the agent has in memory.
func (d *directory) nameAtOnce(call api.Call) api.Call {
	k := d.known.Load()
	if k == nil {
		return call
	}
	call.Source = k.identify(call.Source)
	call.Destination = k.identify(call.Destination)

	// The gateway refuses for a Service without endpoints, and is no part of that.
	if call.Frontend.IsValid() && call.Destination.Kind == api.PartyNode && call.Destination.Port == flows.RefusingPort {
		call.Destination = api.Party{Address: call.Frontend.Addr(), Port: call.Frontend.Port()}
	}
	protocol := portProtocols[call.Protocol]
	destination := netip.AddrPortFrom(call.Destination.Address, call.Destination.Port)
	if service := k.services.At(destination, protocol); service != "" {
		call.Destination.Kind = api.PartyService
		call.Destination.Name = service
		call.Frontend = destination
	}
	call.Service = k.services.At(call.Frontend, protocol)
	return call
}

func (k *knowledge) identify(p api.Party) api.Party {
	if pod := k.local()[p.Address]; pod != nil {
		return api.Party{Address: p.Address, Port: p.Port, Kind: api.PartyPod, Name: pod.Name, Node: k.self}
	}
	if k.cluster == nil || !p.Address.IsValid() {
		return p
	}
	switch node, subnet := k.cluster.Locate(p.Address); {
	case node == "":
	case !subnet.IsValid() || p.Address == subnet.Addr() || p.Address == flows.Gateway(subnet):
		p.Kind = api.PartyNode
		p.Name = node
	default:
		p.Kind = api.PartyPod
		p.Node = node
		p.Name, _ = k.policies.PodAt(p.Address)
	}
	return p
}

// behind returns the endpoints that a port of some Service leads to.
func (d *directory) behind(port uint16) map[netip.AddrPort]bool {
	if k := d.known.Load(); k != nil {
		return k.services.Behind(port)
	}
	return nil
}

// podOn returns the pod that has a port of the switch, or the zero Party. The meters bound how often it searches.
func (d *directory) podOn(port openflow.Port) api.Party {
	k := d.known.Load()
	if k == nil {
		return api.Party{}
	}
	for _, pod := range k.local() {
		if at, isAttached := k.attached[pod.Link]; isAttached && at.Number == port {
			return k.identify(api.Party{Address: pod.Addresses[0]})
		}
	}
	return api.Party{}
}

func (d *directory) isolationOf(pod netip.Addr, direction flows.Direction) isolation {
	k := d.known.Load()
	if k == nil {
		return isolation{}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	key := isolationKey{pod, direction}
	found, cached := d.isolations[key]
	if !cached {
		found.policies, found.byLabels = k.policies.Isolating(pod, direction)
		d.isolations[key] = found
	}
	return found
}

// decisions names the rules that a packet has matched.
func (d *directory) decisions(met [2]flows.MetRules) []api.Decision {
	k := d.known.Load()
	if k == nil || met == [2]flows.MetRules{} {
		return nil
	}
	return k.policies.Decisions(met)
}

// isUnreported reports whether a party is another node's pod, and the policies know that no Pod has its address.
func (d *directory) isUnreported(p api.Party) bool {
	k := d.known.Load()
	if k == nil || !d.isRemoteAndNameless(p) {
		return false
	}
	_, listed := k.policies.PodAt(p.Address)
	return listed
}
