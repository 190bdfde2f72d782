package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/plan"
)

const (
	// batchEvery spaces the commits of a burst, since each makes OVS revalidate its datapath flows.
	batchEvery = 50 * time.Millisecond
	// retryEvery is how soon a failed step is tried again without a new event.
	retryEvery = time.Second
	// checkEvery is the time between full checks, and pollEvery the same on a switch without a flow monitor.
	checkEvery = time.Minute
	pollEvery  = 5 * time.Second
)

// loop is the one goroutine that writes to the switch. Each step works from the
// present state, so start-up, a join, a reconnect and a repair are the same thing.
type loop struct {
	*agent
	level zap.AtomicLevel
	cni   host.CNI

	// todo has the changes that this step looks at, and later those put off until due.
	todo, later dirty
	due         time.Time

	config config.State
	survey host.Survey
	peers  peerState
	plan   plan.Plan
	// underlay is where tunnels should end, even while there is no plan to match.
	underlay netip.Addr
	// guessedUnderlay is true while that is the default route's, because the Node has no address.
	guessedUnderlay bool
	// planErr says why the plan is missing or out of date.
	planErr error
	ports   portState
	policy  policyState
	flows   flowState
	told    told
}

type peerState struct {
	// loaded is true once the whole cluster is known. Until then standIn, which
	// was read from the switch, takes its place.
	loaded  bool
	standIn []netip.Prefix
	count   int
	version int
	batched time.Time
	// since is when the oldest event arrived that is not yet in the switch.
	since time.Time
	// standInAddresses has the addresses of the stand-ins, once the firewall has needed them.
	standInAddresses []netip.Addr
}

func (l *loop) run(ctx context.Context) {
	defer l.policy.stop(ctx)
	l.wake(^dirty(0))
	timer := time.NewTimer(checkEvery)
	defer timer.Stop()
	checked := time.Now()
	for {
		select {
		case <-ctx.Done():
			return
		case query := <-l.queries:
			query(l)
			continue
		case <-l.woken:
		case <-timer.C:
		}
		l.todo = dirty(l.dirty.Swap(0))
		now := time.Now()
		if !now.Before(l.due) {
			l.todo, l.later, l.due = l.todo|l.later, 0, time.Time{}
		}
		every := checkEvery
		if l.unmonitored.Load() {
			every = pollEvery
		}
		if now.Sub(checked) >= every {
			l.todo, checked = l.todo|dirtyLinks|dirtyDatabase|dirtyFlows, now
		}
		l.step(ctx)
		l.postpone(dirtyState, retryEvery) // nothing announces the end of a pause, or trouble with the API
		timer.Reset(time.Until(l.due))
	}
}

// postpone has changes looked at again within the given time.
func (l *loop) postpone(what dirty, wait time.Duration) {
	l.later |= what
	if due := time.Now().Add(wait); l.due.IsZero() || due.Before(l.due) {
		l.due = due
	}
}

func (l *loop) step(ctx context.Context) {
	if l.todo&dirtySettings != 0 {
		l.config = l.settings.State(l.kube == nil || l.self.Load() != nil)
		l.level.SetLevel(l.config.LogLevel)
		l.followPolicies(ctx)
	}
	if l.todo&(dirtyNodes|dirtySettings) != 0 {
		l.settle()
	}
	if l.todo&(dirtyNodes|dirtySettings|dirtyLinks|dirtyDatabase) != 0 {
		l.replan()
	}
	if l.todo&dirtyPods != 0 {
		l.ports.pods = l.pods.List()
	}
	if l.plan.Valid() {
		// Policies come first, so that a pod's go into the switch no later than the pod.
		if l.todo&(dirtyPods|dirtyPolicies|dirtySettings|dirtyDatabase) != 0 {
			l.compilePolicies(ctx)
		}
		if l.todo&(dirtyPods|dirtyLinks|dirtyDatabase) != 0 {
			l.syncPorts(ctx)
		}
		l.syncFlows(ctx)
	}
	if ctx.Err() == nil {
		l.assign()
		l.publish()
	}
}

// settle turns the cluster's events into wanted flows: at once after a quiet
// spell, and once in batchEvery during a burst.
func (l *loop) settle() {
	p := &l.peers
	if wait := batchEvery - time.Since(p.batched); wait > 0 {
		l.postpone(dirtyNodes, wait)
		return
	}
	if !l.config.Usable {
		return
	}
	rules := cluster.Rules{ClusterCIDRs: l.config.ClusterCIDRs, WidestIPv4: l.config.WidestIPv4, WidestIPv6: l.config.WidestIPv6}
	if l.kube != nil {
		rules.APIServer = l.kube.Servers()
	}
	now := time.Now()
	update, loaded := l.view.Settle(rules)
	if !loaded {
		return
	}
	if !p.loaded {
		for _, subnet := range p.standIn {
			l.flows.table.Set(owner{prefix: subnet}, nil)
		}
		p.loaded, p.standIn, p.count = true, nil, 0
		l.todo |= dirtyDatabase
	}
	for _, route := range update.Routes {
		if route.Via.IsValid() {
			l.flows.table.Set(owner{prefix: route.Subnet}, flows.Peer{Subnet: route.Subnet, Address: route.Via}.Flows())
			p.count++
		} else {
			l.flows.table.Set(owner{prefix: route.Subnet}, nil)
			p.count--
		}
	}
	if p.version = update.Version; len(update.Routes) > 0 {
		if p.batched = now; p.since.IsZero() {
			p.since = update.Since
		}
	}
	l.reportRefused(update.Refused)
}

func (l *loop) reportRefused(members []cluster.Member) {
	const most = 20 // one wrong setting can refuse thousands
	reported := 0
	for _, m := range members {
		if errors.Is(m.Problem, cluster.ErrNoSubnet) {
			l.log.Debug("a node has no subnet yet", zap.String("node", m.Name))
		} else if reported++; reported <= most {
			l.events.WarnAbout(m.Name, "NodeRefused", fmt.Sprintf("node %q is left out of the overlay: %v", m.Name, m.Problem))
		}
	}
	if reported > most {
		l.log.Warn("more nodes are left out of the overlay", zap.Int("count", reported-most))
	}
}
