//go:build artifacts

// Package artifacts tests what "make release" has built, the way a user gets it. run.sh prepares for it.
package artifacts

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// version is that of the release.
var version = os.Getenv("VERSION")

func TestMain(m *testing.M) { os.Exit(lab.Main(lab.NoPrograms, m.Run)) }

// inCheckout returns the absolute form of a path in the repository.
func inCheckout(t *testing.T, path string) string {
	t.Helper()
	absolute, err := filepath.Abs(filepath.Join("../..", path))
	lab.Must(t, err)
	return absolute
}

// released returns the path of a file in dist. The word VERSION in its name stands for the version.
func released(t *testing.T, name string) string {
	t.Helper()
	return inCheckout(t, "dist/"+strings.ReplaceAll(name, "VERSION", version))
}

// run returns the output of a script that must succeed. The script gets args as $1 and so on.
func run(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	cmd := exec.Command("bash", append([]string{"-euo", "pipefail", "-c", script, "bash"}, args...)...)
	cmd.Dir = dir
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", script, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

func mustEqual(t *testing.T, what, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("%s is\n%s\nand should be\n%s", what, got, want)
	}
}
