package lab

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Process is a daemon.
type Process struct {
	t    T
	cmd  *exec.Cmd
	log  string
	done chan struct{}
}

// Start starts a daemon, which ends with the test at the latest.
func (h *Host) Start(program string, args ...string) *Process {
	h.t.Helper()
	log, err := os.CreateTemp(scratch(), h.Name+"-"+filepath.Base(program)+"-*.log")
	Must(h.t, err)
	defer log.Close()
	p := &Process{t: h.t, cmd: exec.Command(program, args...), log: log.Name(), done: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = log, log
	p.cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // out of reach of the terminal's Ctrl-C
	if err := h.Do(p.cmd.Start); err != nil {
		h.t.Fatalf("%s: start %s: %v%s", h.Name, program, err, hint(err))
	}
	go func() {
		_ = p.cmd.Wait()
		close(p.done)
	}()
	h.t.Cleanup(func() {
		p.Stop(syscall.SIGKILL)
		s := p.cmd.ProcessState.Sys().(syscall.WaitStatus)
		if s.Signaled() && s.Signal() != syscall.SIGKILL && s.Signal() != syscall.SIGTERM {
			h.t.Errorf("%s on %s crashed: %s", program, h.Name, p.cmd.ProcessState)
		}
		text := p.Log()
		if i := max(strings.Index(text, "WARNING: DATA RACE"), strings.Index(text, "\npanic: ")); i >= 0 {
			h.t.Errorf("%s on %s:\n%s", program, h.Name, text[i:min(len(text), i+8000)])
		}
		if lines := strings.SplitAfter(text, "\n"); h.t.Failed() {
			shown := 8
			if strings.Contains(p.cmd.String(), "plaitd") {
				shown = 30
			}
			tail := strings.Join(lines[max(0, len(lines)-shown):], "")
			h.t.Logf("the log of %s on %s ends:\n%s", filepath.Base(program), h.Name, tail)
		}
		_ = os.Remove(p.log)
	})
	return p
}

// Signal sends a signal.
func (p *Process) Signal(s syscall.Signal) { _ = p.cmd.Process.Signal(s) }

// Stop sends a signal, and waits for the end.
func (p *Process) Stop(s syscall.Signal) {
	p.t.Helper()
	p.Signal(s)
	select {
	case <-p.done:
	case <-time.After(Patience()):
		p.t.Fatalf("waited in vain until %s ends on the signal %q", p.cmd, s)
	}
}

// Running returns an error if the process has ended.
func (p *Process) Running() error {
	select {
	case <-p.done:
		return fmt.Errorf("%s has ended with %s", filepath.Base(p.cmd.Path), p.cmd.ProcessState)
	default:
		return nil
	}
}

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Children is the kernel's record of the processes that another has started.
type Children struct {
	// Running lists those that have not been waited for.
	Running string
	// PageFaults is the sum over all others. No program starts without some.
	PageFaults int
}

// Children returns a value that differs once the process has started another, by whatever path.
func (p *Process) Children() (c Children) {
	p.t.Helper()
	// The running ones come first, so that one that ends meanwhile is in the sum.
	paths, err := filepath.Glob("/proc/[0-9]*/stat")
	Must(p.t, err)
	for _, path := range paths {
		name, fields, err := readStat(path)
		if err == nil && fields[statParent] == strconv.Itoa(p.PID()) { // other processes may end meanwhile
			c.Running += name
		}
	}
	_, fields, err := readStat(fmt.Sprintf("/proc/%d/stat", p.PID()))
	Must(p.t, err)
	c.PageFaults, err = strconv.Atoi(fields[statChildFaults])
	Must(p.t, err)
	return c
}

// The places of ppid and cminflt among the fields that readStat returns.
const statParent, statChildFaults = 1, 8

// readStat splits a process's stat file after its id and name.
func readStat(path string) (name string, fields []string, err error) {
	text, err := os.ReadFile(path)
	end := bytes.LastIndexByte(text, ')') + 1
	return string(text[:end]), strings.Fields(string(text[end:])), err
}

// Log returns all that the process has written.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}
