// Package e2e tests Plait's programs as users run them, in the lab. The tests
// whose names begin with TestTraffic also run under "make test-kernel".
package e2e

import (
	"net/netip"
	"os"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(lab.Checked, m.Run)) }

// withoutCopies is for an agent whose changes of flows are counted: the sender of many drops would get flows of its own.
const withoutCopies = "--drop-history=false"

// pair starts two nodes with a pod each, which reach each other:
//
//	web ── east ══ tunnel ══ west ── db
func pair(t *testing.T, spec lab.Spec) (l *lab.Lab, web, db *lab.Pod) {
	t.Helper()
	t.Parallel()
	l = lab.Start(t, spec, "east", "west")
	web, db = l.Nodes[0].Pod("web"), l.Nodes[1].Pod("db")
	web.MustReach(db.Addresses...)
	return l, web, db
}

// single starts one node.
func single(t *testing.T, spec lab.Spec) (*lab.Lab, *lab.Node) {
	t.Helper()
	t.Parallel()
	l := lab.Start(t, spec, "east")
	return l, l.Nodes[0]
}

func member(name, address string, subnets ...string) lab.Member {
	m := lab.Member{Name: name}
	if address != "" {
		m.Address = netip.MustParseAddr(address)
	}
	for _, subnet := range subnets {
		m.Subnets = append(m.Subnets, netip.MustParsePrefix(subnet))
	}
	return m
}

func mustFail(t *testing.T, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error, where one should hold %q", parts)
	}
	lab.Must(t, lab.Holds(err.Error(), parts...))
}
