package overlay

import (
	"context"
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/flannel"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// cameBackFor is how long the warning lasts that flannel has put something back. It spans two checks.
const cameBackFor = 2 * feature.CheckEvery

// migration stands between the facts and the plan while migrateFrom is flannel. It holds
// the first plan back until the node is clean of flannel, and then keeps it so.
type migration struct {
	view    *cluster.View
	confDir string
	cleaner *keep.Reconciler[cleaning]
	// peerCheck wants a version of the view.
	peerCheck *keep.Reconciler[int]

	// allowed is true while the cleaner may work. It belongs to the engine's goroutine.
	allowed bool

	// The rest belongs to the cleaner's goroutine. cameBack has its changes after it first cleaned the node.
	cleanedOnce bool
	cameBack    []string
	cameBackAt  time.Time
}

// cleaning is what the cleaner is asked for. The zero value has it do nothing.
type cleaning struct {
	// self has no more than its name, its subnets and flannel's annotations.
	self *cluster.Node
	// moved is true if Plait has served the node. Peers then have no say.
	moved bool
}

func newMigration(deps feature.Deps, view *cluster.View) *migration {
	m := &migration{view: view, confDir: filepath.Dir(deps.Flags.CNIConf)}
	m.cleaner = keep.NewReconciler(deps.Keep, "move from flannel", feature.CheckEvery, m.clean)
	m.peerCheck = keep.NewReconciler(deps.Keep, "check of flannel's nodes", feature.CheckEvery, m.checkPeers).Unpausable()
	deps.Host.Subscribe(host.ChangedLinks, m.cleaner.Trigger)
	return m
}

func (m *migration) run(ctx context.Context) { keep.RunAll(ctx, m.cleaner, m.peerCheck) }

// obstacle returns why the node is not clean yet, while the cleaner may work.
func (m *migration) obstacle() error {
	if !m.allowed {
		return nil
	}
	_, err := m.cleaner.State()
	return err
}

// plan is plan.Make for facts that have the Node, and whose Links are links.
func (m *migration) plan(facts plan.Facts, links host.Survey, viewVersion int) (plan.Plan, error) {
	if facts.Settings.MigrateFrom != config.Flannel {
		m.forbid()
		return planBesideFlannel(facts, links)
	}
	next, err := planWithoutFlannel(facts, links)
	if err != nil {
		m.forbid()
		return plan.Plan{}, err
	}
	node := facts.Node
	moved := facts.Previous.Valid() || len(facts.BridgeLabels) > 0 || node.Tunnel != ""
	m.allowed = true
	m.cleaner.Want(cleaning{self: &cluster.Node{Name: node.Name, Subnets: node.Subnets, Flannel: node.Flannel}, moved: moved})
	if moved {
		m.peerCheck.Want(viewVersion)
	}
	switch obstacle := m.obstacle(); {
	case obstacle == nil:
		return next, nil
	case moved:
		return plan.Make(facts)
	default:
		return plan.Plan{}, obstacle
	}
}

// forbid withdraws what the reconcilers were asked for.
func (m *migration) forbid() {
	if m.allowed {
		m.allowed = false
		m.cleaner.Want(cleaning{})
		m.peerCheck.Want(0)
	}
}

func planWithoutFlannel(facts plan.Facts, links host.Survey) (plan.Plan, error) {
	facts.Links = links.Without(func(link netlink.Link, addresses []netip.Addr) bool {
		return flannel.IsLink(link, addresses, facts.Node.Subnets)
	})
	return plan.Make(facts)
}

// planBesideFlannel names the setting if flannel alone is in the way.
func planBesideFlannel(facts plan.Facts, links host.Survey) (plan.Plan, error) {
	next, err := plan.Make(facts)
	if err == nil || facts.Node.Flannel == nil {
		return next, err
	}
	if _, otherErr := planWithoutFlannel(facts, links); otherErr == nil {
		err = fmt.Errorf("%w; or have the agent clean the node with the setting migrateFrom: flannel", err)
	}
	return next, err
}

// report leaves the obstacle of a node without a plan to the planner, whose fault it is.
func (m *migration) report(result engine.Result, report *engine.Report) {
	if m.allowed {
		report.Mention(result, m.cleaner, m.peerCheck)
	}
}

func (m *migration) clean(_ context.Context, want cleaning, out *keep.Outcome) error {
	if want.self == nil {
		return keep.ErrStale
	}
	if err := m.check(want); err != nil {
		return fmt.Errorf("cannot move from flannel, which is left as it is: %w", err)
	}
	if err := flannel.Clean(want.self.Subnets, m.confDir, out); err != nil {
		return fmt.Errorf("clean the node of flannel: %w", err)
	}
	m.noteChanges(out)
	pods, err := flannel.StrandedPods()
	if pods > 0 {
		out.Warn("flannel's cni0 is gone, which leaves %d pod(s) without a network; "+
			"recreate this node's pods that are older than the move and not on the host network", pods)
	}
	return err
}

func (m *migration) check(want cleaning) error {
	peers := m.peersOf(want.self.Name)
	if err := flannel.CheckNode(*want.self, peers); err != nil {
		return err
	}
	if want.moved {
		return nil
	}
	return flannel.CheckPeers(*want.self, peers)
}

// noteChanges warns for some time after a node that was clean had to be cleaned again.
func (m *migration) noteChanges(out *keep.Outcome) {
	if m.cleanedOnce && len(out.Changes) > 0 {
		m.cameBack = out.Changes
		m.cameBackAt = time.Now()
	}
	m.cleanedOnce = true
	if time.Since(m.cameBackAt) < cameBackFor {
		out.Warn("flanneld seems to run on this node still, so stop it: the agent has once more %s",
			strings.Join(keep.Abridge(m.cameBack), "; "))
	}
}

func (m *migration) checkPeers(_ context.Context, viewVersion int, out *keep.Outcome) error {
	self, err := m.view.Self()
	if viewVersion == 0 || err != nil {
		return keep.ErrStale
	}
	if err := flannel.CheckPeers(self, m.peersOf(self.Name)); err != nil {
		out.Warn("pods here cannot talk to those of all nodes: %v", err)
	}
	return nil
}

// peersOf returns the other nodes on which flannel has run.
func (m *migration) peersOf(self string) []cluster.Node {
	var peers []cluster.Node
	for _, member := range m.view.Members() {
		if member.Flannel != nil && member.Name != self {
			peers = append(peers, member.Node)
		}
	}
	return peers
}
