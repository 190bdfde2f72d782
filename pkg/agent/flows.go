package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/pods"
)

const (
	subjectFlows = "flows"
	// restoreTime is how long flow-restore-wait may stay set for the sake of flows that are not ours to know.
	restoreTime = 10 * time.Second
)

// owner is a peer's subnet, a pod's first address, or zero for the pipeline. Of
// the policies' flows, it is a member's address, or zero for all others.
type owner struct {
	prefix netip.Prefix
	policy bool
}

// attachment is where a pod is on the switch.
type attachment struct {
	address netip.Addr
	port    openflow.Port
	device  int
	// bandwidth has the limits that its flows enforce. If the switch refused their meters, meterErr says why.
	bandwidth api.Bandwidth
	meterErr  error
}

// flowState is what the loop knows of the bridge's flows.
type flowState struct {
	table  ovs.FlowTable[owner]
	meters meterTable
	// wanted has the pods whose flows are in table, and attached those whose
	// flows are in the switch, by link. Neither map is changed once made.
	wanted, attached map[string]attachment
	// judged has the pods whose policies are in the switch.
	judged []pods.Pod
	// policySince is when the oldest event of policies arrived that is not yet there.
	policySince time.Time
	// synced is the connection over which the switch was last made right, at syncedAt.
	synced   *openflow.Conn
	syncedAt time.Time
	// suspect is true if someone else may have changed a flow since.
	suspect          bool
	bundles, changes int
	// err says why the flows may be wrong.
	err error
}

// wantLocalFlows sets the flows of the pipeline and the pods.
func (l *loop) wantLocalFlows() {
	f, numbers := &l.flows, l.ports.numbers
	if l.ports.missing() != nil {
		return
	}
	f.table.Set(owner{}, pipelineNode(l.plan, numbers).Flows())
	l.wantPodFlows()
}

// wantPodFlows sets the flows and meters of the pods that have a port.
func (l *loop) wantPodFlows() {
	f := &l.flows
	wanted := make(map[string]attachment, len(l.ports.pods))
	f.meters.wanted = map[openflow.MeterID]openflow.Meter{}
	for _, pod := range l.ports.pods {
		port := l.ports.numbers[pod.Link]
		if port.Number == 0 || port.Device != pod.Index && port.Device != 0 {
			continue
		}
		at := attachment{address: pod.Addresses[0], port: port.Number, device: pod.Index, bandwidth: pod.Bandwidth}
		limited := at.pipelinePod(pod)
		maps.Copy(f.meters.wanted, limited.Meters())
		// A flow with a missing meter would fail the whole bundle, so such a pod runs without limits.
		at.meterErr = f.meters.refusal(limited)
		if at.meterErr != nil {
			at.bandwidth = api.Bandwidth{}
		}
		wanted[pod.Link] = at
	}
	for link, old := range f.wanted {
		if wanted[link] != old {
			f.table.Set(old.owner(), nil)
		}
	}
	for _, pod := range l.ports.pods {
		if at, ok := wanted[pod.Link]; ok && at != f.wanted[pod.Link] {
			f.table.Set(at.owner(), at.pipelinePod(pod).Flows())
		}
	}
	f.wanted = wanted
}

func (a attachment) pipelinePod(pod pods.Pod) flows.LimitedPod {
	return flows.LimitedPod{
		Pod:         flows.Pod{Port: a.port, Addresses: pod.Addresses},
		IngressKbps: a.bandwidth.IngressKbps,
		EgressKbps:  a.bandwidth.EgressKbps,
	}
}

func (a attachment) owner() owner {
	return owner{prefix: netip.PrefixFrom(a.address, a.address.BitLen())}
}

// syncFlows sends what differs, in one bundle.
func (l *loop) syncFlows(ctx context.Context) {
	f := &l.flows
	f.suspect = f.suspect || l.todo&dirtyFlows != 0
	conn, err := l.bridge.get()
	if err == nil {
		err = l.ports.missing()
	}
	if f.err = err; err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, workTime)
	defer cancel()
	var sent openflow.Changes
	timed := timedCommitter{conn, l.metrics}
	if wait := l.journal.Wait(subjectFlows); conn != f.synced || f.suspect && wait == 0 {
		sent, err = l.resync(ctx, timed)
	} else {
		if f.suspect {
			l.postpone(dirtyState, wait)
		}
		sent, err = l.commitDue(ctx, timed)
	}
	if err == nil {
		err = f.meters.prune(ctx, conn)
	}
	if err != nil {
		f.err, f.synced = fmt.Errorf("program the switch: %w", err), nil
		return
	}
	f.attached, f.judged = f.wanted, l.policy.judged
	if sent.Len() > 0 {
		f.bundles, f.changes = f.bundles+1, f.changes+sent.Len()
		if since := l.peers.since; !since.IsZero() {
			l.metrics.eventToSwitch.Observe(time.Since(since).Seconds())
		}
		if !f.policySince.IsZero() {
			l.metrics.policyToSwitch.Observe(time.Since(f.policySince).Seconds())
		}
		l.log.Debug("committed a bundle", zap.Int("added", len(sent.Add)), zap.Int("deleted", len(sent.Delete)), zap.Int("peers", l.peers.count))
	}
	l.peers.since, f.policySince = time.Time{}, time.Time{}
	f.err = l.endRestore(ctx)
}

