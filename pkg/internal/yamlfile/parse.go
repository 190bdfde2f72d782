// Package yamlfile reads the YAML or JSON files that users write, strictly and
// with line numbers in its errors, and follows them as they change.
package yamlfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

const byteOrderMark = "\ufeff"

// Parse reads one document. That of an empty file is absent.
func Parse(data []byte, limits Limits) (Value, error) {
	if err := limits.checkText(data); err != nil {
		return Value{}, err
	}
	data = bytes.TrimPrefix(data, []byte(byteOrderMark))
	if json.Valid(data) {
		data = fromJSON(data)
	}

	var root Value
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	for {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return root, nil
		}
		if err != nil {
			return Value{}, explain(err, data)
		}
		if err := limits.checkAliases(&document); err != nil {
			return Value{}, err
		}
		value := valueOf(document.Content[0])
		if value.Absent() {
			continue // an empty document, such as the one after a final "---"
		}
		if !root.Absent() {
			return Value{}, value.Errorf("a second document begins here; the file must hold one")
		}
		root = value
	}
}

// commonMistakes are what users paste or type, and the parser's errors do not name.
var commonMistakes = []struct {
	pattern     *regexp.Regexp
	description string
}{
	{regexp.MustCompile(`(?m)^ *\t`), "is indented with a tab"},
	{regexp.MustCompile("\u00a0"), "has a no-break space"},
	{regexp.MustCompile("(?m)^```"), "is a Markdown fence"},
}

// explain adds the common mistakes that a file has to the parser's error.
func explain(err error, data []byte) error {
	text := strings.TrimPrefix(err.Error(), "yaml: ")
	for _, mistake := range commonMistakes {
		match := mistake.pattern.FindIndex(data)
		if match == nil {
			continue
		}
		before := data[:match[0]]
		line := 1 + bytes.Count(before, []byte("\n"))
		text += fmt.Sprintf("; line %d %s", line, mistake.description)
	}
	return errors.New(text)
}
