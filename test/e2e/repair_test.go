package e2e

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

func waitState(t lab.T, n *lab.Node, what string, want []string) {
	t.Helper()
	lab.Eventually(t, what, func() error {
		have, err := n.State()
		if err != nil {
			return err
		}
		diff := cmp.Diff(want, have)
		return lab.Expect(diff == "", "-want +have:\n%.3000s", diff)
	})
}

func mustState(t *testing.T, n *lab.Node) []string {
	t.Helper()
	state, err := n.State()
	lab.Must(t, err)
	return state
}

// repairsMetric returns the sum of plait_repairs_total over the subjects that fit a pattern.
func repairsMetric(t *testing.T, n *lab.Node, subjects string) int {
	t.Helper()
	return sumOfSeries(t, n, `plait_repairs_total\{subject="`+subjects+`"\}`)
}

// sumOfSeries adds up the counters whose name and labels fit a pattern.
func sumOfSeries(t *testing.T, n *lab.Node, pattern string) (sum int) {
	t.Helper()
	series := regexp.MustCompile(`(?m)^` + pattern + ` (\S+)$`)
	for _, match := range series.FindAllStringSubmatch(metrics(n), -1) {
		count, err := strconv.Atoi(match[1])
		lab.Must(t, err)
		sum += count
	}
	return sum
}

// subjectsOf returns a pattern for the subjects under which a fault's repair may count.
func subjectsOf(fault lab.Fault) string {
	switch program, _, _ := strings.Cut(fault.Command, " "); program {
	case "ovs-ofctl":
		return "flows"
	case "ovs-vsctl":
		return "bridge"
	case "nft":
		return "firewall"
	}
	return ".+"
}

func TestTrafficResumesAfterEachOutsideChange(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Families: lab.DualStack})
	east := l.Nodes[0]
	want := mustState(t, east)
	for _, fault := range lab.Faults(web) {
		before, logged := east.Status().Counters.Repairs, len(east.Agent.Log())
		subjects := subjectsOf(fault)
		counted := repairsMetric(t, east, subjects)
		east.Run("%s", fault.Command)
		east.WaitStatus("counts a repair after "+fault.Name, func(s api.Status) error {
			return lab.Expect(s.Counters.Repairs > before && s.Ready, "it has not; %s", s.Reason)
		})
		lab.Eventually(t, "the repair after "+fault.Name+" is logged", func() error {
			return lab.Holds(east.Agent.Log()[logged:], fault.Logged)
		})
		lab.Eventually(t, "the metric rises after "+fault.Name, func() error {
			return lab.Expect(repairsMetric(t, east, subjects) > counted, "it stays at %d for the subjects %s", counted, subjects)
		})
		waitState(t, east, "the node is as before "+fault.Name, want)
		web.WaitPing(db.Addresses[0])
		east.WaitPing(db.Addresses[1])
	}
	if strings.Contains(east.Agent.Log(), "RepairFight") {
		t.Error("unrelated faults were taken for a fight")
	}
	east.Run("ip link set plait-tun0 mtu 1400")
	waitState(t, east, "OVS has put the gateway's MTU back", want)
	web.MustReach(db.Addresses...)
}

func TestRepairIsReportedInEventsAtALimitedRate(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	for i := range 25 {
		east.Ofctl("add-flow", fmt.Sprintf("table=0,priority=%d,actions=drop", 1000+i))
		east.WaitStatus("repairs", func(s api.Status) error {
			return lab.Expect(s.Counters.Repairs == i+1, "it counts %d", s.Counters.Repairs)
		})
	}
	l.API.WaitEvent("east", "Repaired", "removed", "priority=1000")
	lab.Must(t, east.Client.Pause(lab.Context(t), time.Minute))
	l.API.WaitEvent("east", "RepairPaused") // Events go out in order
	var events struct{ Items []struct{ Reason string } }
	l.API.Get("/api/v1/events", &events)
	if n := strings.Count(fmt.Sprint(events), "{Repaired}"); n > 12 {
		t.Errorf("25 repairs made %d Events", n)
	}
}

