//go:build artifacts

package artifacts

import (
	"bytes"
	"debug/buildinfo"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

var (
	hostArchs         = []string{"amd64", "arm64"}
	hostPrograms      = []string{"plaitd", "plaitctl", "plait-cni"}
	plaitctlPlatforms = []string{"linux/amd64", "linux/arm64", "darwin/amd64", "darwin/arm64", "windows/amd64"}
)

// checkProgram checks the platform and the version of a program. One for another platform is only searched for the version.
func checkProgram(t *testing.T, path, platform string) {
	t.Helper()
	info, err := buildinfo.ReadFile(path)
	lab.Must(t, err)
	system, arch, _ := strings.Cut(platform, "/")
	lab.Must(t, lab.Holds(info.String(), "GOOS="+system+"\n", "GOARCH="+arch+"\n", "CGO_ENABLED=0\n"))

	if platform != "linux/amd64" {
		program, err := os.ReadFile(path)
		lab.Must(t, err)
		if !bytes.Contains(program, []byte(version)) {
			t.Errorf("%s for %s does not hold the version", path, platform)
		}
		return
	}
	// The plugin takes no flags, and tells of itself when it is given no verb.
	firstLine, _, _ := strings.Cut(run(t, "", `"$1" --version 2>&1`, path), "\n")
	_, got, _ := strings.Cut(firstLine, " version ")
	mustEqual(t, "the version of "+path, got, version)
}

func checkHostPrograms(t *testing.T, dir, arch string) {
	t.Helper()
	for _, name := range hostPrograms {
		checkProgram(t, filepath.Join(dir, name), "linux/"+arch)
	}
}

func TestChecksumsCoverEveryFile(t *testing.T) {
	dist := released(t, "")
	run(t, dist, "sha256sum --check --strict SHA256SUMS")
	listed := run(t, dist, "cut -c 67- SHA256SUMS | sort")
	mustEqual(t, "the list of checksums", listed, run(t, dist, "ls -A -I SHA256SUMS | sort"))
}

func TestArchivesHoldWhatAHostNeeds(t *testing.T) {
	for _, arch := range hostArchs {
		dir := t.TempDir()
		name := "plait-" + version + "-linux-" + arch
		archive := released(t, name+".tar.gz")
		mustEqual(t, "the files' owner", run(t, dir, `tar -xvvzf "$1" | cut -d' ' -f2 | uniq`, archive), "0/0")
		mustEqual(t, "the content of "+name, run(t, dir, `LC_ALL=C ls "$1" | xargs`, name),
			"LICENSE nodes.example.yaml plait-cni plait.service plaitctl plaitd settings.yaml")
		checkHostPrograms(t, filepath.Join(dir, name), arch)
	}
}

func TestDebianPackagesHaveTheVersion(t *testing.T) {
	for _, arch := range hostArchs {
		dir := t.TempDir()
		deb := released(t, "plait_VERSION_"+arch+".deb")
		mustEqual(t, "the package", run(t, dir, `dpkg-deb --show --showformat '${Architecture} ${Version}' "$1"`, deb),
			arch+" "+strings.Replace(version, "-", "~", 1))
		mustEqual(t, "the list of conffiles", run(t, dir, `dpkg-deb --info "$1" conffiles | sort | xargs`, deb),
			"/etc/default/plait /etc/plait/settings.yaml")
		run(t, dir, `dpkg-deb --extract "$1" .`, deb)
		checkHostPrograms(t, filepath.Join(dir, "usr/bin"), arch)
	}
}

func TestKrewInstallsPlaitctlOnEachPlatform(t *testing.T) {
	manifest := released(t, "krew.yaml")
	text := run(t, "", `cat "$1"`, manifest)
	lab.Must(t, lab.Holds(text, "\n  version: v"+version+"\n"))

	for _, platform := range plaitctlPlatforms {
		system, arch, _ := strings.Cut(platform, "/")
		archive := fmt.Sprintf("plaitctl-%s-%s-%s.tar.gz", version, system, arch)
		plugin := "kubectl-plait"
		if system == "windows" {
			archive = strings.Replace(archive, ".tar.gz", ".zip", 1)
			plugin += ".exe"
		}
		lab.Must(t, lab.Holds(text, "/"+archive+"\n"))

		// krew picks the platform's entry, and refuses an archive whose checksum differs. It wants an index to exist.
		dir := t.TempDir()
		run(t, dir, `git init --quiet index/default
			git -C index/default remote add origin "$PWD/index/default"
			KREW_ROOT=$PWD KREW_OS=$1 KREW_ARCH=$2 KREW_NO_UPGRADE_CHECK=1 krew install --manifest "$3" --archive "$4"
			test -s store/plait/*/LICENSE`, system, arch, manifest, released(t, archive))
		checkProgram(t, filepath.Join(dir, "bin", plugin), platform)
	}
}

// checkImage checks an image's archive, and returns the image's name.
func checkImage(t *testing.T, archive string) string {
	dir := t.TempDir()
	arch := strings.TrimSuffix(archive[strings.LastIndex(archive, "-")+1:], ".tar.gz")
	var images []struct {
		Config           string
		RepoTags, Layers []string
	}
	lab.Must(t, json.Unmarshal([]byte(run(t, dir, `tar -xzf "$1"; cat manifest.json`, archive)), &images))
	if len(images) != 1 || len(images[0].RepoTags) != 1 {
		t.Fatalf("%s should hold one image with one name: %+v", archive, images)
	}
	image := images[0]

	var config struct {
		Architecture string
		Config       struct{ Labels map[string]string }
	}
	lab.Must(t, json.Unmarshal([]byte(run(t, dir, `cat "$1"`, image.Config)), &config))
	mustEqual(t, "the image's architecture", config.Architecture, arch)
	mustEqual(t, "the image's label", config.Config.Labels["org.opencontainers.image.version"], version)

	run(t, dir, `mkdir root; for layer; do tar -xf "$layer" -C root --exclude 'dev/*'; done`, image.Layers...)
	checkHostPrograms(t, filepath.Join(dir, "root/usr/local/bin"), arch)
	return image.RepoTags[0]
}

var imageField = regexp.MustCompile(`(?m)^[ -]+image: "?([^"\n]*)`)

func TestChartAndManifestsNameTheReleasedImage(t *testing.T) {
	image := checkImage(t, released(t, "plait-image-VERSION-linux-amd64.tar.gz"))
	mustEqual(t, "the image's tag", image[strings.LastIndex(image, ":")+1:], version)
	others, err := filepath.Glob(released(t, "plait-image-VERSION-linux-arm64.tar.gz"))
	lab.Must(t, err)
	for _, archive := range others {
		mustEqual(t, "the image in "+archive, checkImage(t, archive), image)
	}

	chart := released(t, "plait-VERSION.tgz")
	mustEqual(t, "the chart's versions", run(t, "", `helm show chart "$1" | grep -E '^(appVersion|version):'`, chart),
		"appVersion: "+version+"\nversion: "+version)
	manifests := map[string]string{
		"the chart":      run(t, t.TempDir(), `helm template plait "$1" --kube-version 1.34.0`, chart),
		"plait.yaml":     run(t, "", `cat "$1"`, released(t, "plait.yaml")),
		"uninstall.yaml": run(t, "", `cat "$1"`, released(t, "uninstall.yaml")),
	}
	for name, text := range manifests {
		fields := imageField.FindAllStringSubmatch(text, -1)
		if len(fields) == 0 {
			t.Errorf("%s names no image", name)
		}
		for _, field := range fields {
			mustEqual(t, "an image in "+name, field[1], image)
		}
	}
}
