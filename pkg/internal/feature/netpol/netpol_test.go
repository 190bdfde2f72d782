package netpol

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/pods"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// fakeAPI hands the feature's sinks to the test, which feeds them.
type fakeAPI struct {
	mu    sync.Mutex
	store *policy.Store
	// allPods is nil while they are not watched, and lists counts their watches.
	allPods policy.Sink[*policy.Pod]
	lists   int
	trouble error
}

func (a *fakeAPI) locked(do func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	do()
}

func (a *fakeAPI) Follow(_ context.Context, store *policy.Store) {
	store.ClusterPolicies().Replace(nil)
	a.locked(func() { a.store = store })
}

func (a *fakeAPI) FollowNodes(context.Context, policy.Sink[policy.LabelledNode]) {}

func (a *fakeAPI) Unsupported() error          { return nil }
func (a *fakeAPI) Behind(context.Context) bool { return false }

func (a *fakeAPI) Trouble() (err error) {
	a.locked(func() { err = a.trouble })
	return err
}

func (a *fakeAPI) FollowAllPods(ctx context.Context, sink policy.Sink[*policy.Pod]) {
	a.locked(func() {
		a.allPods = sink
		a.lists++
	})
	<-ctx.Done()
	a.locked(func() { a.allPods = nil })
}

// rig is the feature on an engine, beside a script that stands for the other features.
type rig struct {
	*enginetest.Rig
	t      *testing.T
	api    *fakeAPI
	others *enginetest.Script
	table  *watchedTable
	netpol *netpol
}

func run(t *testing.T, prepare func(*enginetest.Model), test func(rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := rig{Rig: enginetest.NewRig(), t: t, api: &fakeAPI{}, others: &enginetest.Script{}, table: &watchedTable{}}
		r.Switch.Change(prepare)
		n := newNetpol(r.FeatureDeps(&config.Flags{}), func(feature.Deps, func()) hostTable { return r.table })
		r.netpol = n
		n.newWatch = func() watch { return r.api }
		r.others.Add(func(in *engine.Inputs, _ *engine.Wants) {
			in.Plan = enginetest.Plan
			in.Settings = config.State{Usable: true, Settings: config.Settings{NetworkPolicy: config.PolicyEnforce}}
		})
		r.Start(t, r.others, n)
		test(r)
	})
}

// runLoaded is run on an empty switch, after the empty lists of a cluster have arrived.
func runLoaded(t *testing.T, test func(rig)) {
	run(t, func(*enginetest.Model) {}, func(r rig) {
		r.load()
		test(r)
	})
}

func (r rig) load() {
	r.api.store.Namespaces().Replace(nil)
	r.api.store.OwnPods().Replace(nil)
	r.api.store.Policies().Replace(nil)
	synctest.Wait()
}

func (r rig) setServiceMode(mode api.ServiceMode) {
	r.Do(r.others, func(in *engine.Inputs, _ *engine.Wants) { in.ServiceMode = mode })
}

