package observe

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/conntrack"
)

const (
	// mostCalls bounds the calls that a census tells apart.
	mostCalls = 20_000
	// fairShare is how many of them one source may have once half are taken, so that a port scan hides no other pod.
	fairShare = 100
)

// census counts connections by who calls whom, in bounded memory.
type census struct {
	filter  api.Filter
	calls   map[callKey]callCount
	sources map[netip.Addr]sourceCount
	leftOut int
}

// callKey is a connection without its source port.
type callKey struct {
	protocol uint8
	source   netip.Addr
	// frontend is zero unless the switch has translated it to destination.
	destination, frontend netip.AddrPort
}

type callCount struct {
	all, unanswered int
}

type sourceCount struct {
	// calls counts its keys, and leftOut the connections that have none.
	calls, leftOut int
}

func newCensus(filter api.Filter) *census {
	return &census{filter: filter, calls: map[callKey]callCount{}, sources: map[netip.Addr]sourceCount{}}
}

func (c *census) add(entry conntrack.Entry) {
	key := callKey{protocol: entry.Protocol, source: entry.Original.Source.Addr(), destination: entry.Server()}
	if entry.DestinationTranslated() {
		key.frontend = entry.Original.Destination
	}
	// The rest of the filter needs names.
	if port := c.filter.Port; port != 0 && port != key.destination.Port() && port != key.frontend.Port() {
		return
	}
	count, known := c.calls[key]
	if !known && !c.admit(key.source) {
		return
	}
	count.all++
	if !entry.Answered {
		count.unanswered++
	}
	c.calls[key] = count
}

// admit reports whether there is room for another call of a source. If not, it counts a connection as left out.
func (c *census) admit(address netip.Addr) bool {
	source, known := c.sources[address]
	hasRoom := len(c.calls) < mostCalls/2 || len(c.calls) < mostCalls && source.calls < fairShare
	if hasRoom {
		source.calls++
	} else {
		source.leftOut++
		c.leftOut++
	}
	if hasRoom || known {
		c.sources[address] = source
	}
	return hasRoom
}

// summary returns what the filter selects. It names the largest calls first, since name may run out of lookups.
func (c *census) summary(name func(api.Call) api.Call) api.Connections {
	keys := slices.SortedFunc(maps.Keys(c.calls), func(a, b callKey) int {
		return cmp.Or(cmp.Compare(c.calls[b].all, c.calls[a].all), a.compare(b))
	})
	// JSON shows empty lists, not null.
	result := api.Connections{Calls: []api.OpenCall{}, Holders: []api.Holder{}, LeftOut: c.leftOut}
	holders := map[netip.Addr]api.Holder{}
	for _, key := range keys {
		call := name(key.call())
		if isProbe(call) || !c.filter.Selects(call) {
			continue
		}
		count := c.calls[key]
		result.Calls = append(result.Calls, api.OpenCall{Call: call, Count: count.all, Unanswered: count.unanswered})
		holders[key.source] = api.Holder{Party: call.Source, Count: holders[key.source].Count + count.all}
	}

	// Of a connection that was left out only the source is known, so that must fit the filter by itself.
	byName := api.Filter{Namespace: c.filter.Namespace, Pods: c.filter.Pods}
	for address, holder := range holders {
		if byName.Selects(api.Call{Source: holder.Party}) {
			holder.Count += c.sources[address].leftOut
		}
		result.Holders = append(result.Holders, holder)
	}
	slices.SortFunc(result.Holders, func(a, b api.Holder) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), a.Address.Compare(b.Address))
	})
	return result
}

func (k callKey) call() api.Call {
	return api.Call{
		Protocol:    protocolName(int(k.protocol)),
		Source:      api.Party{Address: k.source},
		Destination: api.Party{Address: k.destination.Addr(), Port: k.destination.Port()},
		Frontend:    k.frontend,
	}
}

func (k callKey) compare(other callKey) int {
	return cmp.Or(
		k.source.Compare(other.source),
		k.destination.Compare(other.destination),
		k.frontend.Compare(other.frontend),
		cmp.Compare(k.protocol, other.protocol),
	)
}
