package cli

import (
	"bufio"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

const (
	outputBufferSize = 64 << 10
	// maxColumnWidth is the length of the longest cell that still widens its column.
	maxColumnWidth = 60
	columnGap      = 2
	// progressWidth is enough for a progress message to overwrite the previous one.
	progressWidth = 70
)

// colour is the parameter of a terminal's SGR escape sequence.
type colour string

const (
	none   colour = ""
	bold   colour = "1"
	red    colour = "31"
	green  colour = "32"
	yellow colour = "33"
)

// printer writes lines of text, in colour if they go to a terminal. Flush reports any write that has failed.
type printer struct {
	*bufio.Writer
	coloured bool
}

func newPrinter(f *os.File) *printer {
	colourRefused := os.Getenv("NO_COLOR") != "" || os.Getenv("TERM") == "dumb"
	return &printer{
		Writer:   bufio.NewWriterSize(f, outputBufferSize),
		coloured: isTerminal(f) && !colourRefused,
	}
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// line formats and prints one line, with control characters escaped.
func (p *printer) line(c colour, format string, args ...any) {
	p.write(c, printable(fmt.Sprintf(format, args...)))
}

// write prints one line that is already printable.
func (p *printer) write(c colour, text string) {
	if p.coloured && c != none {
		text = "\x1b[" + string(c) + "m" + text + "\x1b[0m"
	}
	_, _ = p.WriteString(text)
	_ = p.WriteByte('\n')
}

// table prints rows in aligned columns, and escapes their cells in place. colours is nil, or has one for each row.
func (p *printer) table(indent string, rows [][]string, colours []colour) {
	for _, row := range rows {
		for i, cell := range row {
			row[i] = printable(cell)
		}
	}
	widths := columnWidths(rows)
	for i, row := range rows {
		c := none
		if colours != nil {
			c = colours[i]
		}
		p.write(c, alignRow(indent, row, widths))
	}
}

func columnWidths(rows [][]string) []int {
	var widths []int
	for _, row := range rows {
		for i, cell := range row {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			if width := utf8.RuneCountInString(cell); width <= maxColumnWidth {
				widths[i] = max(widths[i], width)
			}
		}
	}
	return widths
}

func alignRow(indent string, row []string, widths []int) string {
	var line strings.Builder
	line.WriteString(indent)
	for i, cell := range row {
		padding := max(widths[i]-utf8.RuneCountInString(cell), 0)
		line.WriteString(cell)
		line.WriteString(strings.Repeat(" ", padding+columnGap))
	}
	return strings.TrimRight(line.String(), " ")
}

// printable escapes the characters that a terminal would interpret. Names come from the cluster, and may hold any.
func printable(text string) string {
	if !strings.ContainsFunc(text, notPrintableASCII) {
		return text
	}
	var escaped strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			escaped.WriteRune(r)
		} else {
			escaped.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return escaped.String()
}

func notPrintableASCII(r rune) bool { return r < ' ' || r > '~' }

// progress shows how far a long command has come, if stderr is a terminal.
func progress(format string, args ...any) {
	if isTerminal(os.Stderr) {
		fmt.Fprintf(os.Stderr, "\r%-*s\r", progressWidth, printable(fmt.Sprintf(format, args...)))
	}
}

func clearProgress() { progress("") }

// notice prints a line on stderr, where it does not mix with a command's result.
func notice(format string, args ...any) {
	fmt.Fprintln(os.Stderr, printable(fmt.Sprintf(format, args...)))
}
