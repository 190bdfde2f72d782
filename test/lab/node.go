package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
)

// Node is a machine with Open vSwitch. Its /run, /etc, /opt and /var/lib are its
// own, so all programs run on their default paths.
type Node struct {
	*Host
	Member Member
	// Uplink is the link that has the node's address.
	Uplink string
	// Client talks to the agent.
	Client *api.Client
	// Kubeconfig is the one that StartAgent passes.
	Kubeconfig string
	// Programs, if set, is the directory from which StartAgent takes another build of plaitd.
	Programs                  string
	Agent, Database, Vswitchd *Process

	lab   *Lab
	dir   string
	index int
}

// AddNode starts a machine. The n-th has the addresses 192.0.2.(10+n) and
// 2001:db8::(10+n), and is meant to get 10.244.n.0/24 and fd00:244:0:n::/64.
func (l *Lab) AddNode(name string) *Node {
	l.t.Helper()
	n := l.AddBareNode(name)
	n.StartDatabase()
	n.StartVswitchd()
	n.Connect()
	return n
}

// AddBareNode starts a machine on which OVS is not running and no link has an address.
func (l *Lab) AddBareNode(name string) *Node {
	l.t.Helper()
	i := len(l.Nodes) + 1
	n := &Node{lab: l, index: i, dir: filepath.Join(l.dir, fmt.Sprint(i)), Uplink: "eth0"}
	var err error
	n.Host, err = l.newHost(name, n.mount)
	Must(l.t, err)
	l.Nodes = append(l.Nodes, n)
	n.Client = api.NewClient(n.Outside(api.DefaultSocket))
	if l.API != nil {
		n.Kubeconfig = l.API.writeKubeconfig("agent", apiPort, l.API.agentToken)
	}
	n.Addresses = []netip.Addr{
		netip.MustParseAddr(fmt.Sprintf("192.0.2.%d", 10+i)),
		netip.MustParseAddr(fmt.Sprintf("2001:db8::%d", 10+i)),
	}
	n.Member = Member{Name: name, Address: n.Addresses[0]}
	if l.IPv6Underlay {
		n.Member.Address = n.Addresses[1]
	}
	if l.Families != IPv6 {
		n.Member.Subnets = append(n.Member.Subnets, netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", i)))
	}
	if l.Families != IPv4 {
		n.Member.Subnets = append(n.Member.Subnets, netip.MustParsePrefix(fmt.Sprintf("fd00:244:0:%d::/64", i)))
	}
	if !KernelDatapath() {
		// Duplicate address detection adds a route a second or two after a link comes up,
		// and this datapath may lose tunnel packets whenever a route changes.
		n.Run("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad")
	}
	n.Plug("eth0")
	return n
}

// Outside returns the path by which the test reaches a file under the node's /run.
func (n *Node) Outside(path string) string { return filepath.Join(n.dir, path) }

func (n *Node) mount() error {
	if err := os.MkdirAll(n.Outside("/run/openvswitch"), 0o755); err != nil {
		return err
	}
	runErr := unix.Mount(n.Outside("/run"), "/run", "", unix.MS_BIND, "")
	if err := errors.Join(runErr, unix.Mount("sysfs", "/sys", "sysfs", 0, "")); err != nil {
		return fmt.Errorf("mount /run and /sys: %w", err)
	}
	for _, dir := range []string{"/etc", "/opt", "/var/lib"} {
		upper, work := filepath.Join(n.dir, "upper", dir), filepath.Join(n.dir, "work", dir)
		err := errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755))
		if err == nil {
			err = unix.Mount("overlay", dir, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", dir, upper, work))
		}
		if err != nil {
			return fmt.Errorf("mount an overlay on %s: %w", dir, err)
		}
	}
	// These go from the overlays alone, so that the machine's own networks do not show.
	return errors.Join(os.RemoveAll("/etc/cni"), os.RemoveAll("/opt/cni"),
		os.RemoveAll("/var/lib/cni"), os.RemoveAll("/var/lib/plait"))
}

// Plug adds a link to the underlay's bridge.
func (n *Node) Plug(link string) {
	n.t.Helper()
	port := n.Port(link)
	n.lab.Underlay.ip("link add %s up master br0 type veth peer name %s netns %s", port, link, n.Path())
	n.ip("link set %s up", link)
	if !KernelDatapath() {
		Must(n.t, errors.Join(n.finishChecksums(link), n.lab.Underlay.finishChecksums(port)))
	}
}

// Port returns the underlay's end of one of the node's links.
func (n *Node) Port(link string) string { return fmt.Sprintf("node%d-%s", n.index, link) }

// Connect gives the node its addresses and default routes.
func (n *Node) Connect() {
	n.t.Helper()
	if !KernelDatapath() {
		n.Uplink = n.Bridge("eth0")
	}
	n.Address()
}

// Address puts the node's addresses and default routes on its uplink.
func (n *Node) Address() {
	n.t.Helper()
	n.ip(`link set %[1]s up
		address replace %[2]s/24 dev %[1]s
		address replace %[3]s/64 dev %[1]s nodad
		route replace default via 192.0.2.1
		route replace default via 2001:db8::1`, n.Uplink, n.Addresses[0], n.Addresses[1])
}

