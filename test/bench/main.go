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
}

type part struct {
	name string
	run  func(*bench)
}

var parts = []part{{"joins", (*bench).joins}, {"api", (*bench).api}, {"pods", (*bench).pods}, {"traffic", (*bench).traffic}, {"repair", (*bench).repair}}

func main() {
	only := flag.String("only", "", "run only these `parts`: joins, api, pods, traffic, repair")
	rounds := flag.Int("rounds", 9, "how often to repeat each measure")
	chart := flag.String("chart", "", "draw the joins into this SVG `file`")
	flag.Parse()
	os.Exit(lab.Main(lab.Release, func() int {
		b := &bench{rounds: *rounds}
		for _, p := range parts {
			if *only != "" && !slices.Contains(strings.Split(*only, ","), p.name) {
				continue
			}
			fmt.Printf("\n== %s\n", p.name)
			if b.Script = new(lab.Script); b.Run(func() { p.run(b) }) != 0 {
				return 1
			}
		}
		b.report.summarise()
		if *chart != "" {
			if err := os.WriteFile(*chart, b.report.chart(), 0o644); err != nil {
				fmt.Fprintln(os.Stderr, err)
				return 1
			}
		}
		return 0
	}))
}