func TestDeletedPodLinkIsReportedAndNotMadeAgain(t *testing.T) {
	_, east := single(t, lab.Spec{})
	before := traces(east)
	east.Run("ip link delete %s", east.Pod("shop/web").Link())
	east.WaitLog("the link of pod shop/web [10.244.1.2] is gone")
	waitTraces(t, east, before)
}

func TestOperatorsFlowIsLeftAloneUnlessItOverwritesOurs(t *testing.T) {
	_, east := single(t, lab.Spec{})
	before := east.Flows()
	east.Ofctl("add-flow", "cookie=0x70ff000000000001,table=0,priority=500,tcp,tp_dst=23,actions=drop")
	east.Ofctl("add-flow", "cookie=0x70ff000000000002,table=50,priority=0,actions=drop")
	east.WaitLog("put back", "table=50")
	east.RestartAgent(syscall.SIGKILL)
	lab.Must(t, lab.Holds(east.Ofctl("dump-flows"), "0x70ff000000000001"))
	east.Ofctl("del-flows", "cookie=0x70ff000000000001/-1")
	if diff := cmp.Diff(before, east.Flows()); diff != "" {
		t.Errorf("the flows differ:\n%s", diff)
	}
}

func TestForeignFlowsOfAnyShapeAreRemoved(t *testing.T) {
	_, east := single(t, lab.Spec{})
	before := east.Flows()
	_, err := east.Feed(`table=3,dl_vlan=5,actions=controller
		table=200,mpls,mpls_label=7,actions=learn(table=9,NXM_OF_ETH_DST[]=NXM_OF_ETH_SRC[])
		table=0,priority=7,tcp6,tp_src=0x100/0xff00,ct_label=0x1/0x1,xxreg1=5,nw_frag=no,actions=normal
		table=0,priority=8,packet_type=(1,0x894f),nsh_spi=9,actions=drop
		table=5,conj_id=3,tun_flags=+oam,metadata=0x10/0xf0,idle_timeout=500,actions=drop`,
		"ovs-ofctl", "-O", "OpenFlow15", "add-flows", api.Bridge, "-")
	lab.Must(t, err)
	lab.Eventually(t, "they are gone", func() error {
		diff := cmp.Diff(before, east.Flows())
		return lab.Expect(diff == "", "%s", diff)
	})
}

func TestPauseHoldsRepairButNotJoinsAndShows(t *testing.T) {
	l, east := single(t, lab.Spec{})
	mustFail(t, east.Client.Pause(lab.Context(t), 25*time.Hour), "to 24h")
	lab.Must(t, east.Client.Pause(lab.Context(t), time.Hour))
	east.Ofctl("add-flow", "table=0,priority=999,actions=drop")
	east.Run("ip address flush plait-tun0 scope global")
	if s := barrier(t, l, east); s.PausedUntil.IsZero() || s.Counters.Repairs > 0 {
		t.Errorf("during the pause, the status is %+v", s)
	}
	lab.Must(t, lab.Holds(metrics(east)+east.Ofctl("dump-flows"), "plait_repair_paused 1", "priority=999"))
	lab.Must(t, east.Client.Pause(lab.Context(t), 100*time.Millisecond))
	east.WaitLog("removed cookie=0x0,table=0,priority=999")
	lab.Eventually(t, "the address is back", func() error {
		return lab.Holds(east.Run("ip address show plait-tun0"), "10.244.1.1/24")
	})
}

func TestFightWithAnotherDaemonBacksOffAndIsNamed(t *testing.T) {
	_, east := single(t, lab.Spec{})
	want := mustState(t, east)
	rival := east.Start("sh", "-c", "for i in $(seq 5000); do ip address flush plait-tun0; sleep 0.01; done")
	east.WaitWarning("in a fight with another program over the gateway")
	east.WaitLog("keeps changing the gateway", "backing off for 2s")
	if repairs := strings.Count(east.Agent.Log(), "added address 10.244.1.1/24"); repairs > 10 {
		t.Errorf("the agent added the address %d times", repairs)
	}
	rival.Stop(syscall.SIGKILL)
	waitState(t, east, "the node is whole once the rival has gone", want)
}
