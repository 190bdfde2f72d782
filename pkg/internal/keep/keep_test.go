package keep

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
)

// rig runs a reconciler that keeps one number, in a bubble whose clock is not real.
type rig struct {
	*Reconciler[int32]
	journal *Journal
	value   atomic.Int32
	broken  atomic.Bool
	repairs chan Repair
}

func inBubble(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{repairs: make(chan Repair, 1000)}
		r.journal = NewJournal(func(repair Repair) { r.repairs <- repair })
		deps := Deps{Journal: r.journal, Log: zap.NewNop(), Changed: func() {}}
		r.Reconciler = NewReconciler(deps, "number", time.Minute, func(_ context.Context, want int32, out *Outcome) error {
			if r.broken.Load() {
				return errors.New("broken")
			}
			if old := r.value.Swap(want); old != want {
				out.Changed("undid %d", old)
			}
			return nil
		})
		go r.Run(t.Context())
		r.Want(1)
		synctest.Wait()
		test(r)
	})
}

// disturb changes the number from outside, and reports whether it is put back at once.
func (r *rig) disturb(value int32) bool {
	r.value.Store(value)
	r.Trigger()
	synctest.Wait()
	return r.value.Load() != value
}

func TestOnlyAnOutsideChangeCountsAsARepair(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.Want(2)
		synctest.Wait()
		if !r.disturb(7) || len(r.repairs) != 1 || fmt.Sprint(<-r.repairs) != "{number [undid 7] 0s}" {
			t.Error("two wishes and one outside change are not one repair")
		}
	})
}

func TestSameChangeAgainAndAgainIsAFightThatBacksOffAndEnds(t *testing.T) {
	inBubble(t, func(r *rig) {
		for i := range int32(20) {
			if !r.disturb(100 + i) {
				t.Fatal("different changes were taken for a fight")
			}
		}
		for range 1200 {
			r.disturb(7)
			time.Sleep(100 * time.Millisecond)
		}
		if s := r.journal.Summary(); s.Repairs > 20+14 || len(s.Fights) != 1 {
			t.Errorf("two minutes of fighting give %+v", s)
		}
		time.Sleep(2 * time.Minute)
		if r.value.Load() != 1 || len(r.journal.Summary().Fights) > 0 || !r.disturb(7) || !r.disturb(8) {
			t.Error("the fight does not end with the other side's giving up")
		}
	})
}

func TestPauseHoldsRepairsButNotNewWishes(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.journal.Pause(time.Hour)
		r.Want(2)
		if synctest.Wait(); r.value.Load() != 2 || r.disturb(7) {
			t.Error("the pause held a wish, or let a repair through")
		}
		time.Sleep(time.Hour)
		if synctest.Wait(); r.value.Load() != 2 || !r.journal.Summary().PausedUntil.IsZero() {
			t.Error("the pause did not end by itself")
		}
	})
}

func TestFailureShowsAndIsTriedAgain(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.broken.Store(true)
		r.disturb(7)
		_, during := r.State()
		r.broken.Store(false)
		time.Sleep(time.Second)
		if _, after := r.State(); during == nil || after != nil || r.value.Load() != 1 {
			t.Errorf("the state is %v, and then %v", during, after)
		}
	})
}

func TestWishIsMetOnlyOnceItIsApplied(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.broken.Store(true)
		r.Want(2)
		if synctest.Wait(); r.Converged() {
			t.Error("a wish that fails counts as met")
		}
		r.broken.Store(false)
		if time.Sleep(time.Second); !r.Converged() {
			t.Error("a wish that is applied does not count as met")
		}
	})
}

func TestWhatARestartOfTheSwitchUndoesIsNoRepair(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.UndoneByRestarts()
		r.journal.SetSwitchDown(true)
		during := r.disturb(7)
		r.value.Store(8) // no event tells of this one
		r.journal.SetSwitchDown(false)
		synctest.Wait()
		if !during || r.value.Load() != 1 || len(r.repairs) != 0 {
			t.Errorf("the value is %d after %d repairs", r.value.Load(), len(r.repairs))
		}
		if !r.disturb(9) || len(r.repairs) != 1 {
			t.Error("a later change is no repair either")
		}
	})
}

func TestRepairsThatShareOneChangeAreNoFight(t *testing.T) {
	journal := NewJournal(func(Repair) {})
	for i := range 2 * fightRepairs {
		journal.Record("gateway", []string{fmt.Sprint("undid fault ", i), "pinned the neighbour"})
	}
	if s := journal.Summary(); len(s.Fights) > 0 {
		t.Errorf("they give %+v", s)
	}
}
