package local

import (
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
	"github.com/plait-net/plait/pkg/internal/pods"
)

func podAt(link, addr string) pods.Pod {
	return pods.Pod{Link: link, Addresses: []netip.Addr{netip.MustParseAddr(addr)}, MTU: enginetest.Plan.MTU}
}

func TestPodIsOutdatedOnlyIfItMayLosePackets(t *testing.T) {
	for _, c := range []struct {
		addr string
		mtu  int
		want string
	}{
		{"10.244.1.2", 1450, ""},
		{"10.244.1.2", 1300, ""},
		{"10.244.1.2", 1500, "has the old MTU 1500 in place of 1450"},
		{"10.244.9.2", 1450, "has no address in the node's subnet 10.244.1.0/24"},
	} {
		pod := podAt("web", c.addr)
		pod.MTU = c.mtu
		if got := outdatedReason(pod, &enginetest.Plan); got != c.want {
			t.Errorf("%+v gives %q", c, got)
		}
	}
}

func TestChangeToAPodTouchesOnlyItsOwnFlows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rig, script := enginetest.NewRig(), &enginetest.Script{}
		script.Add(func(in *engine.Inputs, _ *engine.Wants) { in.Plan = enginetest.Plan })
		rig.Start(t, script)
		var before []pods.Pod
		// change returns the flows that it takes to get to a list of pods.
		change := func(list ...pods.Pod) (added, deleted []string) {
			rig.Change(func(m *enginetest.Model) { m.Bundles = nil })
			rig.Do(script, func(_ *engine.Inputs, wants *engine.Wants) { updatePorts(before, list, wants) })
			before = list
			for _, bundle := range rig.Switch.Model().Bundles {
				for _, flow := range bundle.Add {
					added = append(added, flow.String())
				}
				for _, flow := range bundle.Delete {
					deleted = append(deleted, flow.String())
				}
			}
			return added, deleted
		}

		web, db := podAt("web", "10.244.1.2"), podAt("db", "10.244.1.3")
		both, _ := change(web, db)
		web.Bandwidth = api.Bandwidth{EgressKbps: 1000}
		if added, deleted := change(web, db); len(added) != 1 || !strings.Contains(added[0], "meter:") || len(deleted) > 0 {
			t.Errorf("a limit adds %q and deletes %q", added, deleted)
		}
		added, deleted := change(db)
		m := rig.Switch.Model()
		if len(added) > 0 || 2*len(deleted) != len(both) || len(m.Meters) > 0 || len(m.Config.Ports) != 1 {
			t.Errorf("a pod that leaves adds %q, deletes %q, and leaves %v and %v", added, deleted, m.Meters, m.Config.Ports)
		}
	})
}
