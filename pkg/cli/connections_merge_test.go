package cli

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
)

func TestConnectionBetweenNodesCountsOnce(t *testing.T) {
	pod := func(name, node, address string) api.Party {
		return api.Party{Address: netip.MustParseAddr(address), Kind: api.PartyPod, Name: name, Node: node}
	}
	open := func(from, to api.Party, service string, count int) api.OpenCall {
		return api.OpenCall{Call: api.Call{Protocol: "TCP", Source: from, Destination: to, Service: service}, Count: count}
	}
	web, scanner, db := pod("web", "east", "10.0.1.2"), pod("scanner", "east", "10.0.1.3"), pod("db", "west", "10.0.2.2")
	namelessDB := pod("", "west", "10.0.2.2")
	ofSilentNode := pod("batch", "north", "10.0.3.2")
	host := api.Party{Address: netip.MustParseAddr("10.0.1.1"), Kind: api.PartyNode, Name: "east"}

	report := mergeConnections([]api.Connections{
		{Node: "west", Entries: 1, Limit: 10, Calls: []api.OpenCall{
			open(web, db, "", 9), open(ofSilentNode, db, "", 3), open(host, db, "", 2),
		}},
		{Node: "east", Entries: 5, Limit: 10, Holders: []api.Holder{{Party: scanner, Count: 700}}, Calls: []api.OpenCall{
			open(web, namelessDB, "shop/db", 5), open(web, namelessDB, "", 4), open(host, db, "", 2), open(scanner, web, "", 1),
		}},
	})
	var got []string
	for _, call := range report.Calls {
		got = append(got, fmt.Sprintf("%s > %s [%s] %d", call.Source.Name, call.Destination.Name, call.Service, call.Count))
	}
	for _, holder := range report.Holders {
		got = append(got, fmt.Sprint(holder.Name, " holds ", holder.Count))
	}
	got = append(got, report.Nodes[0].Node+" is fullest")
	want := []string{
		"web > db [shop/db] 5", "web > db [] 4", "batch > db [] 3", "east > db [] 2", "scanner > web [] 1",
		"scanner holds 700", "web holds 9", "batch holds 3", "east holds 2",
		"east is fullest",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}
