package main

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/plait-net/plait/test/lab"
)

// serviceScale says how much the part "services" does.
type serviceScale struct {
	count      int
	proxyModes []string
	proxyLimit time.Duration
}

func serviceFlags() *serviceScale {
	scale := &serviceScale{proxyModes: []string{"iptables-legacy", "nftables"}}
	known := slices.Sorted(maps.Keys(proxyModes))
	flag.IntVar(&scale.count, "services", 10_000, "how many Services to load")
	flag.DurationVar(&scale.proxyLimit, "proxy-limit", 5*time.Minute, "how long each mode of kube-proxy may run")
	usage := fmt.Sprintf("run kube-proxy in these `modes`, or in none if empty: %s (default %s)",
		strings.Join(known, ","), strings.Join(scale.proxyModes, ","))
	flag.Func("proxy-modes", usage, func(list string) error {
		scale.proxyModes = strings.FieldsFunc(list, func(r rune) bool { return r == ',' })
		for _, mode := range scale.proxyModes {
			if !slices.Contains(known, mode) {
				return fmt.Errorf("no mode is named %q", mode)
			}
		}
		return nil
	})
	return scale
}

// proxyResult has the medians of one way to serve Services. What was not measured is missing, or 0.
type proxyResult struct {
	name string
	// loadSeconds is processor time.
	loadSeconds float64
	// change has the milliseconds until an endpoint's change takes effect, by caller.
	change map[string]float64
	// peak is the memory of the agent or of kube-proxy, in MiB.
	peak float64
}

// services has Plait and kube-proxy serve the same Services, one after the other and each on a new node.
func (b *bench) services() {
	l := lab.New(b, lab.Spec{Kubernetes: true})
	b.storeServices(l)
	fmt.Printf("%d Services of %d endpoints\n", b.scale.count, endpointsEach)
	plait := []proxyResult{b.plaitServices(l, "Plait", false), b.plaitServices(l, "Plait + host", true)}
	var baselines []proxyResult
	for _, mode := range b.scale.proxyModes {
		baselines = append(baselines, b.kubeProxyServices(l, mode))
	}
	fmt.Println()
	for _, result := range plait {
		for _, baseline := range baselines {
			showRatios(result, baseline)
		}
	}
	for _, result := range plait {
		b.judgeChanges(result, baselines)
	}
	if len(baselines) > 0 && len(baselines[0].change) > 0 {
		b.chartServices(plait[1], baselines[0])
	}
}

// chartServices sets Plait in kube-proxy's place against kube-proxy.
func (b *bench) chartServices(plait, proxy proxyResult) {
	add := func(measure, unit string, ours, theirs float64) {
		c := contest{measure: measure, unit: unit, rival: "kube-proxy", plait: ours, other: theirs}
		b.report.contests = append(b.report.contests, c)
	}
	services := fmt.Sprintf("%d Services", b.scale.count)
	add("Processor time to load "+services, "s", plait.loadSeconds, proxy.loadSeconds)
	add("One change among "+services, "ms", plait.change[fromPod], proxy.change[fromPod])
	add("The daemon's peak memory with "+services+", without OVS", "MiB", plait.peak, proxy.peak)
}

func showRatios(plait, baseline proxyResult) {
	if baseline.loadSeconds == 0 {
		return
	}
	fmt.Printf("%s, divided by %s:\n", baseline.name, plait.name)
	show("  processor time to load", "times", samples{baseline.loadSeconds / plait.loadSeconds})
	for _, caller := range slices.Sorted(maps.Keys(plait.change)) {
		if took, measured := baseline.change[caller]; measured {
			show("  one change, from "+caller, "times", samples{took / plait.change[caller]})
		}
	}
}

// judgeChanges compares Plait with the fastest mode of kube-proxy that finished a change.
func (b *bench) judgeChanges(plait proxyResult, baselines []proxyResult) {
	for _, caller := range slices.Sorted(maps.Keys(plait.change)) {
		var times samples
		for _, baseline := range baselines {
			if took, measured := baseline.change[caller]; measured {
				times = append(times, took)
			}
		}
		name := fmt.Sprintf("%s: a change from %s, times sooner", plait.name, caller)
		if len(times) == 0 {
			fmt.Printf("%s: not judged, since no kube-proxy made one\n", name)
			continue
		}
		b.report.atLeast(name, slices.Min(times)/plait.change[caller], 20)
	}
}
