package observe

import (
	"context"
	"encoding/json"
	"net/http"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/server"
)

// writeTime is how long a client may leave a line unread before its watch ends, and with it the copies that it asked for.
const writeTime = time.Minute

// heartbeatEvery is the longest time between two lines of a live watch.
const heartbeatEvery = 5 * time.Second

func (o *observe) AddRoutes(mux *http.ServeMux) {
	mux.HandleFunc("POST /v1/watch", o.serveWatch)
	mux.Handle("POST /v1/connections", server.JSON(o.listConnections))
}

func (o *observe) serveWatch(w http.ResponseWriter, r *http.Request) {
	request, err := server.Decode[api.WatchRequest](r)
	if err != nil {
		server.WriteError(w, err)
		return
	}
	past, live, err := o.recorder.open(request)
	if err != nil {
		server.WriteError(w, err)
		return
	}
	if live != nil {
		defer o.recorder.close(live)
	}

	w.Header().Set("Content-Type", "application/x-ndjson")
	ctx, stop := context.WithCancel(r.Context())
	defer stop()
	client := &watchClient{directory: o.directory, response: w, stop: stop}
	client.selection = selection{directory: o.directory, filter: request.Filter}
	for _, line := range past {
		client.send(ctx, line)
	}
	if gap := client.selection.takeGap(); gap != nil {
		client.send(ctx, api.Sighting{Gap: gap})
	}
	if live == nil {
		return
	}
	if !o.awaitCopies(ctx, live.needs()) {
		client.sendGap(ctx, 0, "the agent is waiting for the switch, and sees nothing there until it has it")
	}
	client.send(ctx, api.Sighting{Live: time.Now()})
	client.follow(ctx, live)
}

// awaitCopies reports whether the switch and the host have begun to send copies in that detail.
func (o *observe) awaitCopies(ctx context.Context, needed detail) bool {
	ctx, cancel := context.WithTimeout(ctx, bridge.AnswerTime)
	defer cancel()
	arriving := func(*engine.State) bool {
		return o.connected.Load() && o.host.following.Load() && detail(o.inForce.Load()) >= needed
	}
	return arriving(o.deps.Engine.Await(ctx, arriving))
}

// watchClient is the far end of a watch.
type watchClient struct {
	directory *directory
	selection selection
	response  http.ResponseWriter
	// stop is called when the client cannot be written to.
	stop func()
}

// follow sends a watcher's lines until ctx ends.
func (c *watchClient) follow(ctx context.Context, live *watcher) {
	heartbeat := time.NewTicker(heartbeatEvery)
	defer heartbeat.Stop()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case line := <-live.lines:
			c.send(ctx, line)
		case <-heartbeat.C:
			c.send(ctx, api.Sighting{Gap: c.selection.takeGap()})
		}
		if missed := live.missed.Swap(0); missed > 0 {
			c.sendGap(ctx, missed, "this client reads more slowly than events happen")
		}
	}
}

// send writes a line, unless that is an event which the filter does not select.
func (c *watchClient) send(ctx context.Context, line api.Sighting) {
	if ctx.Err() != nil {
		return
	}
	if line.Event != nil {
		event := *line.Event // other watchers have the same
		event.Call = c.directory.nameRemote(ctx, event.Call, event.Time)
		if !c.selection.selects(event) {
			return
		}
		line.Event = &event
	}
	control := http.NewResponseController(c.response)
	_ = control.SetWriteDeadline(time.Now().Add(writeTime)) // a closed connection fails the write too
	if json.NewEncoder(c.response).Encode(line) != nil || control.Flush() != nil {
		c.stop()
	}
}

func (c *watchClient) sendGap(ctx context.Context, leftOut uint64, cause string) {
	c.send(ctx, api.Sighting{Gap: &api.Gap{Time: time.Now(), Node: c.directory.self, LeftOut: leftOut, Cause: cause}})
}
