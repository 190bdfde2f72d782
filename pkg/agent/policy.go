package agent

import (
	"cmp"
	"context"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/pods"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// task is a goroutine that the loop starts and stops.
type task struct {
	cancel context.CancelFunc
	done   sync.WaitGroup
}

func (t *task) want(ctx context.Context, wanted bool, run func(context.Context)) {
	switch {
	case wanted && t.cancel == nil:
		ctx, t.cancel = context.WithCancel(ctx)
		t.done.Go(func() { run(ctx) })
	case !wanted && t.cancel != nil:
		t.cancel()
		t.done.Wait()
		t.cancel = nil
	}
}

// policyState is what the loop knows of NetworkPolicies.
type policyState struct {
	// store is nil while policies are off.
	store            *policy.Store
	watches, allPods task
	// loaded is true once they have been compiled. Until then the switch keeps the
	// rules that it has, and the pods that its bridge names stay isolated.
	loaded   bool
	policies flows.Policies
	members  map[netip.Addr]bool
	// judged has the pods that the wanted flows and host take into account. It is never changed.
	judged []pods.Pod
	host   policing
	// blocked is since when a change has been waiting for the list of all Pods, and
	// wantedUntil is how long that list is wanted even if nothing waits any more.
	blocked, wantedUntil time.Time
}

const (
	// slowList is how long policies may wait for the Pods without a warning.
	slowList = 10 * time.Second
	// retryTime covers a kubelet's next try at a pod whose ADD gave up on that list.
	retryTime = 2 * time.Minute
)

// policing is a version of the rules that the host enforces.
type policing struct {
	store   *policy.Store
	version int
	audit   bool
	// standIn names the isolated pods while there is no store to ask.
	standIn [2]string
}

func (p *policyState) stop(ctx context.Context) {
	p.allPods.want(ctx, false, nil)
	p.watches.want(ctx, false, nil)
}

// followPolicies starts or stops their watches, as the settings say.
func (l *loop) followPolicies(ctx context.Context) {
	p := &l.policy
	switch on := l.kube != nil && l.config.Usable && l.config.NetworkPolicy != config.PolicyOff; {
	case on && p.store == nil:
		store := policy.NewStore(l.waker(dirtyPolicies))
		p.store = store
		p.watches.want(ctx, true, func(ctx context.Context) { l.kube.FollowPolicies(ctx, l.flags.NodeName, store) })
	case !on:
		p.stop(ctx)
		p.store = nil
	}
}

// compilePolicies sets the wanted flows of the policies, for the pods in l.ports.
func (l *loop) compilePolicies(ctx context.Context) {
	p, audit := &l.policy, l.config.NetworkPolicy == config.PolicyAudit
	update := policy.Update{Changed: true}
	if store := p.store; store != nil {
		node := policy.Node{Subnets: l.plan.Subnets}
		for _, pod := range l.ports.pods {
			node.Pods = append(node.Pods, policy.Local{Name: pod.Name, UID: pod.UID, Addresses: pod.Addresses})
		}
		var err error
		update, err = store.Compile(node)
		if l.followAllPods(ctx, update.NeedsPods, err == nil); err != nil {
			return
		}
	} else {
		for addr := range p.members {
			l.flows.table.Set(memberOwner(addr), nil)
		}
		p.members, p.blocked = nil, time.Time{}
	}
	update.Policies.Audit = audit
	if update.Changed || audit != p.policies.Audit {
		l.flows.table.Set(policiesOwner, update.Policies.Flows())
		if isolationLabels(update.Policies) != isolationLabels(p.policies) {
			l.wake(dirtyDatabase) // after the flows, which would wait for OVS to reconfigure its ports
		}
	}
	if p.members == nil {
		p.members = map[netip.Addr]bool{}
	}
	for addr, rules := range update.Members {
		l.flows.table.Set(memberOwner(addr), update.Policies.Member(addr, rules))
		if p.members[addr] = true; len(rules) == 0 {
			delete(p.members, addr)
		}
	}
	if !p.loaded {
		l.todo |= dirtyDatabase
	}
	p.loaded, p.policies, p.judged, p.host = true, update.Policies, l.ports.pods, policing{store: p.store, version: update.HostVersion, audit: audit}
	l.flows.policySince = cmp.Or(l.flows.policySince, update.Since)
}

// followAllPods starts or stops their watch.
func (l *loop) followAllPods(ctx context.Context, needed, compiled bool) {
	p, now := &l.policy, time.Now()
	switch {
	case needed && !compiled:
		p.blocked, p.wantedUntil = cmp.Or(p.blocked, now), now.Add(retryTime)
	case needed:
		p.blocked, p.wantedUntil = time.Time{}, time.Time{}
	default:
		p.blocked = time.Time{}
	}
	store, lingers := p.store, now.Before(p.wantedUntil)
	if p.allPods.want(ctx, needed || lingers, func(ctx context.Context) { l.kube.FollowAllPods(ctx, store) }); lingers {
		l.postpone(dirtyPolicies, retryEvery)
	}
}

var policiesOwner = owner{policy: true}

func memberOwner(addr netip.Addr) owner { return owner{netip.PrefixFrom(addr, addr.BitLen()), true} }

// The bridge's external_ids that name the isolated pods, by direction. Later releases read them.
var isolationKeys = [2]string{"plait-isolated-ingress", "plait-isolated-egress"}

func isolationLabels(p flows.Policies) (values [2]string) {
	for d, addrs := range p.Isolated {
		texts := make([]string, len(addrs))
		for i, addr := range addrs {
			texts[i] = addr.String()
		}
		values[d] = strings.Join(texts, ",")
	}
	return values
}

func parseIsolation(values [2]string, audit bool) flows.Policies {
	p := flows.Policies{Audit: audit}
	for d, value := range values {
		for text := range strings.SplitSeq(value, ",") {
			if addr, err := netip.ParseAddr(text); err == nil {
				p.Isolated[d] = append(p.Isolated[d], addr)
			}
		}
	}
	return p
}

// policing returns what the host should enforce. Until the policies are known, that is what the bridge remembers.
func (l *loop) policing() policing {
	if l.policy.loaded {
		return l.policy.host
	}
	return policing{audit: l.config.NetworkPolicy == config.PolicyAudit, standIn: [2]string{l.ports.labels[isolationKeys[0]], l.ports.labels[isolationKeys[1]]}}
}

// adoptPolicies keeps the rules that the switch holds, until the policies are
// known. If it has lost them, isolated pods stay closed.
func (l *loop) adoptPolicies(held []openflow.Flow) {
	remembered := l.policing()
	kept := parseIsolation(remembered.standIn, remembered.audit).Flows()
	has := map[openflow.Key]bool{}
	for _, f := range kept {
		has[f.Key()] = true
	}
	for _, f := range held {
		if flows.OfPolicies(f) && !has[f.Key()] {
			kept = append(kept, f)
		}
	}
	l.flows.table.Set(policiesOwner, kept)
}

func (a *agent) policyKeeper() func(context.Context, policing, *keep.Outcome) error {
	table := host.NewPolicyRules(a.nftables, func() { a.duties.policies.Trigger() })
	return func(_ context.Context, want policing, out *keep.Outcome) error {
		rules, done := parseIsolation(want.standIn, want.audit), want
		if want.standIn != [2]string{} && table.Inherited() {
			return nil // the previous agent's table has the full rules, so keep it
		}
		if want.store != nil {
			rules, done.version = want.store.ForHost()
		}
		rules.Audit = want.audit
		if err := table.Keep(rules, out); err != nil {
			return err
		}
		if old := a.policed.Swap(&done); old == nil || *old != done {
			out.Expected = true
			a.wake(dirtyState)
		}
		return nil
	}
}

func (s *state) enforces() bool {
	return s.policies != nil && s.config.NetworkPolicy == config.PolicyEnforce
}

// policyCheck returns a check that the switch and the host both enforce a pod's policies.
// It asks the host for the first version with that pod, since in a busy cluster it never has the last.
func policyCheck(pod pods.Pod) func(*state) bool {
	var needed *policing
	return func(s *state) bool {
		judged := slices.ContainsFunc(s.judged, func(p pods.Pod) bool {
			return p.Link == pod.Link && p.Name == pod.Name && p.Addresses[0] == pod.Addresses[0]
		})
		if judged && (needed == nil || needed.store != s.hostNeeds.store) {
			needed = &s.hostNeeds
		}
		return judged && s.hostHas.store == needed.store && s.hostHas.version >= needed.version
	}
}

func (a *agent) listPolicies(*http.Request) ([]api.Policy, error) {
	if store := a.state.Load().policies; store != nil {
		return store.InForce(), nil
	}
	return []api.Policy{}, nil
}

func (a *agent) egressRule(r *http.Request) (uint32, error) {
	c, err := decode[api.Connection](r)
	if store := a.state.Load().policies; store != nil && err == nil {
		return store.Allows(c.Source, c.Destination, policy.ParseProtocol(strings.ToUpper(c.Protocol))), nil
	}
	return 0, err
}
