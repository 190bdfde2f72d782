package engine_test

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/pods"
)

type (
	inputs = engine.Inputs
	wants  = engine.Wants
	model  = enginetest.Model
)

// rig is an engine with a plan and two features.
type rig struct {
	*enginetest.Rig
	t             *testing.T
	first, second *enginetest.Script
}

func run(t *testing.T, test func(rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := rig{Rig: enginetest.NewRig(), t: t, first: &enginetest.Script{}, second: &enginetest.Script{}}
		r.first.Add(func(in *inputs, _ *wants) { in.Plan = enginetest.Plan })
		r.Start(t, r.first, r.second)
		test(r)
	})
}

// numbered returns flows that differ in their priorities, by which the tests know them.
func numbered(priorities ...int) (all []openflow.Flow) {
	for _, priority := range priorities {
		all = append(all, openflow.Flow{Priority: uint16(priority)})
	}
	return all
}

func owner(kind string) engine.Owner { return engine.Owner{Kind: kind} }

func (r rig) set(script *enginetest.Script, kind string, priorities ...int) {
	r.Do(script, func(_ *inputs, w *wants) { w.SetFlows(owner(kind), numbered(priorities...)) })
}

func (r rig) reject(priorities ...int) {
	r.Change(func(m *model) {
		m.Rejects = func(f openflow.Flow) bool { return slices.Contains(priorities, int(f.Priority)) }
	})
}

// port has one flow.
func port(name string, priority int) engine.Port {
	return engine.Port{
		Row:         ovs.Port{Name: name},
		Description: "pod " + name,
		Flows:       func(openflow.Port, bool) []openflow.Flow { return numbered(priority) },
	}
}

func (r rig) mustHold(want ...int) {
	r.t.Helper()
	var have []int
	for _, flow := range r.Switch.Model().Flows {
		have = append(have, int(flow.Priority))
	}
	slices.Sort(have)
	if !slices.Equal(have, want) {
		r.t.Errorf("the switch holds %v, want %v", have, want)
	}
}

// mustSay takes a part of the reason for being unready and one of the warnings, or "" for none.
func (r rig) mustSay(reason, warning string) {
	r.t.Helper()
	fits := func(text, part string) bool { return strings.Contains(text, part) && (text == "") == (part == "") }
	status := r.State().Status()
	if !fits(status.Reason, reason) || !fits(strings.Join(status.Warnings, "; "), warning) {
		r.t.Errorf("the reason is %q and the warnings are %q, want %q and %q", status.Reason, status.Warnings, reason, warning)
	}
}

