package services

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/service"
)

var errNotLoaded = keep.Pending("waiting for the Services from the API server")

func (s *services) Report(in *engine.Inputs, result engine.Result) engine.Report {
	s.host.follow(in, s.phase, s.store)
	if s.watch == nil {
		return s.reportWithoutAPI(in)
	}
	if result.Committed && !s.eventSince.IsZero() {
		s.latency.Observe(time.Since(s.eventSince).Seconds())
	}
	if result.InSync {
		s.eventSince = time.Time{}
	}
	if result.Repaired && s.phase == translating {
		s.sweeper.again()
	}
	if result.InSync && s.phase != waiting {
		s.sweeper.inForce(s.sweeper.version())
	}

	mode, count := in.ServiceMode, s.count
	report := engine.Report{
		Incomplete: s.phase == waiting && !s.flows.inherited,
		Describe: func(status *api.Status) {
			status.ServiceMode = mode
			status.Services = count
		},
	}
	if s.due && s.mayCompile() {
		report.WakeAfter = max(batchEvery-time.Since(s.batchedAt), time.Nanosecond)
	}
	s.reportOnWatch(in, &report)
	for _, problem := range s.problems.messages() {
		report.Warn("ServiceRefused", problem)
	}
	report.Mention(result, s.sweeper.reconciler)
	s.host.report(&report, result)
	return report
}

func (s *services) reportWithoutAPI(in *engine.Inputs) (report engine.Report) {
	if in.Settings.ReplaceKubeProxy {
		report.Warn("ServicesUnserved", "replaceKubeProxy is set, but with a nodes file there are no Services to serve")
	}
	return report
}

func (s *services) reportOnWatch(in *engine.Inputs, report *engine.Report) {
	const advice = "let the agent list and watch services and endpointslices"
	switch trouble := s.watch.Trouble(); {
	case s.phase == waiting:
		report.Fault(trouble)
		report.Fault(errNotLoaded)
	case s.phase == left && in.Settings.ReplaceKubeProxy:
		report.Warn("ServicesUnserved", fmt.Sprintf("Services are left to kube-proxy, although replaceKubeProxy is set; %s: %v",
			advice, s.refusal))
	case s.phase == left:
		report.Warn("ServicesUnserved", fmt.Sprintf("Services are left to kube-proxy; %s: %v", advice, s.refusal))
	case trouble != nil:
		report.Warn("ServicesStale", fmt.Sprintf("%v; the last known Services stay in force", trouble))
	}
}

// problems has what is refused of each Service.
type problems struct {
	byName map[string]string
	// sorted is nil while it is out of date.
	sorted []string
}

func (p *problems) apply(change service.Change) {
	name := subject(change).Name
	problem := ""
	if change.New != nil {
		problem = change.New.Problem
	}
	if problem == p.byName[name] {
		return
	}
	if p.byName == nil {
		p.byName = map[string]string{}
	}
	p.byName[name] = problem
	if problem == "" {
		delete(p.byName, name)
	}
	p.sorted = nil
}

// messages names only the first few, since each becomes an Event on every node.
func (p *problems) messages() []string {
	const most = 10
	if p.sorted != nil || len(p.byName) == 0 {
		return p.sorted
	}
	names := slices.Sorted(maps.Keys(p.byName))
	for _, name := range names[:min(most, len(names))] {
		p.sorted = append(p.sorted, fmt.Sprintf("Service %s: %s", name, p.byName[name]))
	}
	if len(names) > most {
		p.sorted = append(p.sorted, "more Services are refused, in whole or in part; plaitctl services lists them")
	}
	return p.sorted
}
