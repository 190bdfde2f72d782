package observe

import (
	"context"
	"net/http"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/conntrack"
	"github.com/plait-net/plait/pkg/internal/server"
)

// dumpTime bounds the wait for a turn, the reading of the table, and the search for names.
const dumpTime = time.Minute

// listConnections reads the switch's whole table. One request does so at a time, which bounds the agent's memory.
func (o *observe) listConnections(r *http.Request) (api.Connections, error) {
	filter, err := server.Decode[api.Filter](r)
	if err != nil {
		return api.Connections{}, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), dumpTime)
	defer cancel()
	select {
	case o.dumping <- struct{}{}:
		defer func() { <-o.dumping }()
	case <-ctx.Done():
		return api.Connections{}, server.Errorf(api.CodeUnavailable, "the agent is busy listing connections for others")
	}

	table := o.deps.Bridge.ConntrackTables()[0]
	fill, err := table.Fill(ctx)
	if err != nil {
		return api.Connections{}, server.Errorf(api.CodeUnavailable, "%v", err)
	}
	open := newCensus(filter)
	err = table.Each(ctx, func(entry conntrack.Entry) {
		if entry.Zone == uint16(flows.Zone) && flows.IsCall(entry.Mark) && !entry.Closed {
			open.add(entry)
		}
	})
	if err != nil {
		return api.Connections{}, server.Errorf(api.CodeUnavailable, "read the %s conntrack table: %v", table.Name(), err)
	}

	now := time.Now()
	connections := open.summary(func(call api.Call) api.Call { return o.directory.name(ctx, call, now) })
	connections.Node = o.directory.self
	connections.Entries = fill.Entries
	connections.Limit = fill.Limit
	return connections, nil
}
