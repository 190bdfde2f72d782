package inspect

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// flowQuery says how flows are listed. Its fields mean the same as those of Request.
type flowQuery struct {
	raw   bool
	diff  bool
	watch bool
}

// listFlows returns the flows of the switch in pipeline order, or their differences from what the agent wants.
func (n *node) listFlows(query flowQuery) (Reply, error) {
	if _, err := n.bridge(); err != nil {
		return Reply{}, err
	}

	// In a large cluster both the names and the flows take a while, so they are read in parallel.
	names := make(chan *glossary, 1)
	go func() {
		g := n.glossary()
		g.addServices(n.services())
		names <- g
	}()
	var reply Reply
	entries, err := n.dumpFlows()
	if err == nil && query.watch {
		entries, reply.Version, err = n.awaitChange(n.request.After)
	}
	g := <-names
	if err != nil {
		return Reply{}, err
	}
	if query.watch {
		// Nodes, pods and Services may have been added during the wait, so read the names again, without the cache.
		n.members = n.fetchMembers
		g = n.glossary()
		g.addServices(n.fetchServices(""))
	}

	reply.OwnerErrors = g.ownerErrors(entries)
	for _, table := range slices.Sorted(maps.Keys(g.Tables)) {
		reply.Tables = append(reply.Tables, g.Tables[table])
	}
	slices.SortStableFunc(entries, inPipelineOrder)
	reply.Flows = make([]Flow, len(entries))
	for i, entry := range entries {
		reply.Flows[i] = g.describe(entry)
		if query.raw || query.diff {
			reply.Flows[i].Raw = entry.String()
		}
		g.addLearned(entry.Cookie, reply.Flows[i].Actions)
	}
	// A learned flow comes before the one that names its owner.
	for i, entry := range entries {
		if isLearned(entry.Cookie) {
			reply.Flows[i].Owner = g.owners[entry.Cookie]
		}
	}
	n.decodeWithOfctl(entries, reply.Flows)
	if query.diff {
		reply.Flows, err = n.differences(entries, reply.Flows, g)
	}
	return reply, err
}

// inPipelineOrder sorts by table, and within a table puts the highest priority first.
func inPipelineOrder(a, b openflow.Entry) int {
	return cmp.Or(
		cmp.Compare(a.Table, b.Table),
		cmp.Compare(b.Priority, a.Priority),
		cmp.Compare(a.Cookie, b.Cookie),
	)
}

// describe returns a flow as text, with its owner.
func (g *glossary) describe(entry openflow.Entry) Flow {
	flow := Flow{
		Table:    g.Table(entry.Table),
		Priority: int(entry.Priority),
		Match:    g.Match(entry.Match),
		Actions:  g.Instructions(entry.Instructions),
		Cookie:   "0x" + strconv.FormatUint(uint64(entry.Cookie), 16),
		Packets:  entry.Packets,
		Bytes:    entry.Bytes,
		Seconds:  entry.Seconds,
	}
	flow.Kind, flow.Owner = g.owner(entry.Cookie)
	if flows.OfPolicies(entry.Flow) {
		g.namePolicies(&flow, policyFlow{
			table:        entry.Table,
			cookie:       entry.Cookie,
			conjunctions: entry.Instructions.Conjunctions(),
			addresses:    matchedAddresses(entry.Flow),
		})
	}
	return flow
}

// namePolicies adds to a flow's text the policies that it is a part of.
func (g *glossary) namePolicies(described *Flow, flow policyFlow) {
	described.Policies = g.policiesOf(flow)
	described.ClusterPolicies = g.clusterPolicies.namesOf(flow)
	switch described.Kind {
	case KindPolicy:
		described.Owner = strings.Join(keep.Abridge(described.Policies), ",")
	case KindClusterPolicy:
		described.Owner = strings.Join(keep.Abridge(described.ClusterPolicies), ",")
	}
}
