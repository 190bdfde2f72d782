package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
	"github.com/plait-net/plait/pkg/internal/suggest"
)

const (
	// slowestNode is how long the start waits for nodes that neither answer nor fail.
	slowestNode = 30 * time.Second
	// lateReports is how long a watch goes on after its end, for the reports that are on their way.
	lateReports = time.Second
)

// trafficWatch collects a namespace's calls from the nodes.
type trafficWatch struct {
	*suggester
	filter  api.Filter
	pods    *podRecord
	traffic *suggest.Traffic

	// nodes has those that were chosen at the start.
	nodes []string
	// lines is what the nodes send. answers has those that have gone live, with nil, or that have failed since.
	lines   <-chan nodeSighting
	answers map[string]error

	began time.Time
	ended time.Time
}

func newTrafficWatch(s *suggester, namespace string, pods *podRecord) *trafficWatch {
	return &trafficWatch{
		suggester: s,
		filter:    api.Filter{Namespace: namespace},
		pods:      pods,
		traffic:   suggest.NewTraffic(),
		answers:   map[string]error{},
	}
}

// run watches until the time is up or ctx ends. It fails if no node can be watched.
func (w *trafficWatch) run(ctx context.Context) error {
	nodes, err := w.chooseNodes(ctx)
	if err != nil {
		return err
	}
	w.nodes = nodes
	watchCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	w.lines, err = w.watchNodes(watchCtx, nodes, api.WatchRequest{Filter: w.filter, Since: w.since, Follow: true})
	if err != nil {
		return err
	}

	err = w.observe(ctx, nodes)
	stop()
	for range w.lines { // the watches end only once they are rid of their lines
	}
	return err
}

// chooseNodes returns all nodes, unless --node names one.
func (w *trafficWatch) chooseNodes(ctx context.Context) ([]string, error) {
	if w.node == "" {
		return w.nodeNames(ctx)
	}
	w.traffic.AddGap("", "only "+w.node+" was watched, because of --node")
	return []string{w.node}, nil
}

// noteUnwatchedNodes reports the nodes that have joined since the start, and any others with pods of the namespace.
func (w *trafficWatch) noteUnwatchedNodes(ctx context.Context, c *cluster) {
	if w.node != "" {
		return
	}
	c.doubtPods()
	nodes, err := w.nodeNames(ctx)
	if err != nil {
		w.traffic.AddGap("", "it is unknown whether a node has joined: "+err.Error())
	}
	for _, node := range append(nodes, w.pods.nodeNames()...) {
		if !slices.Contains(w.nodes, node) {
			w.traffic.AddGap(node, "not watched, since it was not among Plait's nodes at the start")
		}
	}
}

func (w *trafficWatch) observe(ctx context.Context, nodes []string) error {
	live, err := w.awaitNodes(ctx, nodes)
	if err != nil {
		return err
	}
	// They are read once the watches are live, so that no connection falls between the two.
	w.began = time.Now()
	w.addOpenConnections(ctx, live)
	w.noteServiceModes(ctx, live)

	notice("Watching %s on %d of %d nodes for %s. Use the application now; Ctrl-C ends this early.",
		w.filter.Namespace, len(live), len(nodes), w.duration)
	w.readFor(ctx, w.duration)
	w.ended = time.Now()
	w.readFor(context.WithoutCancel(ctx), lateReports)
	return nil
}

// awaitNodes returns the nodes that are live once all have answered.
func (w *trafficWatch) awaitNodes(ctx context.Context, nodes []string) (live []string, err error) {
	waitCtx, cancel := context.WithTimeout(ctx, slowestNode)
	defer cancel()
	for len(w.answers) < len(nodes) && waitCtx.Err() == nil {
		w.readLine(waitCtx)
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	var firstErr error
	for _, node := range nodes {
		err, answered := w.answers[node]
		if !answered {
			err = fmt.Errorf("node %s has not answered within %s", node, slowestNode)
			w.traffic.AddGap(node, "not watched from the start: "+err.Error())
		}
		if err == nil {
			live = append(live, node)
		}
		firstErr = cmp.Or(firstErr, err)
	}
	if len(live) == 0 {
		return nil, fmt.Errorf("no node can be watched: %w", cmp.Or(firstErr, errors.New("the cluster has none")))
	}
	return live, nil
}

// askWhileReading asks some nodes, and takes their lines meanwhile.
func (w *trafficWatch) askWhileReading(ctx context.Context, nodes []string, request inspect.Request) []nodeReply {
	var replies []nodeReply
	asking, done := context.WithCancel(context.Background())
	go func() {
		defer done()
		replies = w.askNodes(ctx, nodes, request)
	}()
	for asking.Err() == nil {
		w.readLine(asking)
	}
	return replies
}

// noteServiceModes reports the nodes whose switch does not see where a call to a Service goes.
func (w *trafficWatch) noteServiceModes(ctx context.Context, nodes []string) {
	for _, reply := range w.askWhileReading(ctx, nodes, inspect.Request{Operation: inspect.OpStatus}) {
		switch {
		case reply.err != nil:
			w.traffic.AddGap(reply.node, "its status could not be read: "+reply.err.Error())
		case reply.Status.ServiceMode == api.ServicesLeft:
			w.traffic.AddGap(reply.node, "it leaves Services to kube-proxy, so the rules for calls to them will not work")
		}
	}
}

func (w *trafficWatch) addOpenConnections(ctx context.Context, nodes []string) {
	request := inspect.Request{Operation: inspect.OpConnections, Traffic: api.WatchRequest{Filter: w.filter}}
	for _, reply := range w.askWhileReading(ctx, nodes, request) {
		if reply.err != nil {
			w.traffic.AddGap(reply.node, "its open connections could not be read: "+reply.err.Error())
			continue
		}
		w.traffic.AddOpen(reply.Connections)
		for _, call := range reply.Connections.Calls {
			w.pods.remember(call.Call)
		}
	}
}

func (w *trafficWatch) readFor(ctx context.Context, duration time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, duration)
	defer cancel()
	for ctx.Err() == nil {
		w.readLine(ctx)
	}
}

// readLine takes one line from the nodes, unless ctx ends first.
func (w *trafficWatch) readLine(ctx context.Context) {
	select {
	case <-ctx.Done():
	case line := <-w.lines:
		w.take(line)
	}
}

func (w *trafficWatch) take(line nodeSighting) {
	switch {
	case line.err != nil && !w.ended.IsZero():
		// A terminal's Ctrl-C also ends the commands of --via.
	case line.err != nil:
		w.answers[line.node] = line.err
		w.traffic.AddGap(line.node, "not watched all the time: "+line.err.Error())
		notice("Node %s is not watched for now: %v", line.node, line.err)
	case !line.Live.IsZero():
		w.answers[line.node] = nil
	case line.Event != nil:
		w.pods.remember(line.Event.Call)
	}
	w.traffic.AddSighting(line.node, line.Sighting)
}