func (r rig) after(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (r rig) parse(namespace, spec string) *policy.Policy {
	var parsed networkingv1.NetworkPolicySpec
	if err := yaml.UnmarshalStrict([]byte(spec), &parsed); err != nil {
		r.t.Fatal(err)
	}
	encoded, _ := parsed.Marshal()
	return policy.Decode(namespace, "p", spec, encoded)
}

// policy makes the policy of a namespace.
func (r rig) policy(namespace, spec string) *policy.Policy {
	p := r.parse(namespace, spec)
	r.api.store.Policies().Put(p)
	synctest.Wait()
	return p
}

// addPod starts the pod of a namespace, with the given last byte of its address.
func (r rig) addPod(namespace string, host byte) pods.Pod {
	addr := netip.AddrFrom4([4]byte{10, 244, 1, host})
	pod := pods.Pod{Link: namespace, Name: namespace + "/pod", Addresses: []netip.Addr{addr}}
	r.api.store.OwnPods().Put(&policy.Pod{Namespace: namespace, Name: pod.Name, Labels: policy.MakeLabels(nil)})
	r.Do(r.others, func(in *engine.Inputs, w *engine.Wants) {
		in.Pods = append(slices.Clone(in.Pods), pod)
		in.PodsVersion++
		w.SetPort(engine.Port{Row: ovs.Port{Name: pod.Link}, Flows: func(number openflow.Port, _ bool) []openflow.Flow {
			return flows.Pod{Port: number, Addresses: pod.Addresses}.Flows()
		}})
	})
	return pod
}

func (r rig) removePods() {
	r.Do(r.others, func(in *engine.Inputs, w *engine.Wants) {
		for _, pod := range in.Pods {
			w.RemovePort(pod.Link)
		}
		in.Pods = nil
		in.PodsVersion++
	})
}

// mustHave checks whether any flow's text holds a part.
func (r rig) mustHave(want bool, part string) {
	r.t.Helper()
	var texts []string
	for _, flow := range r.Switch.Model().Flows {
		texts = append(texts, flow.String())
	}
	if all := strings.Join(texts, "\n"); strings.Contains(all, part) != want {
		r.t.Errorf("a flow with %q should be there: %t; the switch has:\n%s", part, want, all)
	}
}

func (r rig) mustIsolate(want bool, pod pods.Pod) {
	r.t.Helper()
	r.mustHave(want, fmt.Sprintf("table=60,priority=50,ip,ip_dst=%s actions=set_field:0xa->reg8,goto_table:90", pod.Addresses[0]))
}

func (r rig) mustStart(want bool, pod pods.Pod) {
	r.t.Helper()
	if err := r.State().Unstartable(pod); (err == nil) != want {
		r.t.Errorf("%s should start: %t; it waits because of %v", pod, want, err)
	}
}

func (r rig) mustWarn(part string) {
	r.t.Helper()
	if warnings := fmt.Sprint(r.State().Status().Warnings); !strings.Contains(warnings, part) {
		r.t.Errorf("the warnings are %s, want %q", warnings, part)
	}
}

const (
	denyAll   = `{podSelector: {}}`
	fromPods  = `{podSelector: {}, ingress: [{from: [{namespaceSelector: {}}]}]}`
	port80    = `{podSelector: {}, ingress: [{ports: [{port: 80}]}]}`
	remoteSrc = "ip_src=10.244.2.2 "
)

var remote = &policy.Pod{
	Namespace: "far", Name: "far/pod", Labels: policy.MakeLabels(nil), Addresses: []netip.Addr{netip.MustParseAddr("10.244.2.2")},
}

func TestPodIsIsolatedNoLaterThanItIsAttached(t *testing.T) {
	runLoaded(t, func(r rig) {
		r.policy("shop", denyAll)
		r.mustStart(true, r.addPod("shop", 2))
		first := fmt.Sprint(r.Switch.Model().Bundles[0])
		if !strings.Contains(first, "table=60,priority=50,ip,ip_dst=10.244.1.2") {
			r.t.Errorf("the first bundle is %s", first)
		}
	})
}

func TestOnlyPodsThatNeedTheListOfAllPodsWaitForIt(t *testing.T) {
	runLoaded(t, func(r rig) {
		running := r.addPod("running", 2)
		r.policy("running", fromPods)
		r.policy("job", fromPods)
		r.policy("other", denyAll)
		job, other := r.addPod("job", 3), r.addPod("other", 4)
		r.mustStart(true, other)
		r.mustIsolate(true, other)
		r.mustStart(false, job)
		r.mustIsolate(true, job)
		r.mustIsolate(false, running) // or its peers would be cut off

		r.api.allPods.Replace([]*policy.Pod{remote})
		synctest.Wait()
		r.mustStart(true, job)
		r.mustIsolate(true, running)
		r.mustHave(true, remoteSrc)
	})
}

func TestPolicyWhoseListNeverComesFailsClosed(t *testing.T) {
	runLoaded(t, func(r rig) {
		running := r.addPod("running", 2)
		r.policy("running", fromPods)
		r.after(waitTime - time.Second)
		r.mustWarn("wait for the list of all Pods")
		r.mustIsolate(false, running)
		r.api.locked(func() { r.api.trouble = errors.New("pods is forbidden") })
		r.after(2 * time.Second)
		r.mustWarn("pods is forbidden")
		r.mustIsolate(true, running)
	})
}

func TestWatchOfAllPodsLingersBetweenTheRunsOfAJob(t *testing.T) {
	runLoaded(t, func(r rig) {
		watched := func(want bool, lists int) {
			r.t.Helper()
			r.api.locked(func() {
				if (r.api.allPods != nil) != want || r.api.lists != lists {
					r.t.Errorf("after %d lists, they are watched: %t; want %t after %d", r.api.lists, !want, want, lists)
				}
			})
		}
		p := r.policy("job", fromPods)
		watched(false, 0)
		r.addPod("job", 2)
		r.api.allPods.Replace([]*policy.Pod{remote})
		r.removePods()
		r.after(time.Hour)
		r.mustStart(true, r.addPod("job", 3))
		r.removePods()
		watched(true, 1)
		r.after(lingerTime + time.Second)
		watched(false, 1)

		r.addPod("job", 4)
		watched(true, 2)
		r.api.store.Policies().Delete(p)
		synctest.Wait()
		watched(false, 2)
	})
}

func TestPolicyThatTheSwitchRejectsIsRefusedWithoutAGapForOthers(t *testing.T) {
	runLoaded(t, func(r rig) {
		r.addPod("good", 2)
		bad := r.addPod("bad", 3)
		r.policy("good", port80)
		r.Change(func(m *enginetest.Model) {
			m.Rejects = func(f openflow.Flow) bool { return strings.Contains(f.String(), "tcp_dst=666") }
			m.Bundles = nil
		})
		r.policy("bad", `{podSelector: {}, ingress: [{ports: [{port: 666}, {port: 667}]}]}`)
		r.after(2 * reconsiderEvery)
		r.mustWarn("NetworkPolicy bad/p is refused")
		r.mustIsolate(true, bad)
		r.mustHave(false, "tcp_dst=667")
		if bundles := r.Switch.Model().Bundles; len(bundles) != 1 || bundles[0].Len() != 1 {
			r.t.Errorf("it took the bundles %v", bundles)
		}

		r.Change(func(m *enginetest.Model) { m.Rejects = nil })
		r.after(reconsiderEvery)
		r.mustHave(true, "tcp_dst=667")
	})
}

func TestPodWhoseIsolationIsRejectedLeavesTheSwitch(t *testing.T) {
	runLoaded(t, func(r rig) {
		other, pod := r.addPod("other", 2), r.addPod("shop", 3)
		r.policy("other", port80)
		r.Change(func(m *enginetest.Model) {
			m.Rejects = func(f openflow.Flow) bool { return flows.OfPolicies(f) && strings.Contains(f.String(), "10.244.1.3") }
		})
		r.policy("shop", denyAll)
		r.mustHave(false, "10.244.1.3")
		r.mustStart(false, pod)
		r.mustStart(true, other)
		r.mustHave(true, "tcp_dst=80 ")
	})
}

func TestFullTableIsBlamedOnItsLargestUserAndNotOnTheLatest(t *testing.T) {
	runLoaded(t, func(r rig) {
		r.addPod("good", 2)
		r.addPod("hog", 3)
		r.policy("good", port80)
		r.policy("hog", `{podSelector: {}, ingress: [{ports: [{port: 1001, endPort: 65534}]}]}`)
		r.Change(func(m *enginetest.Model) {
			for _, flow := range m.Flows {
				if flows.OfPolicies(flow) {
					m.TableRoom++
				}
			}
		})
		r.policy("good", `{podSelector: {}, ingress: [{ports: [{port: 80}, {port: 82}]}]}`)
		r.mustWarn("NetworkPolicy hog/p is refused")
		r.mustHave(true, "tcp_dst=82 ")
	})
}

func TestFailingWatchOfNamespacesKeepsNoPodOpen(t *testing.T) {
	run(t, func(*enginetest.Model) {}, func(r rig) {
		r.api.store.OwnPods().Replace(nil)
		r.api.store.Policies().Replace(nil)
		running := r.addPod("shop", 2)
		r.policy("shop", denyAll)
		r.mustIsolate(true, running)
		r.mustStart(true, r.addPod("other", 3))
	})
}

func TestFlowsThatWereFoundStandInUntilThePoliciesAreKnown(t *testing.T) {
	isolated := pods.Pod{Addresses: []netip.Addr{netip.MustParseAddr("10.244.1.2")}}
	found := flows.Policies{}.Member(remote.Addresses[0], []*flows.Rule{{ID: 1}})[0]
	prepare := func(m *enginetest.Model) {
		m.Flows[found.Key()] = found
		m.Config.Labels = map[string]string{labelIngress: "10.244.1.2"}
	}
	run(t, prepare, func(r rig) {
		r.mustIsolate(true, isolated)
		r.mustHave(true, remoteSrc)
		if r.State().Unready == nil {
			r.t.Error("it is ready without the policies")
		}
		r.load()
		if m := r.Switch.Model(); len(m.Flows) > 0 || m.Config.Labels[labelIngress] != "" || r.State().Unready != nil {
			r.t.Errorf("without any policy, the switch has %v and %v: %v", m.Flows, m.Config.Labels, r.State().Unready)
		}
	})
}

// watchedTable is a host that knows whether it has a table, and what that holds.
type watchedTable struct {
	exists, broken atomic.Bool
	held           atomic.Pointer[flows.Policies]
}

func (w *watchedTable) Covers(flows.Policies) bool { return w.exists.Load() }

func (w *watchedTable) Keep(p flows.Policies, _ *keep.Outcome) error {
	if w.broken.Load() {
		return errors.New("the kernel does not answer")
	}
	w.held.Store(&p)
	w.exists.Store(len(p.Isolated[flows.Egress]) > 0)
	return nil
}

// The lists of policies and of Services, and the reading of the switch, may arrive in any order.
func TestHostJudgesUntilWellAfterTheSwitchHasTakenOver(t *testing.T) {
	const pass = "table=50,priority=150,reg0=0x1,reg1=0x2 "
	for _, order := range []string{"dsp", "dps", "sdp", "spd", "pds", "psd"} {
		first := flows.HostJudgesFlows()[0]
		prepare := func(m *enginetest.Model) {
			m.Flows[first.Key()] = first
			m.Config.Labels = map[string]string{labelEgress: "10.244.1.2"}
			m.Down = true
		}
		run(t, prepare, func(r rig) {
			r.table.exists.Store(true)
			r.api.store.Namespaces().Replace(nil)
			r.api.store.OwnPods().Replace(nil)
			r.addPod("shop", 2)
			for i, event := range order {
				switch event {
				case 'd':
					r.Change(func(m *enginetest.Model) { m.Down = false })
				case 's':
					r.setServiceMode(api.ServicesForPods)
				case 'p':
					r.api.store.Policies().Replace([]*policy.Policy{r.parse("shop", `{podSelector: {}, policyTypes: [Egress]}`)})
				}
				r.after(overlapTime / 2)
				r.mustHave(i < 2 && strings.Contains(order[:i+1], "d"), pass)
				if !r.table.exists.Load() {
					r.t.Errorf("after %s, the host's table is gone", order[:i+1])
				}
			}
			r.after(overlapTime)
			if r.table.exists.Load() {
				r.t.Errorf("after %s, the host's table stays", order)
			}
		})
	}
}
