package services

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/conntrack"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/kube"
	"github.com/plait-net/plait/pkg/internal/service"
)

// fakeAPI leaves it to the test to feed the store.
type fakeAPI struct {
	forbidden atomic.Bool
}

func (*fakeAPI) Follow(context.Context, *service.Store) {}
func (*fakeAPI) Servers() []netip.AddrPort              { return nil }
func (a *fakeAPI) Trouble() error                       { return a.Forbidden() }
func (a *fakeAPI) Current() bool                        { return !a.forbidden.Load() }

func (a *fakeAPI) Forbidden() error {
	if a.forbidden.Load() {
		return errors.New("services is forbidden")
	}
	return nil
}

// fakeTable is a host that takes any Services.
type fakeTable struct {
	removed atomic.Bool
}

func (*fakeTable) Set(string, *service.Served)      {}
func (*fakeTable) Keep(*keep.Outcome) (bool, error) { return false, nil }

func (p *fakeTable) Remove(*keep.Outcome) error {
	p.removed.Store(true)
	return nil
}

type noPorts struct{}

func (noPorts) Set(string, *service.Served) {}
func (noPorts) Keep(*keep.Outcome)          {}
func (noPorts) Close()                      {}

// rig is the feature on an engine, beside a script that stands for the other features.
type rig struct {
	*enginetest.Rig
	t          *testing.T
	api        *fakeAPI
	table      *fakeTable
	store      *service.Store
	sweeps     *atomic.Int32
	sweepFails *atomic.Bool
	others     *enginetest.Script
}

func run(t *testing.T, replace bool, found []openflow.Flow, test func(rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := rig{Rig: enginetest.NewRig(), t: t, api: &fakeAPI{}, table: &fakeTable{}, sweeps: &atomic.Int32{}}
		r.sweepFails = &atomic.Bool{}
		r.Switch.Change(func(m *enginetest.Model) {
			for _, flow := range found {
				m.Flows[flow.Key()] = flow
			}
		})
		deps := r.FeatureDeps(&config.Flags{NodeName: "east"})
		hostSide := &hostSide{table: r.table, health: noPorts{}}
		hostSide.sweeper = newSweeper(deps, "host", func(context.Context, *sweeper) error { return nil })
		hostSide.reconciler = keep.NewReconciler(deps.Keep, "table", time.Minute, hostSide.apply)
		s := newServices(deps, func(context.Context, *sweeper) error {
			r.sweeps.Add(1)
			if r.sweepFails.Load() {
				return errors.New("conntrack is out of reach")
			}
			return nil
		}, hostSide)
		s.watch = r.api
		r.store = s.store
		r.others = &enginetest.Script{}
		r.others.Add(func(in *engine.Inputs, _ *engine.Wants) {
			in.Plan = enginetest.Plan
			in.Settings = config.State{Usable: true, Settings: config.Settings{ReplaceKubeProxy: replace}}
			in.Node = &kube.Self{}
			in.Links = &host.Survey{}
			in.Cluster = cluster.NewView("east", func() {})
			in.ClusterVersion = 1
		})
		r.Start(t, r.others, s)
		test(r)
	})
}

func (r rig) after(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// put makes the n-th Service, at 10.96.0.n:53 over UDP, with so many endpoints.
func (r rig) put(n, endpoints int) {
	meta := metav1.ObjectMeta{Namespace: "shop", Name: fmt.Sprint(n), UID: types.UID(fmt.Sprint("uid-", n))}
	r.store.Services().Put(service.ReadService(&corev1.Service{ObjectMeta: meta, Spec: corev1.ServiceSpec{
		ClusterIPs: []string{fmt.Sprint("10.96.0.", n)},
		Ports:      []corev1.ServicePort{{Port: 53, Protocol: corev1.ProtocolUDP}},
	}}))
	meta.Labels = map[string]string{discoveryv1.LabelServiceName: meta.Name}
	slice := &discoveryv1.EndpointSlice{ObjectMeta: meta}
	slice.Ports = []discoveryv1.EndpointPort{{Port: new(int32(53)), Protocol: new(corev1.ProtocolUDP)}}
	for i := range endpoints {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{fmt.Sprintf("10.244.%d.%d", n, 2+i)}})
	}
	r.store.Slices().Put(service.ReadSlice(slice, "east"))
	r.after(time.Second)
}

