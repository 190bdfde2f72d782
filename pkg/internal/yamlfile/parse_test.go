package yamlfile

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
)

var testLimits = Limits{Size: MaxSize, Values: MaxSize}

// The seeds are what JSON allows and YAML does not.
func FuzzJSONReadsAsJSONDoes(f *testing.F) {
	for _, seed := range []string{
		"[\t\"a\",\r\n\t\"\"]",
		`["\/", "\\/", "\"\\"]`,
		`["\ud83d\ude00", "\ud83d", "\u0000"]`,
		"[\"\u009b\x7f\u0085 \u2028\ufffe\"]",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		root, err := Parse(data, testLimits)
		var want []string
		if json.Unmarshal(data, &want) != nil {
			return
		}
		if err != nil {
			t.Fatal(err)
		}
		if got, err := root.Texts("the file"); err != nil || !slices.Equal(got, want) {
			t.Fatalf("read %q in place of %q: %v", got, want, err)
		}
	})
}

func TestSyntaxErrorNamesWhatIsHardToSee(t *testing.T) {
	for text, want := range map[string]string{
		"a:\n\t- b":          "line 2 is indented with a tab",
		"a:\u00a0b\nc: d":    "line 1 has a no-break space",
		"```yaml\na: b\n```": "line 1 is a Markdown fence",
	} {
		if _, err := Parse([]byte(text), testLimits); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v", text, err)
		}
	}
}
