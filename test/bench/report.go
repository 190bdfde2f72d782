package main

import (
	"fmt"
	"math"
	"slices"
	"time"
)

// samples are repeated readings of one measure.
type samples []float64

func (s samples) median() float64 {
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[(len(s)-1)/2] + sorted[len(s)/2]) / 2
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

type bar struct {
	name         string
	milliseconds float64
}

type report struct {
	verdicts []string
	bars     []bar
}

func (r *report) atMost(name string, value, limit float64) {
	r.judge(name, value, "at most", limit, value <= limit)
}

func (r *report) atLeast(name string, value, limit float64) {
	r.judge(name, value, "at least", limit, value >= limit)
}

func (r *report) judge(name string, value float64, relation string, limit float64, met bool) {
	verdict := map[bool]string{true: "met", false: "MISSED"}[met]
	r.verdicts = append(r.verdicts, fmt.Sprintf("%-62s %8s  %-14s %s", name, figure(value), relation+" "+figure(limit), verdict))
}

func (r *report) summarise() {
	fmt.Println("\n== targets")
	for _, line := range r.verdicts {
		fmt.Println(line)
	}
}

// chart draws the time per peer on a logarithmic scale.
func (r *report) chart() []byte {
	const left, decade, row = 250, 90, 30
	height := row*len(r.bars) + 70
	svg := fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" `+
		`width="760" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="white"/>
<text x="10" y="20" font-weight="bold">Time to install one peer's flows in a mass join (logarithmic scale)</text>
`, height)
	for i, label := range []string{"1 µs", "10 µs", "100 µs", "1 ms", "10 ms", "100 ms"} {
		const tick = `<path d="M%d 32V%d" stroke="#ddd"/>` +
			`<text x="%[1]d" y="%[3]d" text-anchor="middle" fill="#555">%s</text>` + "\n"
		svg = fmt.Appendf(svg, tick, left+i*decade, height-28, height-12, label)
	}
	for i, b := range r.bars {
		colour := "#9aa5b1"
		if b.name == "Plait" {
			colour = "#1f6feb"
		}
		y, width := 40+i*row, decade*math.Log10(1000*b.milliseconds)
		const labelledBar = `<text x="%d" y="%d" text-anchor="end">%s</text>` +
			`<rect x="%d" y="%d" width="%.0f" height="20" fill="%s"/>` +
			`<text x="%.0f" y="%[2]d">%[9]s µs</text>` + "\n"
		microseconds := figure(1000 * b.milliseconds)
		svg = fmt.Appendf(svg, labelledBar, left-8, y+15, b.name, left, y, width, colour, left+width+6, microseconds)
	}
	return append(svg, "</svg>\n"...)
}