func (r rig) load() {
	r.store.Services().Replace(nil)
	r.store.Slices().Replace(nil)
	synctest.Wait()
}

// mustHave checks whether any flow's text holds a part.
func (r rig) mustHave(want bool, part string) {
	r.t.Helper()
	if all := fmt.Sprint(slices.Collect(maps.Values(r.Switch.Model().Flows))); strings.Contains(all, part) != want {
		r.t.Errorf("a flow with %q should be there: %t; the switch has %s", part, want, all)
	}
}

func (r rig) mustBeIn(mode api.ServiceMode, ready bool) {
	r.t.Helper()
	if status := r.State().Status(); status.ServiceMode != mode || status.Ready != ready {
		r.t.Errorf("it is in mode %q, want %q; ready should be %t: %s", status.ServiceMode, mode, ready, status.Reason)
	}
}

var earlier = flows.Service{UID: "earlier", Pools: []flows.Pool{{
	Protocol:  flows.UDP,
	Frontends: []flows.Frontend{{Address: netip.MustParseAddrPort("10.96.0.99:53")}},
}}}.Flows()

func TestFlowsAndTableThatWereFoundStandInUntilBothListsHaveCome(t *testing.T) {
	run(t, true, earlier, func(r rig) {
		r.store.Services().Replace(nil)
		r.after(time.Hour)
		r.mustHave(true, "10.96.0.99")
		r.mustBeIn("", false)
		r.load()
		r.mustHave(false, "10.96.0.99")
		r.mustBeIn(api.ServicesForAll, true)
		if r.table.removed.Load() {
			r.t.Error("the host's table has been removed")
		}
	})
}

func TestShortRefusalChangesNothingAndALongOneLeavesServicesToKubeProxy(t *testing.T) {
	run(t, false, nil, func(r rig) {
		r.load()
		r.put(1, 3)
		r.api.forbidden.Store(true)
		r.after(refusalPatience - time.Second)
		r.mustHave(true, "10.96.0.1")
		r.Do(r.others, func(in *engine.Inputs, _ *engine.Wants) { in.PolicyNeedsServices = true })
		r.after(3 * time.Second)
		r.mustBeIn(api.ServicesLeft, true)
		r.mustHave(true, "10.96.0.1")
		r.Do(r.others, func(in *engine.Inputs, _ *engine.Wants) { in.PolicyNeedsServices = false })
		r.mustHave(false, "cookie=0x7007")
		r.mustHave(false, "0x6->ct_mark")
		r.api.forbidden.Store(false)
		r.after(2 * time.Second)
		r.mustBeIn(api.ServicesForPods, true)
		r.mustHave(true, "10.96.0.1")
		r.mustHave(true, "reg5=0x3")
		r.mustHave(true, "0x6->ct_mark")
	})
}

func TestRefusalTakesNoServiceAwayWhereThereIsNoKubeProxy(t *testing.T) {
	run(t, true, nil, func(r rig) {
		r.api.forbidden.Store(true)
		r.after(time.Hour)
		r.api.forbidden.Store(false)
		r.load()
		r.put(1, 3)
		r.api.forbidden.Store(true)
		r.after(time.Hour)
		r.mustHave(true, "10.96.0.1")
		if warnings := fmt.Sprint(r.State().Warnings); r.table.removed.Load() || !strings.Contains(warnings, "forbidden") {
			r.t.Errorf("the host's table is removed, or the warnings are %s", warnings)
		}
	})
}

func TestSlotsExistWhileAServiceNeedsThem(t *testing.T) {
	run(t, false, nil, func(r rig) {
		r.load()
		r.put(1, 3)
		r.put(2, 3)
		r.put(1, 5)
		r.mustHave(true, "reg5=0x3")
		r.put(2, 4)
		r.mustHave(false, "reg5=0x3")
		r.mustHave(true, "reg5=0x5")
	})
}

