package overlay

import (
	"context"
	"fmt"
	"net/netip"
	"sync/atomic"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// source feeds the view of the cluster, from the API server or from a nodes file.
type source struct {
	deps    feature.Deps
	view    *cluster.View
	changed *feature.Signal
	// fileErr has the error from the last reading of the file.
	fileErr atomic.Pointer[error]
}

func newSource(deps feature.Deps) *source {
	changed := deps.NewSignal()
	return &source{deps: deps, changed: changed, view: cluster.NewView(deps.Flags.NodeName, changed.Raise)}
}

func (s *source) run(ctx context.Context) {
	if s.deps.Kube != nil {
		s.deps.Kube.FollowNodes(ctx, s.deps.Flags.NodeName, s.view, s.deps.Engine.Wake)
		return
	}
	yamlfile.Follow(ctx, s.deps.Flags.NodesFile, func(data []byte, err error) {
		if err == nil {
			err = s.load(data)
		}
		if err != nil {
			err = fmt.Errorf("nodes file %s: %w", s.deps.Flags.NodesFile, err)
		}
		s.fileErr.Store(&err)
		s.deps.Engine.Wake()
	})
}

func (s *source) load(data []byte) error {
	nodes, err := cluster.ParseFile(data, s.deps.Flags.NodeName)
	if err != nil {
		return err
	}
	s.view.Replace(nodes)
	return nil
}

// trouble returns why the view may be out of date.
func (s *source) trouble() error {
	if s.deps.Kube != nil {
		return s.deps.Kube.NodesTrouble()
	}
	if err := s.fileErr.Load(); err != nil {
		return *err
	}
	return nil
}

// apiServer returns the addresses of the API server, if there is one.
func (s *source) apiServer() []netip.Addr {
	if s.deps.Kube == nil {
		return nil
	}
	return s.deps.Kube.Servers()
}
