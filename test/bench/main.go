// Command bench measures the real agent against real OVS and a real API server,
// beside baselines from the same run. docs/performance.md explains each measure.
package main

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/plait-net/plait/test/lab"
)

type bench struct {
	*lab.Script
	rounds int
	report report
	// scale is for the part "services".
	scale serviceScale
}

type part struct {
	name string
	run  func(*bench)
}

var parts = []part{
	{"joins", (*bench).joins}, {"scripts", (*bench).scripts},
	{"api", (*bench).api}, {"pods", (*bench).pods}, {"crowd", (*bench).crowd},
	{"traffic", (*bench).traffic},
	{"policy", (*bench).policy}, {"limits", (*bench).limits}, {"services", (*bench).services},
	{"drops", (*bench).drops}, {"cli", (*bench).cli}, {"repair", (*bench).repair}, {"flush", (*bench).repairRuleset},
	{"direct", (*bench).direct}, {"restart", (*bench).restart}, {"idle", (*bench).idle}, {"flannel", (*bench).flannel},
}

func main() {
	var names []string
	for _, p := range parts {
		names = append(names, p.name)
	}
	only := flag.String("only", "", "run only these `parts`: "+strings.Join(names, ",")+"; make also has packets and wireguard")
	rounds := flag.Int("rounds", 9, "how often to repeat each measure")
	chart := flag.String("chart", "", "draw the results of flannel and services into this SVG `file`")
	scale := serviceFlags()
	flag.Parse()
	if *only == "" {
		*only = strings.Join(names, ",")
	}
	chosen := strings.Fields(strings.ReplaceAll(*only, ",", " "))
	if i := slices.IndexFunc(chosen, func(name string) bool { return !slices.Contains(names, name) }); i >= 0 {
		fmt.Fprintf(os.Stderr, "no part is named %q; there are %s\n", chosen[i], strings.Join(names, ", "))
		os.Exit(2)
	}
	os.Exit(lab.Main(lab.Release, func() int {
		b := &bench{rounds: *rounds, scale: *scale}
		for _, p := range parts {
			if !slices.Contains(chosen, p.name) {
				continue
			}
			fmt.Printf("\n== %s\n", p.name)
			if b.Script = new(lab.Script); b.Run(func() { p.run(b) }) != 0 {
				return 1
			}
		}
		b.report.summarise()
		if *chart != "" && len(b.report.contests) == 0 {
			fmt.Fprintln(os.Stderr, "there is nothing to draw without the part flannel or services")
			return 1
		}
		if *chart != "" {
			if err := os.WriteFile(*chart, b.report.chart(), 0o644); err != nil {
				fmt.Fprintln(os.Stderr, err)
				return 1
			}
		}
		return 0
	}))
}
