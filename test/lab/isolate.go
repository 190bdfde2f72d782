// Package lab builds clusters out of namespaces: nodes with a real Open vSwitch
// each, a real API server, Plait's own programs, and pods attached through libcni.
// All of it runs in network, mount and process namespaces of its own, so no packet
// can leave and nothing outlives the run.
package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// The environment.
const (
	// envBin names a directory with Plait's programs, which are otherwise built.
	envBin = "PLAIT_LAB_BIN"
	// envDatapath is "system" to make a kernel without the module a failure, or "netdev" to ignore the module.
	envDatapath = "PLAIT_LAB_DATAPATH"
	// envSlow is set on an emulated processor.
	envSlow = "PLAIT_LAB_SLOW"
	// envWork is the scratch directory, and envInside is set within the namespaces.
	envWork   = "PLAIT_LAB_WORK"
	envInside = "PLAIT_LAB_INSIDE"
)

// Threads enter namespaces and are then thrown away, which the main one cannot be.
func init() { runtime.LockOSThread() }

// Build says how Main builds Plait's programs.
type Build int

// The builds.
const (
	NoPrograms Build = iota
	// Release builds them as users get them.
	Release
	// Checked builds the agent with the race detector.
	Checked
)

// Main runs this program again, as root and in namespaces of its own, and calls
// run there. It returns the exit status.
func Main(build Build, run func() int) int {
	start := func() (int, error) { return outside(build) }
	switch {
	case os.Getenv(envInside) != "":
		start = func() (int, error) {
			if err := furnish(); err != nil {
				return 0, err
			}
			return run(), nil
		}
	case os.Getenv(envWork) != "":
		start = isolate
	}
	status, err := start()
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		return 1
	}
	return status
}

func outside(build Build) (int, error) {
	work, err := os.MkdirTemp("", "plait-lab-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(work)
	cache, _ := os.UserCacheDir()
	path := os.Getenv("PATH") + ":/usr/sbin:/sbin:" + filepath.Join(cache, "plait", "bin")
	err = errors.Join(os.Setenv("PATH", path), os.Setenv("XDG_CACHE_HOME", cache), os.Setenv(envWork, work),
		os.Mkdir(filepath.Join(work, "tmp"), 0o755))
	if err == nil {
		err = selectOVS(cache)
	}
	if err == nil && build != NoPrograms {
		err = findPolicyAPI()
	}
	if err == nil && build != NoPrograms && os.Getenv(envBin) == "" {
		err = errors.Join(os.Setenv(envBin, work), BuildPrograms(work, build))
	}
	if err != nil {
		return 0, err
	}
	if os.Geteuid() == 0 {
		return isolate()
	}
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	fmt.Fprintln(os.Stderr, "lab: namespaces need root, so this runs through sudo")
	args := []string{"env"}
	kept := []string{"PATH", "XDG_CACHE_HOME", envBin, envWork, envDatapath, envSlow, envSeed, envOVS, envFlanneld, envPolicyAPI}
	for _, name := range kept {
		args = append(args, name+"="+os.Getenv(name))
	}
	return wait(exec.Command("sudo", append(append(args, self), os.Args[1:]...)...))
}

// BuildPrograms builds Plait's programs into dir.
func BuildPrograms(dir string, build Build, flags ...string) error {
	const commands = "github.com/plait-net/plait/cmd/"
	compile := func(cgo string, args ...string) error {
		cmd := exec.Command("go", append(append([]string{"build", "-o", dir + "/"}, flags...), args...)...)
		cmd.Env = append(os.Environ(), "CGO_ENABLED="+cgo)
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", cmd, err, out)
		}
		return nil
	}
	if build == Checked {
		return errors.Join(compile("0", commands+"plait-cni", commands+"plaitctl"), compile("1", "-race", commands+"plaitd"))
	}
	return compile("0", commands+"...")
}

func isolate() (int, error) {
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Env = append(os.Environ(), envInside+"=1")
	const namespaces = unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: namespaces, Pdeathsig: unix.SIGKILL}
	status, err := wait(cmd)
	if err != nil {
		err = fmt.Errorf("make the lab's namespaces (in a container, that needs --privileged): %w", err)
	}
	return status, err
}

// wait runs a command in our place, and passes signals on to it.
func wait(cmd *exec.Cmd) (int, error) {
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s)
		}
	}()
	if err := cmd.Wait(); err != nil {
		return max(cmd.ProcessState.ExitCode(), 1), nil
	}
	return 0, nil
}

func furnish() error {
	if os.Getpid() != 1 {
		return errors.New(envInside + " is set outside the lab's namespaces")
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make the mounts private: %w", err)
	}
	return errors.Join(unix.Mount("proc", "/proc", "proc", 0, ""), unix.Mount("tmpfs", scratch(), "tmpfs", 0, "mode=755"))
}

// scratch returns a directory in memory.
func scratch() string { return filepath.Join(os.Getenv(envWork), "tmp") }

// DiskDir returns a new directory that is not in memory, unless the machine's temporary files are.
func DiskDir(t T) string {
	dir, err := os.MkdirTemp(os.Getenv(envWork), "")
	Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// Program returns the path of one of Plait's programs.
func Program(name string) string { return filepath.Join(os.Getenv(envBin), name) }