func (r rig) after(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestRule1AllFeaturesChangesGoIntoOneBundle(t *testing.T) {
	run(t, func(r rig) {
		// Both use the same name for their owner.
		r.second.Add(func(_ *inputs, w *wants) { w.SetFlows(owner("a"), numbered(2)) })
		r.set(r.first, "a", 1)
		r.mustHold(1, 2)
		r.after(2 * time.Minute)
		if bundles := r.Switch.Model().Bundles; len(bundles) != 1 {
			r.t.Errorf("it took the bundles %v", bundles)
		}
	})
}

func TestRule2ReadinessIsAFoldThatListsEveryReason(t *testing.T) {
	run(t, func(r rig) {
		r.mustSay("", "")
		r.first.SetReport(engine.Report{Faults: []error{keep.Pending("starting"), errors.New("one")}})
		r.second.SetReport(engine.Report{Faults: []error{errors.New("one"), errors.New("two")}})
		r.after(time.Second)
		if reason := r.State().Status().Reason; reason != "one; also, two" {
			r.t.Errorf("the reason is %q", reason)
		}
		r.first.SetReport(engine.Report{Warnings: []engine.Warning{{Reason: "Odd", Message: "a warning"}}})
		r.second.SetReport(engine.Report{Converging: true})
		r.after(time.Minute)
		r.mustSay("", "a warning")
		if logged := r.Logs.FilterMessage("a warning").Len(); logged != 1 || r.State().Converged {
			r.t.Errorf("the warning was logged %d times, and Converged is %t", logged, r.State().Converged)
		}
	})
}

func TestRule2RestoreEndsWhenEveryFeatureIsCompleteOrTimeIsUp(t *testing.T) {
	run(t, func(r rig) {
		ends := func(want bool, when string) {
			r.t.Helper()
			if r.Switch.Model().Progress.EndRestore != want {
				r.t.Errorf("%s, EndRestore is %t", when, !want)
			}
		}
		restart := func(m *model) {
			m.Restart()
			m.Config.Restoring = true
		}
		r.second.SetReport(engine.Report{Incomplete: true})
		r.Change(restart)
		r.after(9 * time.Second)
		ends(false, "while a feature is incomplete")
		r.mustSay("flow-restore-wait", "")
		r.after(time.Second)
		ends(true, "when time is up")
		r.second.SetReport(engine.Report{})
		r.Change(restart)
		ends(true, "with all complete")
	})
}

func TestRule2PodMayStartOnceItIsInTheSwitchAndNoFeatureHasItWait(t *testing.T) {
	run(t, func(r rig) {
		pod := pods.Pod{Link: "web", Addresses: []netip.Addr{netip.MustParseAddr("10.244.1.2")}}
		waits := func(want string) {
			r.t.Helper()
			if got := fmt.Sprint(r.State().Unstartable(pod)); !strings.Contains(got, want) {
				r.t.Errorf("the pod waits because of %q, want %q", got, want)
			}
		}
		waits("has not added its port")
		r.second.SetReport(engine.Report{Waiting: map[string]error{"web": errors.New("its policy")}})
		r.Do(r.first, func(in *inputs, w *wants) {
			in.Pods = []pods.Pod{pod}
			w.SetPort(port("web", 1))
		})
		waits("its policy")

		// What a feature has wanted for it counts only once that is committed.
		r.reject(2)
		r.second.SetReport(engine.Report{})
		r.Do(r.second, func(_ *inputs, w *wants) { w.SetEssential(owner("policy"), numbered(2)) })
		waits("its policy")
		r.reject()
		r.after(time.Second)
		waits("<nil>")
	})
}

func TestRule3RejectedFlowHoldsBackItsOwnerAlone(t *testing.T) {
	run(t, func(r rig) {
		r.set(r.second, "bad", 1)
		r.reject(3)
		r.first.Add(func(_ *inputs, w *wants) { w.SetFlows(owner("good"), numbered(9)) })
		r.set(r.second, "bad", 1, 2, 3)
		r.mustHold(9)
		r.mustSay("", "goes without the flows of bad: bad output port")

		r.Change((*model).Restart)
		r.set(r.first, "later", 10)
		r.mustHold(9, 10)

		r.reject()
		r.after(time.Minute)
		r.mustHold(1, 2, 3, 9, 10)
		r.mustSay("", "")
	})
}

func TestRule3FlowThatCannotBeEncodedHoldsBackItsOwnerAlone(t *testing.T) {
	run(t, func(r rig) {
		actions := slices.Repeat([]openflow.Action{openflow.Conjunction(1, 1, 2)}, 5000)
		huge := openflow.Flow{Priority: 2, Instructions: openflow.Do(actions...)}
		r.first.Add(func(_ *inputs, w *wants) { w.SetFlows(owner("bad"), append(numbered(1), huge)) })
		r.set(r.second, "good", 9)
		r.mustHold(9)
		r.mustSay("", "does not fit in an OpenFlow message")
		r.Change((*model).Restart)
		r.mustHold(9)
	})
}

func TestRule3PortIsHeldBackWithItsGuard(t *testing.T) {
	run(t, func(r rig) {
		r.Do(r.first, func(_ *inputs, w *wants) {
			w.SetPort(port("web", 1))
			w.SetPort(port("db", 2))
		})
		r.reject(3)
		r.Do(r.second, func(_ *inputs, w *wants) { w.SetGuard(owner("isolation"), "db", numbered(3)) })
		r.mustHold(1)
		r.mustSay("", "pod db has no network")
		r.Do(r.second, func(_ *inputs, w *wants) { w.SetGuard(owner("isolation"), "db", numbered(4)) })
		r.mustHold(1, 2, 4)
	})
}

func TestRule3RejectedPipelineLeavesTheNetworkAsItIs(t *testing.T) {
	run(t, func(r rig) {
		r.Do(r.first, func(_ *inputs, w *wants) { w.SetEssential(owner("pipeline"), numbered(1)) })
		r.reject(2)
		r.Do(r.first, func(_ *inputs, w *wants) { w.SetEssential(owner("pipeline"), numbered(2)) })
		r.after(10 * time.Second)
		r.mustHold(1)
		r.mustSay("program the switch", "")
		if attempts := r.Switch.Model().Attempts; attempts > 12 {
			r.t.Errorf("ten seconds saw %d attempts", attempts)
		}
	})
}

func TestRule3FullTableTakesWhatFitsInFewBundles(t *testing.T) {
	run(t, func(r rig) {
		r.Change(func(m *model) { m.TableRoom = 10 })
		r.Do(r.first, func(_ *inputs, w *wants) {
			for i := range 500 {
				w.SetFlows(owner(fmt.Sprint("peer ", i)), numbered(100+i))
			}
			w.SetEssential(owner("pipeline"), numbered(1))
		})
		m := r.Switch.Model()
		if _, hasPipeline := m.Flows[numbered(1)[0].Key()]; !hasPipeline || len(m.Flows) != 10 || m.Attempts != 2 {
			r.t.Errorf("after %d attempts the switch holds %v", m.Attempts, m.Flows)
		}
		r.mustSay("", "and 483 more: the table is full")
	})
}

func TestRule4MissingPortHoldsBackOnlyItsOwnFlows(t *testing.T) {
	run(t, func(r rig) {
		tunnel := port("tunnel", 1)
		tunnel.Vital = true
		r.Do(r.first, func(_ *inputs, w *wants) {
			w.SetPort(tunnel)
			w.SetPort(port("web", 2))
			w.SetPort(port("db", 3))
		})
		r.Change(func(m *model) { m.BrokenPorts = map[string]string{"tunnel": "address in use", "db": "no such device"} })
		r.set(r.second, "denial", 4)
		r.mustHold(2, 4)
		r.mustSay("cannot add port tunnel: address in use", "pod db has no network, because of its port db: no such device")
		r.Change(func(m *model) { m.BrokenPorts = nil })
		r.mustHold(1, 2, 3, 4)
		r.mustSay("", "")
	})
}

func TestRule5CommitsGoOnDuringADump(t *testing.T) {
	run(t, func(r rig) {
		r.set(r.first, "a", 1, 2)
		gate := make(chan struct{})
		r.Change(func(m *model) {
			foreign := numbered(99)[0]
			m.Flows[foreign.Key()] = foreign
			m.ForeignChanges++
			m.DumpGate = gate
		})
		r.after(time.Minute)
		r.set(r.first, "a", 2, 3)
		r.mustHold(2, 3, 99)

		// The dump is older than that commit, which must not pass for someone else's doing.
		close(gate)
		synctest.Wait()
		r.mustHold(2, 3)
		bundles := r.Switch.Model().Bundles
		if last := bundles[len(bundles)-1]; last.Len() != 1 || r.Deps.Journal.Summary().Repairs != 1 {
			r.t.Errorf("the repair is %v, of %+v", last, r.Deps.Journal.Summary())
		}
	})
}

func TestSlowCommitFinishesAndFailsOnlyReadiness(t *testing.T) {
	run(t, func(r rig) {
		gate := make(chan struct{})
		r.Change(func(m *model) { m.CommitGate = gate })
		r.set(r.first, "a", 1)
		r.after(2 * time.Minute)
		if r.Stalled() == nil || r.Stuck() != nil {
			r.t.Errorf("during the commit, Stalled is %v and Stuck is %v", r.Stalled(), r.Stuck())
		}
		close(gate)
		synctest.Wait()
		r.mustHold(1)
		if err := r.Stalled(); err != nil {
			r.t.Error(err)
		}
	})
}

func TestStuckLoopFailsBothProbes(t *testing.T) {
	run(t, func(r rig) {
		r.after(time.Hour)
		if err := r.Stalled(); err != nil {
			r.t.Errorf("an idle loop: %v", err)
		}
		r.Do(r.second, func(*inputs, *wants) { <-r.t.Context().Done() })
		r.after(31 * time.Second)
		if r.Stalled() == nil || r.Stuck() == nil {
			r.t.Errorf("Stalled is %v and Stuck is %v", r.Stalled(), r.Stuck())
		}
	})
}

func TestRefusedMeterCostsOnlyItsOwnPortItsLimit(t *testing.T) {
	run(t, func(r rig) {
		limited := func(name string, addr string) engine.Port {
			pod := func(number openflow.Port) flows.LimitedPod {
				addresses := []netip.Addr{netip.MustParseAddr(addr)}
				return flows.LimitedPod{Pod: flows.Pod{Port: number, Addresses: addresses}, EgressKbps: 2000}
			}
			return engine.Port{
				Row:    ovs.Port{Name: name},
				Meters: func(number openflow.Port) map[openflow.MeterID]openflow.Meter { return pod(number).Meters() },
				Flows: func(number openflow.Port, metered bool) []openflow.Flow {
					if metered {
						return pod(number).Flows()
					}
					return pod(number).Pod.Flows()
				},
			}
		}
		r.Change(func(m *model) { m.MeterRoom = 1 })
		r.Do(r.first, func(_ *inputs, w *wants) {
			w.SetPort(limited("a", "10.244.1.2"))
			w.SetPort(limited("b", "10.244.1.3"))
		})
		for _, room := range []int{1, 2} {
			r.Change(func(m *model) { m.MeterRoom = room })
			r.after(time.Minute)
			all := slices.Collect(maps.Values(r.Switch.Model().Flows))
			if metered := strings.Count(fmt.Sprint(all), "meter:"); metered != room || len(all) != 14 {
				r.t.Errorf("with room for %d meters, %d of %d flows use one", room, metered, len(all))
			}
			a, _ := r.State().Attachment("a")
			b, _ := r.State().Attachment("b")
			if a.MeterErr != nil || (b.MeterErr != nil) != (room == 1) {
				r.t.Errorf("with room for %d meters, the errors are %v and %v", room, a.MeterErr, b.MeterErr)
			}
		}
	})
}

func TestSwitchEndsUpWithAllThatItTakesWhateverCameBefore(t *testing.T) {
	run(t, func(r rig) {
		const owners, bad = 6, 3
		random := rand.New(rand.NewPCG(1, 0))
		wanted := map[int][]int{}
		r.reject(bad, 10+bad)
		for range 400 {
			gate := make(chan struct{})
			r.Change(func(m *model) { m.DumpGate = gate })
			for range random.IntN(5) {
				switch o := random.IntN(owners); random.IntN(6) {
				case 0:
					r.Change((*model).Restart)
				case 1:
					r.Change(func(m *model) { m.Down = !m.Down })
				case 2:
					r.Change(func(m *model) {
						delete(m.Flows, numbered(10 * o)[0].Key())
						m.ForeignChanges++
					})
				default:
					wanted[o] = []int{10 * o, 10*o + 1 + random.IntN(4)}[:random.IntN(3)]
					r.set(r.second, fmt.Sprint(o), wanted[o]...)
				}
			}
			close(gate)
			r.Change(func(m *model) { m.Down = false })
			r.after(31 * time.Second) // the longest that a fight holds up a repair
			var want []int
			for o := range owners {
				if !slices.Contains(wanted[o], bad) && !slices.Contains(wanted[o], 10+bad) {
					want = append(want, wanted[o]...)
				}
			}
			r.mustHold(want...)
		}
	})
}
