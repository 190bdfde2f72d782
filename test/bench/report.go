package main

import (
	"fmt"
	"slices"
	"time"
)

// samples are repeated readings of one measure.
type samples []float64

func (s samples) median() float64 {
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[(len(s)-1)/2] + sorted[len(s)/2]) / 2
}

func (s samples) mean() float64 {
	var sum float64
	for _, value := range s {
		sum += value
	}
	return sum / float64(len(s))
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// timed returns how many milliseconds f takes.
func timed(f func()) float64 {
	start := time.Now()
	f()
	return milliseconds(time.Since(start))
}

func figure(value float64) string {
	if value >= 100 {
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.3g", value)
}

// show prints a measure's median and range, and returns the median.
func show(name, unit string, s samples) float64 {
	least, most := figure(slices.Min(s)), figure(slices.Max(s))
	fmt.Printf("%-62s %8s %-6s (%s to %s, n=%d)\n", name, figure(s.median()), unit, least, most, len(s))
	return s.median()
}

// report has the lines of the table that ends a run, and what the chart shows.
type report struct {
	lines    []string
	contests []contest
}

const lineFormat = "%-76s %8s %8s %7s  %-14s %s"

func (r *report) atMost(name string, value, limit float64) {
	r.add(name, figure(value), "", "", "at most "+figure(limit), value <= limit)
}

func (r *report) atLeast(name string, value, limit float64) {
	r.add(name, figure(value), "", "", "at least "+figure(limit), value >= limit)
}

// ratioAtMost judges a result by its baseline.
func (r *report) ratioAtMost(name string, result, baseline, limit float64) {
	ratio := result / baseline
	r.add(name, figure(result), figure(baseline), figure(ratio), "at most "+figure(limit), ratio <= limit)
}

// ratio lists a result that has no target.
func (r *report) ratio(name string, result, baseline float64) {
	r.lines = append(r.lines, fmt.Sprintf(lineFormat, name, figure(result), figure(baseline), figure(result/baseline), "", ""))
}

func (r *report) add(name, result, baseline, ratio, target string, met bool) {
	verdict := "MISSED"
	if met {
		verdict = "met"
	}
	r.lines = append(r.lines, fmt.Sprintf(lineFormat, name, result, baseline, ratio, target, verdict))
}

func (r *report) summarise() {
	fmt.Printf("\n"+lineFormat+"\n", "== targets", "result", "baseline", "ratio", "target", "")
	for _, line := range r.lines {
		fmt.Println(line)
	}
}
