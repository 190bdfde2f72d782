// Command demo shows Plait at work on three nodes made of namespaces.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"time"

	"github.com/plait-net/plait/test/lab"
)

func main() {
	stay := flag.Bool("stay", false, "open a shell on one of the nodes before cleaning up")
	flag.Parse()
	os.Exit(lab.Main(lab.Release, func() int {
		var s lab.Script
		return s.Run(func() { demo(&s, *stay) })
	}))
}

func step(format string, args ...any) { fmt.Printf("\n== "+format+"\n", args...) }

// show prints a command, and what it says on a host.
func show(h *lab.Host, command string) {
	fmt.Printf("%s$ %s\n%s\n", h.Name, command, h.Run("export PATH=%s:$PATH KUBECONFIG=/dev/null; %s", lab.Program(""), command))
}

func demo(t lab.T, stay bool) {
	spec := lab.Spec{Kubernetes: true}
	for _, program := range []string{"etcd", "kube-apiserver"} {
		if _, err := exec.LookPath(program); err != nil {
			spec.Kubernetes = false
		}
	}
	if spec.Kubernetes {
		step("Starting an API server and three nodes, each with Open vSwitch and plaitd")
	} else {
		step("No API server can be had here, so the three nodes run from a nodes file")
	}
	l := lab.Start(t, spec, "east", "west", "north")
	var pods []*lab.Pod
	for i, n := range l.Nodes {
		s := n.WaitPeers(2)
		pods = append(pods, n.Pod([]string{"web", "db", "cache"}[i]))
		fmt.Printf("%-5s  %s  subnet %s  %s on the %s datapath  pod %s\n",
			n.Name, s.Address, s.Subnets[0], s.Tunnel, s.Datapath, pods[i])
	}
	east, web := l.Nodes[0], pods[0]

	step("Pinging between pods on different nodes")
	for _, pod := range pods[1:] {
		web.WaitPing(pod.Addresses[0])
		show(web.Host, fmt.Sprintf("ping -q -c 3 -i 0.2 %s | tail -3", pod.Addresses[0]))
	}

	step("The flows that carried them")
	show(east.Host, "plaitctl flows --hit")

	step("The way of one packet, and a check of the node")
	show(east.Host, fmt.Sprintf("plaitctl trace web %s", pods[1].Addresses[0]))
	show(east.Host, "plaitctl doctor")

	step("Registering 1,000 more nodes")
	before, began := east.Status(), time.Now()
	for part := range slices.Chunk(lab.Phantoms(0, 1000), map[bool]int{true: 200, false: 1000}[spec.Kubernetes]) {
		l.Register(part...)
		fmt.Printf("%s is registered after %s\n", part[len(part)-1].Name, time.Since(began).Round(time.Millisecond))
	}
	after := east.WaitPeers(1002)
	fmt.Printf("east has all 1,000 in its switch after %s: %d flows in %d bundles\n",
		time.Since(began).Round(time.Millisecond), after.Flows-before.Flows, after.Counters.Bundles-before.Counters.Bundles)
	web.MustReach(pods[1].Addresses...)

	if stay {
		lookAround(t, l, pods)
	}
	step("Cleaning up")
}

func lookAround(t lab.T, l *lab.Lab, pods []*lab.Pod) {
	step("Removing those nodes, which have no machines and would fail the doctor's probes")
	var phantoms, names []string
	for _, m := range lab.Phantoms(0, 1000) {
		phantoms = append(phantoms, m.Name)
	}
	l.Unregister(phantoms...)
	east := l.Nodes[0]
	east.WaitPeers(2)

	step("This is a shell on the node east. Leave it to end the demo.")
	for _, pod := range pods {
		east.Run("mkdir -p /run/netns; ln -s %s /run/netns/%s", pod.Path(), pod.Name)
		names = append(names, pod.Name)
	}
	fmt.Printf(`The pods are %s. Try:
  ip netns exec web ping %s
  plaitctl status
  plaitctl flows --graph
  plaitctl trace web db
`, strings.Join(names, ", "), pods[1].Addresses[0])
	east.WriteFile("/run/bashrc", fmt.Sprintf("PS1='east# '; alias plaitctl='plaitctl --via %s'", l.Via()))
	shell := exec.Command("bash", "--rcfile", "/run/bashrc", "-i")
	shell.Stdin, shell.Stdout, shell.Stderr = os.Stdin, os.Stdout, os.Stderr
	path := lab.Program("") + ":" + os.Getenv("PATH")
	shell.Env = append(os.Environ(), "HISTFILE=", "PATH="+path, "KUBECONFIG="+cmp.Or(east.Kubeconfig, os.DevNull))
	signal.Notify(make(chan os.Signal, 1), os.Interrupt) // Ctrl-C belongs to what runs in the shell
	lab.Must(t, east.Do(shell.Start))
	_ = shell.Wait() // its status is that of the user's last command
}
