package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// listsOnly returns an error unless plaitctl connections lists just these calls over TCP, in any order.
func listsOnly(t *testing.T, h *lab.Host, args string, want ...string) error {
	t.Helper()
	var report struct{ Calls []api.OpenCall }
	lab.Must(t, json.Unmarshal([]byte(ctl(t, h, "connections -o json "+args, 0)), &report))
	var got []string
	for _, c := range report.Calls {
		if c.Protocol == "TCP" {
			server := fmt.Sprint(c.Destination.Name, ":", c.Destination.Port)
			got = append(got, fmt.Sprintf("%d %s > %s [%s]", c.Count, c.Source.Name, server, c.Service))
		}
	}
	slices.Sort(got)
	slices.Sort(want)
	diff := cmp.Diff(want, got)
	return lab.Expect(diff == "", "%s", diff)
}

func waitConnections(t *testing.T, h *lab.Host, args string, want ...string) {
	t.Helper()
	lab.Eventually(t, "plaitctl connections "+args+" lists what is open", func() error { return listsOnly(t, h, args, want...) })
}

func TestTrafficThatIsOpenIsListedByName(t *testing.T) {
	s := startSwitched(t)
	east, west := s.east.Host, s.west.Host
	farService, ownService := s.API.Service("far", ""), s.API.Service("own", "")
	s.lead("far", s.far.Endpoint())
	s.lead("own", s.client.Endpoint())
	s.east.Settle()
	hold := func(from *lab.Host, to netip.AddrPort, count int) {
		for range count {
			s.exchange(s.dial(from, "tcp", 0, to))
		}
	}
	hold(s.client.Host, to(s.far, 0), 3)
	hold(s.client.Host, farService[1], 2)
	hold(s.client.Host, ownService[0], 1)
	hold(s.far.Host, to(s.client, 0), 1)
	hold(east, to(s.near, 0), 1)
	const (
		direct     = "3 default/client > default/far:8080 []"
		viaService = "2 default/client > default/far:8080 [default/far]"
		toItself   = "1 default/client > default/client:8080 [default/own]"
		back       = "1 default/far > default/client:8080 []"
		fromNode   = "1 east > default/near:8080 []"
	)

	t.Log("neither a call that has ended nor one that a policy has denied is open")
	s.API.Policy("default/near", `{podSelector: {matchLabels: {app: near}}, policyTypes: [Egress]}`)
	lab.Eventually(t, "the policy is in force", func() error { return s.near.Unanswered("udp", to(s.far, 0)) })
	// Each attempt makes both calls anew, so that the test does not pass when their entries expire.
	lab.Eventually(t, "neither is listed", func() error {
		_, endedErr := s.client.Ask("tcp", to(s.near, 0))
		deniedErr := s.near.Unanswered("tcp", farService[0])
		return errors.Join(endedErr, deniedErr, listsOnly(t, east, "", direct, viaService, toItself, back, fromNode))
	})
	waitConnections(t, west, "", direct, "2 default/client > default/far:8080 []", back)

	t.Log("the cluster has each once")
	all := "--all-nodes --via " + s.Via() + " "
	waitConnections(t, west, all, direct, viaService, toItself, back, fromNode)
	waitConnections(t, east, "--port 80", viaService, toItself)
	waitConnections(t, east, "--pod near", fromNode)
	ctl(t, east, "connections -n other", 0, "No such connection is open")
	ctl(t, east, "connections --pod nearr", 2, `closest names are "default/near"`)
	s.client.WaitPing(s.far.Addresses[1])
	ctl(t, west, "connections -A "+all, 0,
		"ICMPv6", "TCP 8080  default/far:80  2\n", "HOLDS THE MOST", "The fullest conntrack table")

	entries := sample(t, s.east, `plait_conntrack_entries{table="kernel"}`)
	limit := sample(t, s.east, `plait_conntrack_limit{table="kernel"}`)
	want := strings.TrimSpace(s.east.Run("cat /proc/sys/net/netfilter/nf_conntrack_max"))
	if entries < 1 || fmt.Sprintf("%.0f", limit) != want {
		t.Errorf("the kernel's table is said to have %v of %v entries, and its limit is %s", entries, limit, want)
	}
	lab.Must(t, lab.Holds(s.east.Run("curl -s -d {} http://127.0.0.1:9795/v1/connections"), "404"))

	s.east.Agent.Stop(syscall.SIGKILL)
	ctl(t, west, "connections "+all, 2, "default/client", "the answer lacks 1 of 2 nodes")
}
