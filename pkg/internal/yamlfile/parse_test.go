package yamlfile

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"
	"unicode/utf8"
)

var testFormat = Format{Limits: Limits{Size: MaxSize, Values: MaxSize}, ConfigMapKey: "test.yaml"}

// readSample returns each value of a file with its line, and the faults.
func readSample(data string) (string, Faults) {
	document := Parse([]byte(data), testFormat)
	var read []string
	fields, _ := document.Root.Fields("the file", "name", "ranges")
	for _, field := range fields {
		words, _ := field.Words(field.Key)
		for _, word := range words {
			read = append(read, fmt.Sprintf("%d:%s=%s", word.Line(), field.Key, word.Text))
		}
	}
	return strings.Join(read, " "), document.Faults()
}

func inUTF16(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func inConfigMap(text string) string {
	indented := "    " + strings.ReplaceAll(text, "\n", "\n    ")
	return "apiVersion: v1\nkind: ConfigMap\ndata:\n  test.yaml: |\n" + indented + "\nmetadata: {name: plait}\n"
}

const sample = "name: east\nranges:\n  - 10.0.0.0/8\n  - \"fd00::/48\"\n"

// sampleFrom is what readSample gives for the sample, if that begins in some line.
func sampleFrom(line int) string {
	return fmt.Sprintf("%d:name=east %d:ranges=10.0.0.0/8 %d:ranges=fd00::/48", line, line+2, line+3)
}

func TestFilesAsPeopleSaveThemReadLikeCleanOnes(t *testing.T) {
	with := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(sample) }
	const asJSON = "{\"name\": \"east\",\n\t\"ranges\": [\n\t\t\"10.0.0.0\\/8\",\n\t\t\" fd00::/48 \"]}"
	for _, c := range []struct {
		name, text string
		firstLine  int
	}{
		{"clean", sample, 1},
		{"byte-order mark", "\ufeff" + sample, 1},
		{"two files joined, each with that mark", "\ufeff" + with("ranges", "\ufeffranges"), 1},
		{"CRLF", with("\n", "\r\n"), 1},
		{"CR", with("\n", "\r"), 1},
		{"UTF-16 from Windows", inUTF16(binary.LittleEndian, "\ufeff"+with("\n", "\r\n")), 1},
		{"UTF-16, big-endian", inUTF16(binary.BigEndian, "\ufeff"+sample), 1},
		{"JSON", asJSON, 1},
		{"JSON in UTF-16", inUTF16(binary.LittleEndian, "\ufeff"+asJSON), 1},
		{"JSON with a comment", "// by hand\n" + strings.ReplaceAll(asJSON, `\/`, "/"), 2},
		{"Latin-1 in a comment", "# caf\xe9\n" + sample, 2},
		{"indented with tabs", with("  ", "\t"), 1},
		{"tabs after dashes and colons", with("- ", "-\t", ": ", ":\t"), 1},
		{"tabs before a comment, and alone", "\t# note\n\t\n" + sample, 3},
		{"trailing spaces and tabs", with("\n", " \t \n"), 1},
		{"no-break spaces", with(" ", "\u00a0"), 1},
		{"zero-width spaces", with("east", "ea\u200bst"), 1},
		{"curly quotes", with(`"fd00::/48"`, "“fd00::/48”", "east", "‘east’", "name", "“name”"), 1},
		{"long dashes", with("- ", "– "), 1},
		{"full-width letters", with("east", "ｅａｓｔ", "name: ", "name： "), 1},
		{"keys in upper case", with("name", "NAME", "ranges", "Ranges"), 1},
		{"document markers", "%YAML 1.2\n---\n" + sample + "...\n---\n", 3},
		{"Markdown fence", "```yaml\n" + sample + "```\n", 2},
		{"ConfigMap", inConfigMap(sample), 5},
		{"ConfigMap in a ConfigMap", inConfigMap(inConfigMap(sample)), 9},
		{"whole manifest", "apiVersion: v1\nkind: ServiceAccount\n---\n" + inConfigMap(sample), 8},
	} {
		if got, faults := readSample(c.text); got != sampleFrom(c.firstLine) || len(faults) > 0 {
			t.Errorf("%s: read %q in place of %q: %v", c.name, got, sampleFrom(c.firstLine), faults.Err())
		}
	}
}

