// Package settings is the feature that follows the settings file, and says which settings are in force.
package settings

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// Kind reads Inputs.Pods and the last step's Inputs.Plan, and sets Inputs.Settings and Inputs.Node.
var Kind = feature.Kind{New: newFeature, Uninstall: uninstall}

type settings struct {
	deps        feature.Deps
	manager     *config.Manager
	fileChanged *feature.Signal
	// saver writes the last good settings to disk. Its wanted value is their version.
	saver      *keep.Reconciler[int]
	hasPods    bool
	bridgeRead bool
	// informed is true once all is known that decides on a change of a disruptive setting.
	informed bool
}

func newFeature(deps feature.Deps) (engine.Feature, error) {
	s := &settings{deps: deps, fileChanged: deps.NewSignal()}
	var err error
	s.manager, err = config.NewManager(deps.Flags, func() bool { return s.hasPods })
	if err != nil {
		deps.Events.Warn("SettingsLost", fmt.Sprintf("the last good settings are lost: %v", err))
	}
	if deps.Flags.ConfigFile != "" {
		s.manager.SetFile(yamlfile.Read(deps.Flags.ConfigFile))
	}
	save := func(context.Context, int, *keep.Outcome) error { return s.manager.Save() }
	s.saver = keep.NewReconciler(deps.Keep, "saved settings", feature.CheckEvery, save).Unpausable()
	return s, nil
}

func (s *settings) Run(ctx context.Context) error {
	var running sync.WaitGroup
	running.Go(func() { s.saver.Run(ctx) })
	if s.deps.Flags.ConfigFile != "" {
		yamlfile.Follow(ctx, s.deps.Flags.ConfigFile, func(data []byte, err error) {
			s.manager.SetFile(data, err)
			s.fileChanged.Raise()
		})
	}
	running.Wait()
	return nil
}

func (s *settings) Step(in *engine.Inputs, _ *engine.Wants) {
	fileChanged := s.fileChanged.Take()
	nodeChanged := s.followNode(in)
	bridgeArrived := s.readBridge(in.Bridge)
	if !fileChanged && !nodeChanged && !bridgeArrived {
		return
	}
	s.hasPods = len(in.Pods) > 0
	s.manager.SetIdle(!in.Plan.Valid())
	labelsKnown := s.deps.Kube == nil || in.Node != nil
	s.informed = labelsKnown && s.bridgeRead
	in.Settings = s.manager.State(s.informed)
	in.SettingsVersion++
	s.deps.LogLevel.SetLevel(in.Settings.LogLevel)
}

// followNode reports whether there is a new version of this node's Node, whose labels pick the profiles.
func (s *settings) followNode(in *engine.Inputs) (changed bool) {
	if s.deps.Kube == nil {
		return false
	}
	node := s.deps.Kube.Self()
	if node == in.Node {
		return false
	}
	in.Node = node
	s.manager.SetLabels(node.Labels)
	return true
}

// readBridge tells the manager what an earlier agent has left in force, and reports whether it just did.
func (s *settings) readBridge(b bridge.State) bool {
	if s.bridgeRead || b.DatabaseErr != nil {
		return false
	}
	s.bridgeRead = true
	if open := cluster.TunnelsOf(b.Tunnels[:]...); open[0].Valid() {
		tunnel := open[0]
		s.manager.SetFound(config.Found{Tunnel: tunnel.Tunnel, Port: int(tunnel.Port), Datapath: b.Datapath, Uplink: b.HasUplink})
	}
	return true
}

func (s *settings) Report(in *engine.Inputs, result engine.Result) engine.Report {
	s.saver.Want(in.SettingsVersion)
	state := in.Settings
	report := engine.Report{Describe: func(status *api.Status) { describe(state, status) }}
	switch {
	case !state.Usable:
		report.Fault(state.Refused)
	case state.Refused != nil:
		report.Warn("SettingsRefused", fmt.Sprintf("%v; the last good settings stay in force", state.Refused))
	}
	if state.Tolerated != nil {
		report.Warn("SettingsSuspect", state.Tolerated.Error())
	}
	// Until then, a change that is about to be made would seem to wait.
	if s.informed {
		for _, pending := range state.Pending {
			report.Warn("SettingsPending", pending)
		}
	}
	report.Mention(result, s.saver)
	return report
}

func describe(state config.State, status *api.Status) {
	status.Tunnel = string(state.Tunnel)
	status.TunnelPort = state.Port()
	status.Settings = state.Values()
	status.SettingsHash = state.Hash()
	status.Profiles = state.Profiles
	status.Pending = state.Pending
}

func uninstall(_ context.Context, flags *config.Flags) error {
	err := os.Remove(flags.SavedFile())
	_ = os.Remove(filepath.Dir(flags.SavedFile())) // unless it holds more, or is a mount point
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
