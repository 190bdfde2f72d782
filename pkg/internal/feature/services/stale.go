package services

import (
	"context"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/conntrack"
	"github.com/plait-net/plait/pkg/internal/service"
)

// Only a connection's first packet is translated, and the rest follow it. So two kinds never recover by
// themselves: a UDP socket whose endpoint has gone, and any connection that began before its frontend existed.

// isStale reports whether a connection is one of those.
func (s *sweeper) isStale(entry conntrack.Entry) bool {
	key := service.Key{Address: entry.Original.Destination, Protocol: flows.Protocol(entry.Protocol)}
	s.mu.RLock()
	defer s.mu.RUnlock()
	serving, isFrontend := s.serving[key]
	_, wasFrontend := s.former[key]
	switch {
	case !isFrontend:
		return wasFrontend && entry.DestinationTranslated()
	case key.Protocol == flows.UDP:
		return !slices.Contains(serving, entry.Server())
	}
	return !entry.DestinationTranslated() && !entry.Answered
}

// deleter deletes the connections that match from one zone.
type deleter func(ctx context.Context, matches func(conntrack.Entry) bool) error

func sweepHost(_ context.Context, s *sweeper) error {
	return conntrack.Delete(func(entry conntrack.Entry) bool { return entry.Zone == conntrack.HostZone && s.isStale(entry) })
}

// sweepSwitch spares the UDP sockets that kube-proxy has translated, as long as they work.
// The switch knows those as untranslated, so the host must say where they lead.
func sweepSwitch(deleteInSwitch deleter) sweepFunc {
	return func(ctx context.Context, s *sweeper) error {
		inDoubt := map[conntrack.Tuple]bool{}
		err := deleteInSwitch(ctx, func(entry conntrack.Entry) bool {
			stale := s.isStale(entry)
			if stale && isUDP(entry) && !entry.DestinationTranslated() {
				inDoubt[entry.Original] = true
				return false
			}
			return stale
		})
		if err != nil || len(inDoubt) == 0 {
			return err
		}
		err = conntrack.Each(func(entry conntrack.Entry) {
			if entry.Zone == conntrack.HostZone && isUDP(entry) && entry.Answered && !s.isStale(entry) {
				delete(inDoubt, entry.Original)
			}
		})
		if err != nil || len(inDoubt) == 0 {
			return err
		}
		return deleteInSwitch(ctx, func(entry conntrack.Entry) bool { return isUDP(entry) && inDoubt[entry.Original] })
	}
}

func isUDP(entry conntrack.Entry) bool { return flows.Protocol(entry.Protocol) == flows.UDP }