// StartAgent starts plaitd with the lab's flags and then the given ones.
func (n *Node) StartAgent(flags ...string) {
	n.t.Helper()
	n.Agent = n.Start(n.agentProgram(), n.AgentArgs(flags...)...)
}

// StartAgentWithEnv is StartAgent with one more variable in the environment, given as NAME=value.
func (n *Node) StartAgentWithEnv(variable string) {
	n.t.Helper()
	n.Agent = n.Start("env", append([]string{variable, n.agentProgram()}, n.AgentArgs()...)...)
}

func (n *Node) agentProgram() string {
	return filepath.Join(cmp.Or(n.Programs, os.Getenv(envBin)), "plaitd")
}

// AgentArgs returns the arguments that StartAgent would pass.
func (n *Node) AgentArgs(flags ...string) []string {
	args := []string{"--node-name", n.Name, "--nodes-file", n.lab.NodesFile}
	if n.Kubeconfig != "" {
		args = []string{"--node-name", n.Name, "--kubeconfig", n.Kubeconfig}
	}
	// Another build may not know the flag.
	if !n.lab.ProbePeers && n.Programs == "" {
		args = append(args, "--probe-peers=false")
	}
	return slices.Concat(args, n.lab.Flags, flags)
}

// RestartAgent ends the agent with a signal, and waits until the next is ready.
func (n *Node) RestartAgent(s syscall.Signal, flags ...string) api.Status {
	n.t.Helper()
	n.Agent.Stop(s)
	n.StartAgent(flags...)
	return n.WaitReady()
}

// Status returns the agent's state.
func (n *Node) Status() api.Status {
	n.t.Helper()
	return n.WaitStatus("answers", func(api.Status) error { return nil })
}

// WaitStatus waits for a state that check accepts.
func (n *Node) WaitStatus(what string, check func(api.Status) error) (status api.Status) {
	n.t.Helper()
	Eventually(n.t, fmt.Sprintf("the agent on %s %s", n.Name, what), func() (err error) {
		Must(n.t, n.Agent.Running())
		ctx, cancel := context.WithTimeout(context.Background(), Patience())
		defer cancel()
		if status, err = n.Client.Status(ctx); err != nil {
			return err
		}
		return check(status)
	})
	return status
}

// WaitReady waits until the agent is ready.
func (n *Node) WaitReady() api.Status {
	n.t.Helper()
	return n.WaitStatus("is ready", func(s api.Status) error { return Expect(s.Ready, "%s", s.Reason) })
}

// WaitUnready waits until the agent gives a reason that holds all of parts.
func (n *Node) WaitUnready(parts ...string) {
	n.t.Helper()
	n.WaitStatus("is unready", func(s api.Status) error {
		return errors.Join(Expect(!s.Ready, "it is ready"), Holds(s.Reason, parts...))
	})
}

// WaitWarning waits until the agent's status has a warning that holds all of parts.
func (n *Node) WaitWarning(parts ...string) api.Status {
	n.t.Helper()
	return n.WaitStatus("warns", func(s api.Status) error { return Holds(fmt.Sprint(s.Warnings), parts...) })
}

// WaitPeers waits until the agent is ready with the given number of peers' subnets.
func (n *Node) WaitPeers(count int) api.Status {
	n.t.Helper()
	return n.WaitStatus(fmt.Sprintf("has %d peers", count), func(s api.Status) error {
		return Expect(s.Ready && s.Peers == count, "it has %d; %s", s.Peers, s.Reason)
	})
}

// WaitLog waits until the agent's log holds all of parts.
func (n *Node) WaitLog(parts ...string) {
	n.t.Helper()
	Eventually(n.t, "the agent on "+n.Name+" logs", func() error { return Holds(n.Agent.Log(), parts...) })
}

// Via returns a program for plaitctl's --via, which reaches the lab's nodes as ssh would.
func (l *Lab) Via() string {
	script := "#!/bin/sh\nnode=$1; shift 2\ncase $node in\n"
	for _, n := range l.Nodes {
		script += fmt.Sprintf("%s) exec nsenter --net=%s --mount=/proc/1/fd/%d %s \"$@\";;\n",
			n.Name, n.Path(), n.mnt.Fd(), Program("plaitctl"))
	}
	path := filepath.Join(l.dir, "via")
	// Written by another process, since a child that ours forks meanwhile would keep the file busy.
	_, err := l.Underlay.Feed(script+"esac\necho no route to host >&2; exit 255\n", "sh", "-c", `cat >"$0"; chmod +x "$0"`, path)
	Must(l.t, err)
	return path
}

// Plaitctl runs the CLI, which sees no kubeconfig unless given one, and returns all that it prints and its exit status.
func (h *Host) Plaitctl(args ...string) (string, int) {
	const script = `KUBECONFIG=/dev/null "$0" "$@" 2>&1; printf %3d $?`
	out, _ := h.Try("sh", append([]string{"-c", script, Program("plaitctl")}, args...)...)
	status, err := strconv.Atoi(strings.TrimSpace(out[max(0, len(out)-3):]))
	Must(h.t, err)
	return out[:len(out)-3], status
}

// Gateways returns the gateway's addresses.
func (n *Node) Gateways() (addrs []netip.Addr) {
	for _, subnet := range n.Member.Subnets {
		addrs = append(addrs, subnet.Addr().Next())
	}
	return addrs
}
