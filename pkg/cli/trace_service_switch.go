package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// clientPortStep leads from one source port to the next that the switch gives another endpoint. It ignores the lowest bit.
const clientPortStep = 2

// translation returns nil unless the first switch has taken the packet for a call to a Service.
func (r traceResult) translation() *inspect.Translation {
	if len(r.Request) == 0 {
		return nil
	}
	return r.Request[0].Translation
}

// traceInSwitch is traceConnection for a packet that the switch may translate. The choice of a backend follows from the
// source port, so it then tries further ports too. total counts the frontend's endpoints, and is 0 if that is unknown.
func (t *tracer) traceInSwitch(ctx context.Context, node string, to endpoint, p inspect.Packet, total int) (traceResult, error) {
	result, err := t.traceConnection(ctx, node, to, p)
	translation := result.translation()
	if err != nil || translation == nil {
		return result, err
	}
	result.Service = cmp.Or(translation.Service, t.serviceName)
	subject := "Service " + cmp.Or(result.Service, "at "+p.Destination.String())
	switchNode := result.Request[0].Node

	switch {
	case !translation.Backend.IsValid():
		result.Verdict += fmt.Sprintf(" (%s)", subject)
		return result, nil
	case translation.Refused && result.Outcome == inspect.ToHost:
		result.Outcome = inspect.Dropped
		result.Verdict = fmt.Sprintf("refused by the host %s: %s %s", switchNode, subject, noBackend)
		return result, nil
	case translation.Refused:
		result.Verdict += fmt.Sprintf("; besides, %s %s", subject, noBackend)
		return result, nil
	}

	result.addChosenBackend(result)
	verdict := fmt.Sprintf("the switch on %s chooses the backend %s", switchNode, translation.Backend)
	calls := min(cmp.Or(total, maxTracedBackends), maxTracedBackends)
	if translation.Remembered {
		verdict += ", by session affinity"
		calls = 1
	}
	for range calls - 1 {
		p.Source = netip.AddrPortFrom(p.Source.Addr(), p.Source.Port()+clientPortStep)
		other, err := t.traceConnection(ctx, node, to, p)
		if err != nil {
			return traceResult{}, err
		}
		result.addChosenBackend(other)
	}
	result.Verdict = fmt.Sprintf("%s: %s ", verdict, subject)
	result.sumUpBackends(total)
	return result, nil
}

// addChosenBackend adds the result of one call, unless that has led to no backend, or to one that is there already.
func (r *traceResult) addChosenBackend(call traceResult) {
	translation := call.translation()
	if translation == nil || !translation.Backend.IsValid() {
		return // the flows have changed meanwhile
	}
	call.Service = ""
	call.Destination = translation.Backend
	if !slices.ContainsFunc(r.Backends, func(known traceResult) bool { return known.Destination == call.Destination }) {
		r.Backends = append(r.Backends, call)
	}
}