func TestValueThatBeginsWithSlashesIsNoComment(t *testing.T) {
	if got, faults := readSample("name:\n  //8A"); got != "2:name=//8A" || len(faults) > 0 {
		t.Errorf("read %q: %v", got, faults.Err())
	}
}

func TestWhatCannotBeReadIsNamedAtItsLine(t *testing.T) {
	for text, want := range map[string]string{
		"ranges:\n  - a\n\t- b\n\t- c":              "line 3: the line is indented with a tab, and others with spaces",
		"name: \"east”\nranges: a":                  "line 1: the line has both straight and curly quotes",
		"name:east\nranges: a":                      "line 1: the key is not followed by a colon and a space",
		"-name: a\n ranges: b":                      "line 1: the dash is not followed by a space",
		"name: a\n\x1b[1mranges: b":                 "line 2: the line has a control character",
		inUTF16(binary.LittleEndian, sample):        "line 1: the line has a NUL byte; save the file as UTF-8",
		"ranges: a\nname: \x93east\x94":             "line 2: an item of name has bytes that are not UTF-8",
		"name: a\nranges:\n  - b\n  - c\n - d\n#":   "line 5: this is not valid YAML",
		"name: a\nranges: 'b\n#\n#":                 "line 2: this is not valid YAML",
		"name: a\nranges: *b\n#":                    "line 2: this is not valid YAML: unknown anchor",
		"name: a\nNAME: b":                          `line 2: key "name" appears twice; keep this one or that in line 1`,
		"name: a\n---\nname: b":                     "line 3: a second document",
		"settings:\n  name: a":                      "line 1: unknown key \"settings\" in the file; remove this key",
		inConfigMap("name: a\nrnages: b"):           `line 6: unknown key "rnages" in the file; the nearest is "ranges"`,
		inConfigMap("name: a\n  ranges: b"):         "line 6: this is not valid YAML",
		"apiVersion: v1\nkind: ConfigMap\ndata: {}": "line 1: this is a Kubernetes manifest, and no ConfigMap",

		inConfigMap("name: a") + "---\n" + inConfigMap("name: b"):                    "line 11: a second ConfigMap",
		"apiVersion: v1\nkind: ConfigMap\ndata:\n  test.yaml: \"name: a\\nx: b\\n\"": `line 4: unknown key "x"`,
	} {
		if _, faults := readSample(text); len(faults) == 0 || !strings.HasPrefix(faults[0].Error(), want) {
			t.Errorf("%q gives %v, want %s", text, faults.Err(), want)
		}
	}
}

func TestTextThatGrowsWhenItIsCleanedIsHeldToTheLimit(t *testing.T) {
	const limit = 1 << 20
	ligatures := strings.Repeat("\ufdfa", limit/4) // each stands for 18 letters
	faults := Parse([]byte(ligatures), Format{Limits: Limits{Size: limit, Values: limit}}).Faults()
	if len(faults) != 1 || !strings.Contains(faults[0].Problem, "larger than the limit") {
		t.Errorf("it gives %v", faults.Err())
	}
}

// The seeds are what JSON allows and YAML does not.
func FuzzJSONReadsAsJSONDoes(f *testing.F) {
	for _, seed := range []string{
		"[\t\"a\",\r\n\t\"\"]",
		`["\/", "\\/", "\"\\"]`,
		`["\ud83d\ude00", "\u0000"]`,
		"[\"\u009b\x7f\u0085 \u2028\ufffe\"]",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		document := Parse(data, testFormat)
		var texts []string
		if json.Unmarshal(data, &texts) != nil || strings.ContainsRune(strings.Join(texts, ""), utf8.RuneError) {
			return
		}
		words, _ := document.Root.Words("the file")
		same := slices.EqualFunc(words, texts, func(word Word, text string) bool { return word.Text == Plain(text) })
		if err := document.Faults().Err(); err != nil || !same {
			t.Fatalf("read %v in place of %q: %v", words, texts, err)
		}
	})
}

func FuzzEachFaultHasAHint(f *testing.F) {
	for _, seed := range []string{sample, inConfigMap(sample), "a:\n  b\n\tc", "\xff\xfea\x00", "<<: [{name: a}, b]"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		_, faults := readSample(text)
		for _, fault := range faults {
			if fault.Problem == "" || fault.Hint == "" || fault.Line < 0 || fault.Line > len(text)+1 {
				t.Fatalf("a fault is incomplete: %+v", fault)
			}
		}
	})
}
