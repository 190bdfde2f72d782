package cli

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
	"sigs.k8s.io/yaml"
)

type format string

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "format" }

func (f *format) Set(text string) error {
	if !slices.Contains([]string{"json", "yaml", "wide"}, text) {
		return errors.New("it must be one of json, yaml, wide")
	}
	*f = format(text)
	return nil
}

func (f format) structured() bool { return f == "json" || f == "yaml" }

// emit prints a result as JSON or YAML, or else calls text to put it into words.
func emit[T any](o *options, result T, text func()) error {
	if !o.format.structured() {
		text()
		return nil
	}
	data, err := json.MarshalIndent(result, "", "  ")
	if data = append(escape(data), '\n'); err == nil && o.format == "yaml" {
		data, err = yaml.JSONToYAML(data)
	}
	_, _ = o.out.Write(escape(data))
	return err
}

// escape rewrites the control characters that JSON and YAML let through, in a way that both read.
func escape(data []byte) []byte {
	out := make([]byte, 0, len(data)+1)
	for _, r := range string(data) {
		if r != '\n' && !unicode.IsPrint(r) && r <= 0xffff {
			out = fmt.Appendf(out, `\u%04x`, r)
		} else {
			out = utf8.AppendRune(out, r)
		}
	}
	return out
}

// plain writes out the characters that a terminal would obey.
func plain(text string) string {
	if !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		return text
	}
	var b strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

type colour string

const (
	none   colour = ""
	bold   colour = "1"
	red    colour = "31"
	green  colour = "32"
	yellow colour = "33"
)

// printer writes lines that hold nothing but text, in colour if on a terminal.
type printer struct {
	*bufio.Writer
	coloured bool
}

func newPrinter(f *os.File) *printer {
	return &printer{bufio.NewWriterSize(f, 64<<10), term.IsTerminal(int(f.Fd())) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

func (p *printer) line(c colour, format string, args ...any) {
	p.write(c, plain(fmt.Sprintf(format, args...)))
}

func (p *printer) write(c colour, text string) {
	if p.coloured && c != none {
		text = "\x1b[" + string(c) + "m" + text + "\x1b[0m"
	}
	_, _ = p.WriteString(text)
	_ = p.WriteByte('\n')
}

// table aligns rows. A cell of over 60 characters does not widen its column.
func (p *printer) table(indent string, rows [][]string, paint func(row int) colour) {
	var widths []int
	for _, row := range rows {
		for i := range row {
			if row[i] = plain(row[i]); i == len(widths) {
				widths = append(widths, 0)
			}
			if width := utf8.RuneCountInString(row[i]); width <= 60 {
				widths[i] = max(widths[i], width)
			}
		}
	}
	var line []byte
	for r, row := range rows {
		line = append(line[:0], indent...)
		for i, cell := range row {
			line = append(line, cell...)
			for range max(widths[i]-utf8.RuneCountInString(cell), 0) + 2 {
				line = append(line, ' ')
			}
		}
		c := none
		if paint != nil {
			c = paint(r)
		}
		p.write(c, strings.TrimRight(string(line), " "))
	}
}

// progress shows how far long work is, on a terminal alone. An empty text clears it.
func progress(format string, args ...any) {
	if term.IsTerminal(int(os.Stderr.Fd())) {
		fmt.Fprintf(os.Stderr, "\r%-70s\r", plain(fmt.Sprintf(format, args...)))
	}
}

func join[T any](items []T) string {
	parts := make([]string, len(items))
	for i, item := range items {
		parts[i] = fmt.Sprint(item)
	}
	return strings.Join(parts, ",")
}
