package agent

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/pods"
)

const (
	subjectBridge = "bridge"
	// settleTime is how long a transaction waits for ovs-vswitchd to act on the one before.
	settleTime = time.Second
)

// portState is what the loop knows of the bridge's rows.
type portState struct {
	// sent is the bridge as it was last written, at sentAt.
	sent   ovs.Bridge
	sentAt time.Time
	// remade is when a port was last removed to be made anew.
	remade       time.Time
	transactions int
	// numbers is what ovs-vswitchd made of each port.
	numbers map[string]ovs.PortState
	labels  map[string]string
	pods    []pods.Pod
	// err says why the rows may be wrong.
	err error
}

func bridgeRows(p plan.Plan, local []pods.Pod) ovs.Bridge {
	bridge := p.Bridge()
	bridge.Labels, bridge.Ports = p.Labels(), []ovs.Port{p.GatewayPort(), p.TunnelPort()}
	for _, pod := range local {
		bridge.Ports = append(bridge.Ports, ovs.Port{Name: pod.Link, Device: pod.Index})
	}
	return bridge
}

// syncPorts brings the bridge's rows in line, and the flows that depend on port numbers.
func (l *loop) syncPorts(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, workTime)
	defer cancel()
	p := &l.ports
	db, err := l.database.get()
	if err == nil {
		if err = l.writeRows(ctx, db); err != nil {
			l.postpone(dirtyDatabase, retryEvery)
		}
		bridge, _ := db.Bridge(api.Bridge)
		p.numbers, p.labels = bridge.Ports, bridge.Labels
	}
	p.err = err
	l.wantLocalFlows()
}

func (l *loop) writeRows(ctx context.Context, db *ovs.Database) error {
	p := &l.ports
	// Each transaction makes ovs-vswitchd reconfigure every port, so pods that
	// arrive while it is busy share the next one.
	if wait := settleTime - time.Since(p.sentAt); wait > 0 && !db.Switch().Settled {
		l.postpone(dirtyDatabase, wait)
		return nil
	}
	// The port of a link that was made anew goes in one transaction, and comes back in the next.
	have, _ := db.Bridge(api.Bridge)
	want := bridgeRows(l.plan, slices.DeleteFunc(slices.Clone(p.pods), func(pod pods.Pod) bool {
		device := have.Ports[pod.Link].Device
		return device != 0 && device != pod.Index
	}))
	for d, value := range isolationLabels(l.policy.policies) {
		if l.policy.loaded {
			want.Labels[isolationKeys[d]] = value
		}
	}
	repair := reflect.DeepEqual(want, p.sent)
	if wait := l.journal.Wait(subjectBridge); repair && wait > 0 {
		l.postpone(dirtyDatabase, wait)
		return nil
	}
	changes, err := db.Sync(ctx, want)
	if err != nil {
		return err
	}
	p.sent = want
	switch {
	case len(changes) == 0:
		return l.remakeDeadPort(ctx, db)
	case repair:
		l.journal.Record(subjectBridge, changes)
	default:
		l.log.Debug("updated the bridge", zap.Strings("changes", keep.Abridge(changes)))
	}
	p.sentAt = time.Now()
	p.transactions++
	return nil
}

// remakeDeadPort removes the gateway or tunnel port if it has failed or lost its
// device. OVS makes neither again unless the port is added anew, as the next step does.
func (l *loop) remakeDeadPort(ctx context.Context, db *ovs.Database) error {
	if _, err := l.bridge.get(); err != nil || !db.Switch().Settled {
		return nil
	}
	bridge, _ := db.Bridge(api.Bridge)
	for name, device := range map[string]string{api.Gateway: api.Gateway, api.Tunnel: l.plan.TunnelDevice()} {
		port := bridge.Ports[name]
		lost := port.Number != 0 && device != "" && !l.survey.HasLink(device) && !host.HasLink(device)
		if !lost && port.Error == "" {
			continue
		}
		if wait := 5*retryEvery - time.Since(l.ports.remade); wait > 0 && !lost {
			l.postpone(dirtyDatabase, wait)
			continue
		}
		l.ports.remade, l.ports.sentAt = time.Now(), time.Now()
		if !lost {
			l.ports.sent = ovs.Bridge{} // a retry is no repair
		}
		if err := db.RemovePort(ctx, name); err != nil {
			return fmt.Errorf("remove port %s, to make it anew: %w", name, err)
		}
		return nil
	}
	return nil
}

// missing returns why the gateway or the tunnel port has no number.
func (p *portState) missing() error {
	for _, name := range []string{api.Gateway, api.Tunnel} {
		switch port := p.numbers[name]; {
		case port.Error != "":
			return fmt.Errorf("ovs-vswitchd cannot add port %s: %s", name, port.Error)
		case port.Number == 0:
			return fmt.Errorf("waiting for Open vSwitch: ovs-vswitchd has not added port %s; is it running?", name)
		}
	}
	return nil
}
