package cli

import (
	"context"
	"fmt"
	"net/netip"
	"strings"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

const maxTracedBackends = 5

// traceService traces a call to a Service, through the client's switch or a host, whichever translates it.
func (t *tracer) traceService(ctx context.Context, from, to endpoint, p inspect.Packet, s *service) (traceResult, error) {
	t.serviceName = s.name
	t.protocol = strings.ToLower(s.frontend.Protocol)
	p.Protocol = t.protocol
	p.Destination = netip.AddrPortFrom(p.Destination.Addr(), s.frontend.Address.Port())

	if from.kind == endpointPod && t.switchTranslates(ctx, from.node, p) {
		return t.traceInSwitch(ctx, from.node, to, p, len(s.frontend.Backends.Endpoints))
	}
	if t.nodesErr != nil {
		return traceResult{}, fmt.Errorf("cannot trace through Service %s: %w", s.name, t.nodesErr)
	}
	return t.traceInHost(ctx, from, to, p, s)
}

// switchTranslates asks the switch itself, whose flows may differ from what its agent wants.
// After an error it returns false, and the trace that follows reports that error.
func (t *tracer) switchTranslates(ctx context.Context, node string, p inspect.Packet) bool {
	p.Client = netip.Addr{}
	leg, err := t.traceLeg(ctx, node, p)
	return err == nil && leg.Translation != nil
}

// sumUpBackends completes a Service's verdict from the backends that were traced, out of a total.
func (r *traceResult) sumUpBackends(total int) {
	reached := 0
	unknown := 0
	for _, backend := range r.Backends {
		switch {
		case backend.Outcome == inspect.Dropped:
			r.Outcome = inspect.Dropped
		case backend.cutShort:
			unknown++
		default:
			reached++
		}
	}
	r.Verdict += fmt.Sprintf("can reach %d of the %d backends traced", reached, len(r.Backends))
	if total > len(r.Backends) {
		r.Verdict += fmt.Sprintf(", of %d in all", total)
	}
	if unknown > 0 {
		r.Verdict += fmt.Sprintf(", and %d cannot be followed", unknown)
	}
}
