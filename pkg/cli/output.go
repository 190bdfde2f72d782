package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"sigs.k8s.io/yaml"
)

// format is the value of --output. The zero value is ordinary text.
type format string

const (
	formatJSON = "json"
	formatYAML = "yaml"
	formatWide = "wide"
)

var formatNames = []string{formatJSON, formatYAML, formatWide}

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "format" }

func (f *format) Set(text string) error {
	if !slices.Contains(formatNames, text) {
		return errors.New("it must be one of " + strings.Join(formatNames, ", "))
	}
	*f = format(text)
	return nil
}

// structured reports whether the output is for programs.
func (f format) structured() bool { return f == formatJSON || f == formatYAML }

// emit prints a result as JSON or YAML if --output asks for that. Otherwise it calls printText.
func (o *options) emit(result any, printText func()) error {
	if !o.format.structured() {
		printText()
		return nil
	}
	data, err := json.MarshalIndent(result, "", "  ")
	if err != nil {
		return err
	}
	data = append(escapeUnprintable(data), '\n')
	if o.format == formatYAML {
		data, err = yaml.JSONToYAML(data)
		if err != nil {
			return err
		}
		// The conversion has decoded the escapes.
		data = escapeUnprintable(data)
	}
	// Flush reports a failed write.
	_, _ = o.out.Write(data)
	return nil
}

// escapeUnprintable writes the control characters that the encoders let through as \uXXXX, which JSON and YAML both read.
func escapeUnprintable(data []byte) []byte {
	const maxEscapable = 0xffff // four hexadecimal digits
	out := make([]byte, 0, len(data)+1)
	for _, r := range string(data) {
		harmless := r == '\n' || unicode.IsPrint(r)
		if harmless || r > maxEscapable {
			out = utf8.AppendRune(out, r)
		} else {
			out = fmt.Appendf(out, `\u%04x`, r)
		}
	}
	return out
}
