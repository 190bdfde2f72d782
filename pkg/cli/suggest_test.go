package cli

import (
	"bufio"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/plait-net/plait/pkg/internal/suggest"
)

func TestNoNameBreaksOutOfASuggestionsComments(t *testing.T) {
	for _, lineBreak := range []string{"\n", "\r", "\u0085", "\u2028", "\u2029"} {
		var out strings.Builder
		s := suggester{options: &options{out: &printer{Writer: bufio.NewWriter(&out)}}}
		note := suggest.Note{Heading: "Dropped", Cases: []string{"Pod x" + lineBreak + "kind: Secret"}}
		s.printHeader("shop", time.Now(), time.Now(), suggest.Suggestion{Missed: []suggest.Note{note}})
		_ = s.out.Flush()

		var content any
		err := yaml.Unmarshal([]byte(out.String()), &content)
		if err != nil || content != nil || !strings.Contains(out.String(), "kind: Secret") {
			t.Errorf("YAML reads %v, with the error %v, from:\n%s", content, err, &out)
		}
	}
}
