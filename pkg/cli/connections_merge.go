package cli

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/pkg/api"
)

// connectionsReport is the output of the connections command, for one node or for many.
type connectionsReport struct {
	// Calls and Holders have the largest counts first.
	Calls   []api.OpenCall `json:"calls"`
	Holders []api.Holder   `json:"holders"`
	// Nodes has the fullest table first.
	Nodes []tableFill `json:"nodes"`
}

// tableFill is the rest of a node's api.Connections.
type tableFill struct {
	Node    string `json:"node"`
	Entries int    `json:"entries"`
	Limit   int    `json:"limit"`
	LeftOut int    `json:"leftOut,omitempty"`
}

func (f tableFill) share() float64 {
	if f.Limit == 0 {
		return 0
	}
	return float64(f.Entries) / float64(f.Limit)
}

// mergeConnections counts a connection between two nodes once. It takes the word of
// the source's node, which alone knows the Service, and fills in names from any node.
func mergeConnections(answers []api.Connections) connectionsReport {
	known := knowledgeOf(answers)
	// JSON shows empty lists, not null.
	report := connectionsReport{Calls: []api.OpenCall{}, Holders: []api.Holder{}, Nodes: []tableFill{}}
	held := map[netip.Addr]api.Holder{}
	for _, answer := range answers {
		for _, call := range answer.Calls {
			if !isOn(call.Source, answer.Node) && known.paths[pathOf(call.Call)] {
				continue
			}
			call.Source = known.name(call.Source)
			call.Destination = known.name(call.Destination)
			report.Calls = append(report.Calls, call)
			held[call.Source.Address] = api.Holder{Party: call.Source, Count: held[call.Source.Address].Count + call.Count}
		}
		fill := tableFill{Node: answer.Node, Entries: answer.Entries, Limit: answer.Limit, LeftOut: answer.LeftOut}
		report.Nodes = append(report.Nodes, fill)
	}
	for address, holder := range held {
		holder.Count = max(holder.Count, known.mostHeld[address])
		report.Holders = append(report.Holders, holder)
	}

	slices.SortStableFunc(report.Calls, func(a, b api.OpenCall) int { return cmp.Compare(b.Count, a.Count) })
	slices.SortFunc(report.Holders, func(a, b api.Holder) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), a.Address.Compare(b.Address))
	})
	slices.SortStableFunc(report.Nodes, func(a, b tableFill) int { return cmp.Compare(b.share(), a.share()) })
	return report
}

// callPath is what both nodes know of a call.
type callPath struct {
	protocol    string
	source      netip.Addr
	destination netip.AddrPort
}

func pathOf(call api.Call) callPath {
	return callPath{call.Protocol, call.Source.Address, netip.AddrPortFrom(call.Destination.Address, call.Destination.Port)}
}

// isOn reports whether a party is a node itself, or one of its pods.
func isOn(party api.Party, node string) bool {
	return party.Node == node || party.Kind == api.PartyNode && party.Name == node
}

// nodesKnowledge is what the nodes know between them.
type nodesKnowledge struct {
	// paths has the calls that their source's node has reported.
	paths map[callPath]bool
	// mostHeld has the largest count of each holder on one node, which includes connections that were left out.
	mostHeld map[netip.Addr]int
	podNames map[netip.Addr]string
}

func knowledgeOf(answers []api.Connections) nodesKnowledge {
	known := nodesKnowledge{paths: map[callPath]bool{}, mostHeld: map[netip.Addr]int{}, podNames: map[netip.Addr]string{}}
	for _, answer := range answers {
		for _, holder := range answer.Holders {
			known.mostHeld[holder.Address] = max(known.mostHeld[holder.Address], holder.Count)
		}
		for _, call := range answer.Calls {
			if isOn(call.Source, answer.Node) {
				known.paths[pathOf(call.Call)] = true
			}
			for _, party := range []api.Party{call.Source, call.Destination} {
				if party.Kind == api.PartyPod && party.Name != "" {
					known.podNames[party.Address] = party.Name
				}
			}
		}
	}
	return known
}

func (k nodesKnowledge) name(party api.Party) api.Party {
	party.Name = cmp.Or(party.Name, k.podNames[party.Address])
	return party
}
