package yamlfile

import (
	"regexp"
	"sort"
	"strings"
)

// commonMistakes are what users paste or type, and the parser's errors do not name.
var commonMistakes = []struct {
	pattern *regexp.Regexp
	problem string
	hint    string
}{
	{
		regexp.MustCompile(`\x00`),
		"the line has a NUL byte",
		"save the file as UTF-8; UTF-16 is read only if it has a byte-order mark",
	},
	{
		regexp.MustCompile(`[^\P{Cc}\t\n]`),
		"the line has a control character",
		"remove it; it may be a colour code that was copied from a terminal",
	},
	{
		regexp.MustCompile(`^ *\t[ \t]*[^ \t\n#]`),
		"the line is indented with a tab, and others with spaces",
		"use spaces alone, since the width of a tab is unknown",
	},
	{
		regexp.MustCompile(`^[^#]*\s//`),
		"the line ends in a comment that begins with //",
		"begin it with #",
	},
	{
		regexp.MustCompile(`^ *-[A-Za-z]`),
		"the dash is not followed by a space",
		"put one there",
	},
	{
		regexp.MustCompile(`^[ -]*[A-Za-z]\w*( *=|:[^\s:]+\s*$)`),
		"the key is not followed by a colon and a space",
		"write key: value",
	},
	{
		regexp.MustCompile(`^[^#]*(["'].*[` + curlyQuotes + `]|[` + curlyQuotes + `].*["'])`),
		"the line has both straight and curly quotes",
		`use straight ones: "`,
	},
}

// parserPrefix is what the parser puts before its description of an error.
var parserPrefix = regexp.MustCompile(`^yaml: (line \d+: )?`)

// syntaxFaults explains why the parser has refused a text.
func syntaxFaults(text string, err error) Faults {
	failing := failingLine(text, err)
	// The parser may notice a mistake only in the next line.
	for _, suspect := range []int{failing, failing - 1} {
		if faults := mistakesLike(text, suspect); len(faults) > 0 {
			return faults
		}
	}
	return Faults{{
		Line:    failing,
		Problem: "this is not valid YAML: " + parserPrefix.ReplaceAllString(err.Error(), ""),
		Hint:    "look at the indentation, quotes, brackets and commas here; the rest of the file is not checked",
	}}
}

// failingLine returns the first line at which the parser fails in this way. The parser
// itself names the line where the surrounding block begins, or the one before that, or none.
func failingLine(text string, err error) int {
	return lineAt(text, sort.Search(len(text), failsAlike(text, err)))
}

// failsAlike returns a function that reports whether the text, up to the end of the line at an offset, gives the same error.
func failsAlike(text string, err error) func(offset int) bool {
	resultByEnd := map[int]bool{}
	return func(offset int) bool {
		rest, _, _ := strings.Cut(text[offset:], "\n")
		end := offset + len(rest)
		alike, known := resultByEnd[end]
		if !known {
			_, partErr := decode(text[:end])
			alike = partErr != nil && partErr.Error() == err.Error()
			resultByEnd[end] = alike
		}
		return alike
	}
}

func lineAt(text string, offset int) int {
	return 1 + strings.Count(text[:offset], "\n")
}

// mistakesLike returns a fault for each line that has the same common mistake as one line, if that has any.
func mistakesLike(text string, suspect int) Faults {
	const most = 1000 // a file in an unknown encoding has one in each line
	for _, mistake := range commonMistakes {
		if !mistake.pattern.MatchString(lineOf(text, suspect)) {
			continue
		}
		var faults Faults
		number := 0
		for line := range strings.Lines(text) {
			number++
			if len(faults) < most && mistake.pattern.MatchString(line) {
				faults = append(faults, Fault{Line: number, Problem: mistake.problem, Hint: mistake.hint})
			}
		}
		return faults
	}
	return nil
}

// lineOf returns "" if there is no line with the number.
func lineOf(text string, number int) string {
	for line := range strings.Lines(text) {
		number--
		if number == 0 {
			return line
		}
	}
	return ""
}
