package engine_test

import (
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
)

func TestNormalStepsOfAStartAreWarnedOfOnlyIfTheyLast(t *testing.T) {
	steps := map[string]func(*model){
		"the switch is down": func(m *model) { m.Down = true },
		"flow-restore-wait":  func(m *model) { m.Config.Restoring = true },
		"has not added port": func(m *model) { m.BrokenPorts = map[string]string{"tunnel": ""} },
	}
	for reason, hold := range steps {
		t.Run(reason, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := rig{Rig: enginetest.NewRig(), t: t, first: &enginetest.Script{}}
				tunnel := port("tunnel", 1)
				tunnel.Vital = true
				r.first.Add(func(in *inputs, w *wants) {
					in.Plan = enginetest.Plan
					w.SetPort(tunnel)
				})
				r.Switch.Change(hold)
				r.Start(t, r.first)
				warnings := func() int { return r.Logs.FilterLevelExact(zap.WarnLevel).Len() }

				r.after(9 * time.Second)
				r.mustSay(reason, "")
				if warnings() != 0 {
					t.Errorf("it has warned already: %v", r.Logs.All())
				}
				r.after(2 * time.Second)
				if warnings() != 1 {
					t.Errorf("it has not warned once: %v", r.Logs.All())
				}
			})
		})
	}
}