// commitDue sends what has changed since the last commit.
func (l *loop) commitDue(ctx context.Context, conn timedCommitter) (openflow.Changes, error) {
	if err := l.installMeters(ctx, conn); err != nil {
		return openflow.Changes{}, err
	}
	return l.flows.table.Commit(ctx, conn)
}

// installMeters puts in the meters that flows are about to use, and fits the pods' flows to those that the switch took.
func (l *loop) installMeters(ctx context.Context, conn meterSwitch) error {
	meters := &l.flows.meters
	if err := meters.install(ctx, conn); err != nil {
		return err
	}
	if !meters.refusalsChanged {
		return nil
	}
	meters.refusalsChanged = false
	l.wantPodFlows()
	for _, pod := range l.ports.pods {
		if err := l.flows.wanted[pod.Link].meterErr; err != nil {
			message := fmt.Sprintf("the switch cannot limit the bandwidth of pod %s: %v", pod, err)
			l.events.Warn("BandwidthNotLimited", message)
		}
	}
	return nil
}

// resync reads the switch, and so needs no memory of what reached it.
func (l *loop) resync(ctx context.Context, conn timedCommitter) (openflow.Changes, error) {
	f := &l.flows
	entries, err := conn.Dump(ctx, 0, 0)
	if err != nil {
		return openflow.Changes{}, err
	}
	first, held := f.syncedAt.IsZero(), managed(entries)
	if first && !l.peers.loaded {
		l.adoptPeers(held)
	}
	if first && !l.policy.loaded {
		l.adoptPolicies(held)
	}
	changedMeters, err := f.meters.read(ctx, conn)
	if err != nil {
		return openflow.Changes{}, err
	}
	if err := l.installMeters(ctx, conn); err != nil {
		return openflow.Changes{}, err
	}
	if len(changedMeters) > 0 {
		l.journal.Record(subjectFlows, changedMeters)
	}
	sent, drift, err := f.table.Sync(ctx, conn, held)
	if err != nil {
		return sent, err
	}
	if conn.Conn != f.synced {
		f.synced, f.syncedAt = conn.Conn, time.Now()
		l.duties.podLinks.Trigger() // a restart of OVS deletes their qdiscs, and no event tells of that
	}
	if f.suspect = false; !first && drift.Len() > 0 {
		l.journal.Record(subjectFlows, describe(drift, len(held)))
	}
	return sent, nil
}

// managed leaves out the operator's flows. One that took the place of ours
// leaves ours missing, and so is overwritten.
func managed(entries []openflow.Entry) []openflow.Flow {
	held := make([]openflow.Flow, 0, len(entries))
	for _, e := range entries {
		if flows.KindOf(e.Cookie) != flows.KindOperator {
			held = append(held, e.Flow)
		}
	}
	return held
}

// adoptPeers takes the peers in the switch for the cluster, until that is known.
func (l *loop) adoptPeers(held []openflow.Flow) {
	for _, flow := range held {
		if peer, ok := flows.PeerOf(flow); ok && !peer.Subnet.IsSingleIP() {
			l.flows.table.Set(owner{prefix: peer.Subnet}, peer.Flows())
			l.peers.standIn = append(l.peers.standIn, peer.Subnet)
		}
	}
	slices.SortFunc(l.peers.standIn, netip.Prefix.Compare)
	l.peers.standIn = slices.Compact(l.peers.standIn)
	l.peers.count = len(l.peers.standIn)
}

func describe(drift openflow.Changes, held int) (changes []string) {
	if held == 0 {
		return []string{fmt.Sprintf("put all %d flows back into an empty switch", len(drift.Add))}
	}
	for _, f := range drift.Add {
		changes = append(changes, "put back "+f.String())
	}
	for _, f := range drift.Delete {
		changes = append(changes, "removed "+f.String())
	}
	slices.Sort(changes)
	return keep.Abridge(changes)
}

var errRestoring = errors.New("the switch is still restoring its flows (flow-restore-wait is set)")

// endRestore clears flow-restore-wait, under which a restarted switch forwards
// only what the kernel had cached. Left set, it would stall all new connections.
func (l *loop) endRestore(ctx context.Context) error {
	db, err := l.database.get()
	if err != nil || !db.Restoring() {
		return nil
	}
	// Without its peers, or the flows of other owners' bridges, the switch would
	// drop what the cache still forwards.
	complete := l.peers.loaded && l.policy.loaded || len(l.peers.standIn) > 0
	for name, datapath := range db.Switch().Bridges {
		complete = complete && (datapath != ovs.Kernel || name == l.ports.sent.Name)
	}
	if wait := restoreTime - time.Since(l.flows.syncedAt); !complete && wait > 0 {
		l.postpone(dirtyState, wait)
		return errRestoring
	}
	if err := db.SetRestoring(ctx, false); err != nil || db.Restoring() {
		return errors.Join(errRestoring, err)
	}
	l.log.Info("the flows are in place; cleared flow-restore-wait")
	return nil
}