func TestServiceThatTheSwitchRejectsIsHeldBackAlone(t *testing.T) {
	run(t, false, nil, func(r rig) {
		r.Change(func(m *enginetest.Model) {
			m.Rejects = func(f openflow.Flow) bool { return strings.Contains(f.String(), "10.244.1.") }
		})
		r.load()
		r.put(1, 1)
		r.put(2, 1)
		r.mustHave(false, "10.96.0.1")
		r.mustHave(true, "10.96.0.2")
		r.mustBeIn(api.ServicesForPods, true)
		if warnings := fmt.Sprint(r.State().Warnings); !strings.Contains(warnings, "Service shop/1") {
			r.t.Errorf("the warnings are %s", warnings)
		}
	})
}

func TestConntrackIsReadOnlyForChangesThatCanStrandAConnection(t *testing.T) {
	run(t, false, nil, func(r rig) {
		r.load()
		r.put(1, 0)
		r.after(time.Hour)
		for _, c := range []struct {
			endpoints int
			sweeps    int32
		}{{1, 2}, {3, 0}, {2, 2}} {
			before := r.sweeps.Load()
			r.put(1, c.endpoints)
			r.after(time.Hour)
			if sweeps := r.sweeps.Load() - before; sweeps != c.sweeps {
				r.t.Errorf("going to %d endpoints takes %d sweeps", c.endpoints, sweeps)
			}
		}
	})
}

func TestFailingSweepIsAWarningOnlyIfItLastsWhileTheSwitchIsUp(t *testing.T) {
	run(t, false, nil, func(r rig) {
		r.load()
		r.sweepFails.Store(true)
		r.put(1, 1)
		r.Change(func(m *enginetest.Model) { m.Down = true })
		r.after(time.Minute)
		r.Change(func(m *enginetest.Model) { m.Down = false })
		if warnings := r.State().Warnings; len(warnings) > 0 {
			r.t.Errorf("the switch comes back to the warnings %v", warnings)
		}
		r.after(2 * failurePatience)
		if warnings := fmt.Sprint(r.State().Warnings); !strings.Contains(warnings, "out of reach") {
			r.t.Errorf("the warnings are %s", warnings)
		}
	})
}

func TestOnlyConnectionsThatCannotRecoverAreStale(t *testing.T) {
	frontend, former := netip.MustParseAddrPort("10.96.0.1:53"), netip.MustParseAddrPort("10.96.0.2:53")
	serving, gone := netip.MustParseAddrPort("10.244.1.2:53"), netip.MustParseAddrPort("10.244.1.3:53")
	s := &sweeper{
		serving: map[service.Key][]netip.AddrPort{
			{Address: frontend, Protocol: flows.UDP}: {serving},
			{Address: frontend, Protocol: flows.TCP}: nil,
		},
		former: map[service.Key]int{{Address: former, Protocol: flows.UDP}: 1},
	}
	type connection struct {
		protocol       flows.Protocol
		called, server netip.AddrPort
		answered       bool
	}
	stale := []connection{
		{flows.UDP, frontend, gone, true},
		{flows.UDP, frontend, frontend, false},
		{flows.UDP, former, serving, true},
		{flows.TCP, frontend, frontend, false},
	}
	sound := []connection{
		{flows.UDP, frontend, serving, false},
		{flows.UDP, former, former, true},
		{flows.UDP, gone, gone, false},
		{flows.TCP, frontend, frontend, true},
		{flows.TCP, frontend, gone, false},
	}
	for _, c := range slices.Concat(stale, sound) {
		entry := conntrack.Entry{Protocol: uint8(c.protocol), Answered: c.answered}
		entry.Original.Destination = c.called
		entry.Reply.Source = c.server
		if s.isStale(entry) != slices.Contains(stale, c) {
			t.Errorf("%+v is stale: %t", c, s.isStale(entry))
		}
	}
}
