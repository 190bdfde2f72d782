// Package release tests the scripts that build a release. test/artifacts tests what they build.
package release

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// newCheckout makes a repository in "plait" with two commits and a copy of version.sh, and enters it.
const newCheckout = `git init -q plait
	cd plait
	mkdir -p deploy/release
	cp "$SCRIPT" deploy/release/
	commit() { git commit -q --allow-empty -m "${1:-A change}"; }
	git add .
	commit
	commit
`

// shell runs a script in a new directory, with none of the user's settings for git.
func shell(t *testing.T, script string) (string, error) {
	t.Helper()
	source, err := filepath.Abs("version.sh")
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command("bash", "-ec", script)
	cmd.Dir = t.TempDir()
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "SCRIPT=" + source, "GIT_CONFIG_NOSYSTEM=1",
		"GIT_AUTHOR_NAME=test", "GIT_AUTHOR_EMAIL=test@example.com",
		"GIT_COMMITTER_NAME=test", "GIT_COMMITTER_EMAIL=test@example.com",
	}
	out, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

func TestVersionComesFromGit(t *testing.T) {
	const shallow = `git clone -q --depth 1 "file://$PWD" ../shallow; cd ../shallow`
	cases := map[string]struct{ steps, want string }{
		"no tag":                  {"", "0.1.1-0.dev.2.gHEAD"},
		"on a tag":                {"git tag v1.2.9", "1.2.9"},
		"on an annotated tag":     {"git tag -a -m Release v1.2.9", "1.2.9"},
		"after a tag":             {"git tag v1.2.9; commit", "1.2.10-0.dev.1.gHEAD"},
		"after two tags":          {"git tag v1.9.0 HEAD~; git tag v1.10.0; commit", "1.10.1-0.dev.1.gHEAD"},
		"before a tag":            {"git tag v1.2.9; git checkout -q HEAD~", "0.1.1-0.dev.1.gHEAD"},
		"on a candidate":          {"git tag v2.0.0-rc.1", "2.0.0-rc.1"},
		"after a candidate":       {"git tag v2.0.0-rc.1; commit", "2.0.0-rc.1.dev.1.gHEAD"},
		"a candidate is released": {"git tag v2.0.0-rc.1; git tag v2.0.0", "2.0.0"},
		"tags of other kinds":     {"for t in v2 v1.2.3+x v01.2.3 v1.2.3-a-b 1.2.3; do git tag $t; done", "0.1.1-0.dev.2.gHEAD"},
		"a changed file":          {"git tag v1.2.9; echo >>deploy/release/version.sh", "1.2.10-0.dev.0.gHEAD.dirty"},
		"a new file":              {"touch new.go", "0.1.1-0.dev.2.gHEAD.dirty"},
		"shallow, on a tag":       {"git tag v1.2.9; " + shallow, "1.2.9"},
		"shallow, after a tag":    {"git tag v1.2.9; commit; " + shallow, "0.0.0-shallow.gHEAD"},
		"no repository":           {"rm -rf .git", "0.0.0-unknown"},
		"in another repository":   {"git tag v1.2.9; mv .git ..", "0.0.0-unknown"},
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			got, err := shell(t, newCheckout+c.steps+`
				version=$(deploy/release/version.sh)
				deploy/release/version.sh "$version"
				head=$(git rev-parse --short=7 HEAD 2>/dev/null || true)
				echo "${version/.g$head/.gHEAD}"`)
			if err != nil || got != c.want {
				t.Errorf("the version is %q, want %q; error: %v", got, c.want, err)
			}
		})
	}
}

func TestVersionsThatCannotBeReleased(t *testing.T) {
	for _, version := range []string{"", "dev", "v1.2.3", "1.2", "1.2.3+build", "1.2.3-rc-1", "1.2.3-rc.01", "1.2.3 4"} {
		out, err := shell(t, `"$SCRIPT" '`+version+`'`)
		if err == nil || !strings.Contains(out, "must be like 1.2.3") {
			t.Errorf("%q is not refused: %s", version, out)
		}
	}
}
