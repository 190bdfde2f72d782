package overlay

import (
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
)

// batchEvery spaces the commits of a burst, since each makes OVS revalidate its datapath flows.
const batchEvery = 50 * time.Millisecond

// peers follows the view of the cluster, in batches.
type peers struct {
	deps    feature.Deps
	source  *source
	latency prometheus.Histogram

	// version is that of the view as the flows have it. It is 0 until the whole cluster is known.
	version int
	// self is this node as of that version, or nil until then.
	self *cluster.Node
	// count is how many subnets the peers have.
	count  int
	census census

	// due is true while the view or the settings have changes that the flows lack.
	due             bool
	settingsVersion int
	// batchedAt is when flows last changed.
	batchedAt time.Time
	// since is when the oldest event arrived that is not yet in the switch.
	since time.Time
}

func newPeers(deps feature.Deps, source *source) *peers {
	latency := promauto.With(deps.Metrics).NewHistogram(prometheus.HistogramOpts{
		Name:    "plait_event_to_switch_seconds",
		Help:    "Time from the oldest node event of a batch until it is committed.",
		Buckets: engine.SecondsBuckets,
	})
	return &peers{deps: deps, source: source, latency: latency, census: newCensus()}
}

func (p *peers) loaded() bool { return p.version != 0 }

// step returns the effect of the cluster's events: at once after a quiet spell, and once in batchEvery during a burst.
func (p *peers) step(in *engine.Inputs) []cluster.Route {
	if p.source.changed.Take() || p.settingsVersion != in.SettingsVersion {
		p.due = true
	}
	p.settingsVersion = in.SettingsVersion
	// The Node's labels may pick other settings, so the cluster is not judged without them.
	awaitsLabels := p.deps.Kube != nil && in.Node == nil
	if !p.due || time.Since(p.batchedAt) < batchEvery {
		return nil
	}
	p.due = false
	if !in.Settings.Usable || awaitsLabels {
		return nil
	}
	now := time.Now()
	update, loaded := p.source.view.Settle(cluster.RulesOf(in.Settings.Settings, p.source.apiServer()))
	if !loaded {
		return nil
	}
	p.version = update.Version
	// While the Node is missing, this node goes by what it was last known by.
	if self, _ := p.source.view.Self(); self.Name != "" || p.self == nil {
		p.self = &self
	}
	for _, route := range update.Routes {
		change := 1
		if !route.Via.IsValid() {
			change = -1
		}
		p.count += change
		p.census.count(route.Node, change)
	}
	if len(update.Routes) > 0 {
		p.batchedAt = now
		if p.since.IsZero() {
			p.since = update.Since
		}
	}
	p.reportRefused(update.Refused)
	return update.Routes
}

// wakeAfter returns when the next batch is due, or 0 if none is.
func (p *peers) wakeAfter() time.Duration {
	if !p.due {
		return 0
	}
	return max(batchEvery-time.Since(p.batchedAt), time.Nanosecond)
}

func (p *peers) observe(result engine.Result) {
	if result.Committed && !p.since.IsZero() {
		p.latency.Observe(time.Since(p.since).Seconds())
	}
	if result.InSync {
		p.since = time.Time{}
	}
}

func (p *peers) reportRefused(members []cluster.Member) {
	const most = 20 // one wrong setting can refuse thousands
	refused := 0
	for _, m := range members {
		if errors.Is(m.Problem, cluster.ErrNoSubnet) {
			p.deps.Log.Debug("a node has no subnet yet", zap.String("node", m.Name))
			continue
		}
		refused++
		if refused <= most {
			message := fmt.Sprintf("node %q is left out of the overlay: %v", m.Name, m.Problem)
			p.deps.Events.WarnAbout(m.Name, "NodeRefused", message)
		}
	}
	if refused > most {
		p.deps.Log.Warn("more nodes are left out of the overlay", zap.Int("count", refused-most))
	}
}
