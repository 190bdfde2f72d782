// Package feature has what the features in its subfolders share. Each of them owns its state, and imports no other.
// They meet only in the engine's Inputs.
package feature

import (
	"context"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/events"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/kube"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// The intervals at which reconcilers look again by themselves.
const (
	// CheckEvery is for what also announces its changes.
	CheckEvery = time.Minute
	// PollEvery is for what does not, such as a sysctl or a legacy iptables rule.
	PollEvery = 3 * time.Second
)

// Kind is an entry in the agent's list of features.
type Kind struct {
	// New makes the feature from what the node has stored.
	New func(Deps) (engine.Feature, error)
	// Disable is the first step of an uninstall, while the bridge is still there. It may be nil.
	Disable func(*config.Flags) error
	// Uninstall removes what the feature keeps outside the switch, after the bridge is gone. It may be nil.
	Uninstall func(context.Context, *config.Flags) error
}

// Deps is what the agent gives each feature.
type Deps struct {
	Flags    *config.Flags
	Log      *zap.Logger
	LogLevel zap.AtomicLevel
	Events   *events.Log
	Metrics  prometheus.Registerer
	// Keep is for the feature's reconcilers.
	Keep   keep.Deps
	Engine *engine.Engine
	Bridge *bridge.Bridge
	Host   *HostWatch
	NFT    *nft.Conn
	// Kube is nil with a nodes file.
	Kube *kube.Client
}

// SocketPath returns where the agent listens.
func SocketPath(flags *config.Flags) string {
	path, _ := filepath.Abs(filepath.Join(flags.RunDir, api.SocketName))
	return path
}

// Signal tells a feature's next Step that another goroutine has changed something. It is raised at first.
type Signal struct {
	wake    func()
	lowered atomic.Bool
}

// NewSignal returns a signal that wakes the engine.
func (d Deps) NewSignal() *Signal { return &Signal{wake: d.Engine.Wake} }

// Raise never blocks.
func (s *Signal) Raise() {
	s.lowered.Store(false)
	s.wake()
}

// Take lowers the signal, and reports whether it was raised.
func (s *Signal) Take() bool { return !s.lowered.Swap(true) }
