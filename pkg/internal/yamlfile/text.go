package yamlfile

import (
	"bytes"
	"encoding/json"
	"io"
	"regexp"
	"strings"
	"unicode"

	encoding "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"golang.org/x/text/unicode/norm"
)

// curlyQuotes are what word processors put in place of quotes. To the parser they are letters.
const curlyQuotes = "“”„‘’‚«»"

var (
	// fence is the line before or after code in Markdown. With a setting on it, it is no fence, and the parser refuses it.
	fence = regexp.MustCompile("^```+[a-zA-Z]* *$")
	// noContent begins the lines that say nothing: the version of YAML, and a comment in JSON.
	// A key in base64 may begin with two slashes, but has no space after them.
	noContent = []string{"%YAML ", "// "}
	// oddDashes begin a list item with a tab after the dash, or with what word processors make of a dash.
	oddDashes = []string{"-\t", "– ", "— ", "• ", "•\t"}
)

// plainText returns a file as the parser needs it, however it was saved or pasted. Every line keeps its number.
func plainText(data []byte, limit int) (string, error) {
	// A byte-order mark tells of UTF-16. Bytes that are no character become U+FFFD, which does no harm in a comment.
	data, _, err := transform.Bytes(encoding.BOMOverride(encoding.UTF8.NewDecoder()), data)
	if err != nil {
		return "", err
	}
	if json.Valid(data) {
		return unixLines(string(fromJSON(data))), nil
	}

	// This turns no-break spaces into spaces, and full-width letters into letters. One character can become many.
	var normal strings.Builder
	normal.Grow(len(data))
	if _, err := io.Copy(&normal, io.LimitReader(norm.NFKC.Reader(bytes.NewReader(data)), int64(limit)+1)); err != nil {
		return "", err
	}
	if normal.Len() > limit {
		return "", tooLarge(limit)
	}
	return plainLines(unixLines(dropInvisible(normal.String()))), nil
}

func unixLines(text string) string {
	text = strings.ReplaceAll(text, "\r\n", "\n")
	return strings.ReplaceAll(text, "\r", "\n")
}

// dropInvisible removes zero-width spaces, byte-order marks and their like.
func dropInvisible(text string) string {
	return strings.Map(func(r rune) rune {
		if r > unicode.MaxASCII && unicode.Is(unicode.Cf, r) {
			return -1
		}
		return r
	}, text)
}

// plainLines puts right how each line begins.
func plainLines(text string) string {
	tabsOnly := !isIndentedWithSpaces(text)
	var plain strings.Builder
	plain.Grow(len(text) + 1)
	for line := range strings.Lines(text) {
		indent, content := splitIndent(line)
		// YAML forbids tabs here. Beside lines with spaces, a line's meaning would hang on their width, so then they stay.
		if tabsOnly || isBlankOrComment(content) {
			indent = strings.ReplaceAll(indent, "\t", "  ")
		}
		plain.WriteString(indent)
		plain.WriteString(plainContent(content))
		plain.WriteByte('\n')
	}
	return plain.String()
}

// plainContent takes a line without its indentation and its end.
func plainContent(content string) string {
	if fence.MatchString(content) {
		return ""
	}
	for _, prefix := range noContent {
		if strings.HasPrefix(content, prefix) {
			return ""
		}
	}
	for _, dash := range oddDashes {
		if item, found := strings.CutPrefix(content, dash); found {
			return "- " + item
		}
	}
	return content
}

func isIndentedWithSpaces(text string) bool {
	for line := range strings.Lines(text) {
		indent, content := splitIndent(line)
		if strings.HasPrefix(indent, " ") && !isBlankOrComment(content) {
			return true
		}
	}
	return false
}

func splitIndent(line string) (indent, content string) {
	line = strings.TrimSuffix(line, "\n")
	content = strings.TrimLeft(line, " \t")
	return strings.TrimSuffix(line, content), content
}

func isBlankOrComment(content string) bool {
	return content == "" || content[0] == '#'
}

// Plain returns a text as Value.Text would: with its characters in their usual form, which an
// escape may have kept them from so far, and without spaces or curly quotes around it.
func Plain(text string) string {
	text = dropInvisible(norm.NFKC.String(text))
	return strings.Trim(text, " \t\n"+curlyQuotes)
}
