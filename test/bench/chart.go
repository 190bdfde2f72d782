package main

import "fmt"

// contest is one measure of Plait and of another program, in which less is better.
type contest struct {
	measure, unit string
	rival         string
	plait, other  float64
}

// The chart's layout, in pixels.
const (
	chartWidth    = 760
	chartMargin   = 10
	barsLeft      = 170
	longestBar    = 480
	barHeight     = 16
	barSpacing    = 20
	contestHeight = 72
)

const (
	plaitColour = "#1f6feb"
	rivalColour = "#9aa5b1"
)

// chart draws a pair of bars for each contest. Each pair has a linear scale of its own.
func (r *report) chart() []byte {
	const header = `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="white"/>
`
	svg := fmt.Appendf(nil, header, chartWidth, contestHeight*len(r.contests)+chartMargin)
	for i, c := range r.contests {
		top := i*contestHeight + barSpacing
		svg = fmt.Appendf(svg, `<text x="%d" y="%d" font-weight="bold">%s</text>`+"\n", chartMargin, top, c.measure)
		svg = c.appendBar(svg, top+chartMargin, "Plait", c.plait, plaitColour)
		svg = c.appendBar(svg, top+chartMargin+barSpacing, c.rival, c.other, rivalColour)
	}
	return append(svg, "</svg>\n"...)
}

func (c contest) appendBar(svg []byte, top int, name string, value float64, colour string) []byte {
	const gap, textDrop = 6, 13
	width := max(1, int(longestBar*value/max(c.plait, c.other)))
	svg = fmt.Appendf(svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`, barsLeft-gap, top+textDrop, name)
	svg = fmt.Appendf(svg, `<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/>`, barsLeft, top, width, barHeight, colour)
	return fmt.Appendf(svg, `<text x="%d" y="%d">%s %s</text>`+"\n", barsLeft+width+gap, top+textDrop, figure(value), c.unit)
}
