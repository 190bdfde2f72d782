package vswitchd

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
)

func linesOf(reply string) (lines []string, err error) {
	err = readLines(strings.NewReader(reply), func(line string) { lines = append(lines, line) })
	return lines, err
}

func TestOutputIsReadLineByLine(t *testing.T) {
	for reply, want := range map[string][]string{
		`{"id":0,"result":"one\ntwo\n","error":null}`: {"one", "two"},
		`{"error":null,"result":"a\"b\\n\nend"}`:      {`a\"b\\n`, "end"},
		`{"result":""}`:                               nil,
	} {
		if lines, err := linesOf(reply); err != nil || !slices.Equal(lines, want) {
			t.Errorf("%s reads as %q: %v", reply, lines, err)
		}
	}
}

func TestReplyWithoutAWholeOutputIsAnError(t *testing.T) {
	for reply, want := range map[string]string{
		`{"result":null,"error":"no {such} \"result\":\"\n"}`: `no {such} "result":"`,
		`{"id":0}`:           "no output",
		`{"result":"one\ntw`: "EOF",
		`{"result":"` + strings.Repeat("x", maxPiece) + `"}`: "too long",
	} {
		if _, err := linesOf(reply); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60s gives %v", reply, err)
		}
	}
}

// Package json is the judge of where lines end.
func FuzzOutputLines(f *testing.F) {
	f.Add("one\n\"two\\n\"\n")
	f.Add(`{"result":"one\ntwo"}`)
	f.Fuzz(func(t *testing.T, output string) {
		_, _ = linesOf(output)
		encoded, _ := json.Marshal(reply{Result: output + "\n"})
		lines, err := linesOf(string(encoded))
		if len(encoded) < maxPiece && (err != nil || len(lines) != 1+strings.Count(output, "\n")) {
			t.Errorf("%s reads as %q: %v", encoded, lines, err)
		}
	})
}
