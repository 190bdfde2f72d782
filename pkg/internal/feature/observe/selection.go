package observe

import (
	"net/netip"
	"time"

	"github.com/plait-net/plait/pkg/api"
)

// endpointsLife is how long a selection goes by one reading of the Services.
const endpointsLife = 2 * time.Second

// selection applies a watch's filter. A call is often dropped on another node
// than its source's, and that one knows neither the frontend nor, at times, the source's name.
type selection struct {
	directory *directory
	filter    api.Filter

	// endpoints has those behind the filter's port, as of endpointsAt.
	endpoints   map[netip.AddrPort]bool
	endpointsAt time.Time
	// undecided counts the drops that were left out for want of a name.
	undecided uint64
}

func (s *selection) selects(event api.Event) bool {
	byPort := api.Filter{Port: s.filter.Port}
	if !byPort.Selects(event.Call) && !s.isBehindPort(event) {
		return false
	}
	byName := s.filter
	byName.Port = 0
	if byName.Selects(event.Call) {
		return true
	}
	nameless := s.directory.isRemoteAndNameless(event.Source) || s.directory.isRemoteAndNameless(event.Destination)
	if nameless && event.Verdict == api.VerdictDropped {
		s.undecided += event.Count
	}
	return false
}

// isBehindPort reports whether a call from elsewhere may have come through the filter's port of a Service.
func (s *selection) isBehindPort(event api.Event) bool {
	if event.Source.Node == s.directory.self {
		return false
	}
	if time.Since(s.endpointsAt) > endpointsLife {
		s.endpoints = s.directory.behind(s.filter.Port)
		s.endpointsAt = time.Now()
	}
	return s.endpoints[netip.AddrPortFrom(event.Destination.Address, event.Destination.Port)]
}

// takeGap returns nil unless drops were left out for want of a name since its last call.
func (s *selection) takeGap() *api.Gap {
	if s.undecided == 0 {
		return nil
	}
	gap := &api.Gap{Time: time.Now(), Node: s.directory.self, LeftOut: s.undecided, OnlyDrops: true}
	gap.Cause = "they have a pod that cannot be named, and so may fit the filter; they are shown without one"
	s.undecided = 0
	return gap
}
