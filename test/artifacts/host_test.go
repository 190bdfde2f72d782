//go:build artifacts

package artifacts

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// scriptTimeout leaves room for a build with an empty cache.
const scriptTimeout = 15 * time.Minute

// host is a container with Debian and systemd, in the network namespace of a node of the lab. It does not see the checkout.
// The node shares its /run and its CNI directories, so the lab's pods use the plugin and the agent that the host has installed.
type host struct {
	*lab.Node
	t      *testing.T
	root   string
	cgroup string
	// container is the parent of systemd.
	container *lab.Process
}

// newHosts boots the two hosts of docs/hosts.md. Each has the given files in root's home directory.
func newHosts(t *testing.T, files ...string) (east, west *host) {
	l := lab.New(t, lab.Spec{})
	return newHost(t, l, "east", files), newHost(t, l, "west", files)
}

func newHost(t *testing.T, l *lab.Lab, name string, files []string) *host {
	dir := lab.DiskDir(t)
	h := &host{Node: l.AddBareNode(name), t: t, root: filepath.Join(dir, "root"), cgroup: newCgroup(t)}
	h.Address()
	h.prepare(`cd "$1"
		mkdir root upper work
		mount -t overlay -o "lowerdir=$2,upperdir=upper,workdir=work" overlay root
		mount --bind /run root/run
		ln -s "$1/root/etc/cni" /etc/cni
		ln -s "$1/root/opt/cni" /opt/cni
		echo "$3" >root/etc/hostname
		echo "127.0.0.1 localhost $3" >root/etc/hosts
		# A container cannot load modules, and the service of Open vSwitch would give up over that.
		ln -s /usr/bin/true root/usr/local/sbin/modprobe`, dir, os.Getenv("PLAIT_HOST_ROOT"), name)
	// A host that builds from source has no way out, so it gets this machine's Go and its caches.
	h.prepare(`share() { mkdir -p "$3"; mount --bind -o "$2" "$(go env "$1")" "$3"; }
		share GOROOT ro "$1/usr/local/go"
		share GOMODCACHE ro "$1/root/go/pkg/mod"
		share GOCACHE rw "$1/root/.cache/go-build"`, h.root)
	for _, file := range files {
		h.prepare(`cp -R "$1" "$2/root/"`, file, h.root)
	}
	h.boot()
	t.Cleanup(func() {
		if t.Failed() {
			journal, _ := h.try("journalctl --no-pager --lines 40")
			t.Logf("the journal of %s ends:\n%s", name, journal)
		}
	})
	return h
}

// newCgroup makes a control group below our own, for a systemd to manage.
// A node has a /sys of its own, so the path leads through the root of the lab's first process.
func newCgroup(t *testing.T) string {
	group := run(t, "", `mount=$(findmnt --first-only --noheadings --types cgroup2 --output TARGET)
		mktemp -d "/proc/1/root$mount$(sed -n 's/^0:://p' /proc/self/cgroup)/plait-host-XXXXXX"`)
	t.Cleanup(func() {
		lab.Eventually(t, "the container's processes have ended", func() error {
			return exec.Command("find", group, "-depth", "-type", "d", "-delete").Run()
		})
	})
	return group
}

// prepare runs a script on the node, outside the container.
func (h *host) prepare(script string, args ...string) {
	h.t.Helper()
	_, err := h.Try("sh", append([]string{"-ec", script, "sh"}, args...)...)
	lab.Must(h.t, err)
}

func (h *host) boot() {
	h.container = h.Start(inCheckout(h.t, "test/artifacts/boot.sh"), h.root, h.cgroup, h.Name)
	lab.Eventually(h.t, h.Name+" has booted", func() error {
		lab.Must(h.t, h.container.Running())
		_, err := h.try("systemctl is-active multi-user.target")
		return err
	})
}

// reboot ends all that runs, and empties /run. What is in the kernel's network namespace stays.
func (h *host) reboot() {
	_, _ = h.try("systemctl exit") // this may end the script itself
	lab.Eventually(h.t, h.Name+" has shut down", func() error {
		return lab.Expect(h.container.Running() != nil, "it is running")
	})
	h.prepare(`find /run -mindepth 1 -delete; find "$1" -mindepth 1 -depth -type d -delete`, h.cgroup)
	h.boot()
}

// try runs a script in the container, as root and in root's home directory, and returns all that it prints.
func (h *host) try(script string) (string, error) {
	children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", h.container.PID()))
	if err != nil {
		return "", err
	}
	systemd := strings.TrimSpace(string(children))
	// Until it runs systemd, the container's first process may still see this machine's files.
	if name, _ := os.ReadFile("/proc/" + systemd + "/comm"); string(name) != "systemd\n" {
		return "", errors.New("systemd is not running")
	}

	ctx, cancel := context.WithTimeout(context.Background(), scriptTimeout)
	defer cancel()
	// These are the variables that docs/hosts.md has its reader set.
	setUp := fmt.Sprintf("cd; VERSION=%s; REPOSITORY=file:///root/plait.git; ", version)
	cmd := exec.CommandContext(ctx, "nsenter", "--all", "--target", systemd, "/bin/bash", "-euo", "pipefail", "-c", setUp+script)
	cmd.Env = []string{
		"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/usr/local/go/bin", "HOME=/root",
		"DEBIAN_FRONTEND=noninteractive",
	}
	cmd.WaitDelay = lab.Patience()
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %s: %w\n%s", h.Name, script, err, out)
	}
	return strings.TrimSpace(string(out)), err
}

// run runs a script that must succeed, with output that holds all of parts.
func (h *host) run(script string, parts ...string) string {
	h.t.Helper()
	out, err := h.try(script)
	lab.Must(h.t, err)
	lab.Must(h.t, lab.Holds(out, parts...))
	return out
}

// property returns what systemd says of the agent's service.
func (h *host) property(name string) string {
	h.t.Helper()
	return h.run("systemctl show plait --value --property " + name)
}

// waitReady waits until the agent is ready, and knows its peer.
func (h *host) waitReady() (status api.Status) {
	h.t.Helper()
	lab.Eventually(h.t, "the agent on "+h.Name+" is ready", func() (err error) {
		status, err = h.Client.Status(lab.Context(h.t))
		return errors.Join(err, lab.Expect(status.Ready && status.Peers == 1, "%d peers; %s", status.Peers, status.Reason))
	})
	return status
}
