//go:build artifacts

package artifacts

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

var shellBlock = regexp.MustCompile("(?s)```sh\n(.*?)```")

// manual returns the blocks of commands under a heading of docs/hosts.md. The caller says how many it knows how to run.
func manual(t *testing.T, heading string, count int) []string {
	t.Helper()
	page, err := os.ReadFile(inCheckout(t, "docs/hosts.md"))
	lab.Must(t, err)
	_, rest, _ := strings.Cut(string(page), "# "+heading+"\n")
	section, _, _ := strings.Cut(rest, "\n##")
	var blocks []string
	for _, match := range shellBlock.FindAllStringSubmatch(section, -1) {
		blocks = append(blocks, match[1])
	}
	if len(blocks) != count {
		t.Fatalf("docs/hosts.md has %d blocks of commands under %q, and the test expects %d", len(blocks), heading, count)
	}
	return blocks
}
