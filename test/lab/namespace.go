package lab

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Host is a network namespace: a node, a pod, or the underlay. A node has a mount namespace too.
type Host struct {
	Name string
	// Addresses are those that it is reached by, IPv4 first.
	Addresses []netip.Addr

	t         T
	net, mnt  *os.File
	directory *directory

	mu      sync.Mutex
	sockets []interface{ Close() error }
}

// onThread calls f on a thread that ends with it.
func onThread(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		result <- f()
	}()
	return <-result
}

// newHost makes the namespaces. mounts, if given, furnishes a mount namespace.
func (l *Lab) newHost(name string, mounts func() error) (*Host, error) {
	if os.Getenv(envInside) == "" {
		return nil, errors.New("the lab runs only under lab.Main")
	}
	h := &Host{Name: name, t: l.t, directory: &l.directory}
	l.t.Cleanup(h.Destroy)
	return h, onThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		if h.net, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			return err
		}
		if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}); err != nil || mounts == nil {
			return err
		}
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return err
		}
		if h.mnt, err = os.Open("/proc/thread-self/ns/mnt"); err != nil {
			return err
		}
		return mounts()
	})
}

// Destroy lets go of the namespaces, which the kernel then takes apart in its own time.
func (h *Host) Destroy() {
	h.directory.removeServer(h)
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, socket := range h.sockets {
		_ = socket.Close()
	}
	_, _ = h.net.Close(), h.mnt.Close()
}

func (h *Host) own(socket interface{ Close() error }) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sockets = append(h.sockets, socket)
}

// Path returns the path of the network namespace.
func (h *Host) Path() string { return fmt.Sprintf("/proc/1/fd/%d", h.net.Fd()) }

// Do calls f inside the namespaces. The sockets and processes that f makes stay there.
func (h *Host) Do(f func() error) error {
	return onThread(func() error {
		err := unix.Setns(int(h.net.Fd()), unix.CLONE_NEWNET)
		if err == nil && h.mnt != nil {
			err = errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(h.mnt.Fd()), unix.CLONE_NEWNS))
		}
		if err != nil {
			return fmt.Errorf("enter %s: %w", h.Name, err)
		}
		return f()
	})
}

// Try runs a program, and returns its output.
func (h *Host) Try(program string, args ...string) (string, error) {
	return h.Feed("", program, args...)
}

// Feed runs a program with the given input.
func (h *Host) Feed(input, program string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.Command(program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &stdout, &stderr
	cmd.WaitDelay = Patience() // for children that hold its output open
	err := h.Do(cmd.Start)
	if err == nil {
		defer time.AfterFunc(2*Patience(), func() { _ = cmd.Process.Kill() }).Stop()
		err = cmd.Wait()
	}
	if err != nil {
		err = fmt.Errorf("%s: %s: %w%s: %s", h.Name, cmd, err, hint(err), &stderr)
	}
	return stdout.String(), err
}

func hint(err error) string {
	if errors.Is(err, exec.ErrNotFound) {
		return ` ("make tools" installs what the lab needs)`
	}
	return ""
}

// Run runs a shell script that must succeed, and returns its output.
func (h *Host) Run(format string, args ...any) string {
	h.t.Helper()
	out, err := h.Try("sh", "-ec", fmt.Sprintf(format, args...))
	if err != nil {
		h.t.Fatalf("%v%s", err, out)
	}
	return strings.TrimSpace(out)
}

// ReadFile returns a file's content.
func (h *Host) ReadFile(path string) (text string, err error) {
	err = h.Do(func() error {
		b, err := os.ReadFile(path)
		text = string(b)
		return err
	})
	return text, err
}

// WriteFile replaces a file in one step.
func (h *Host) WriteFile(path, text string) {
	h.t.Helper()
	Must(h.t, h.Do(func() error { return replaceFile(path, text) }))
}

func replaceFile(path, text string) error {
	dir := path[:strings.LastIndex(path, "/")]
	draft := path + ".new"
	return errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(draft, []byte(text), 0o644), os.Rename(draft, path))
}

// finishChecksums turns off the offloads that the userspace datapath cannot handle.
func (h *Host) finishChecksums(link string) error {
	return h.Do(func() error {
		tool, err := ethtool.NewEthtool()
		if err != nil {
			return err
		}
		defer tool.Close()
		return tool.Change(link, map[string]bool{"tx-checksum-ip-generic": false})
	})
}
