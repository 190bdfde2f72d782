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
		pods = append(pods, startPod(l, n, []string{"web", "db", "cache"}[i]))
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

	blockedCall(t, l, pods)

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

func startPod(l *lab.Lab, n *lab.Node, name string) *lab.Pod {
	if l.Kubernetes {
		return n.Schedule("default/"+name, map[string]string{"app": name})
	}
	return n.Pod(name)
}

// blockedCall has a policy block a call while nobody watches, and then finds it.
func blockedCall(t lab.T, l *lab.Lab, pods []*lab.Pod) {
	if !l.Kubernetes {
		step("Leaving out the blocked call, since NetworkPolicies need an API server")
		return
	}
	step("A NetworkPolicy lets only web call db, and cache tries")
	db, cache := pods[1], pods[2]
	cache.MustReach(db.Addresses...)
	l.API.Policy("default/db-from-web",
		`{podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: web}}}]}]}`)
	to := lab.Echo(db.Addresses[0])
	lab.Eventually(t, "the policy is in force", func() error { return cache.Unanswered("tcp", to) })
	fmt.Printf("cache calls %s, and gets no answer\n", to)

	step("One command, from outside the nodes, says why")
	// With kubelets it would reach the nodes through pods/exec. The lab has none, and gives it another way.
	out := l.Underlay.Run("%s watch --since 1m --kubeconfig %s --via %s", lab.Program("plaitctl"), l.API.Kubeconfig, l.Via())
	fmt.Printf("workstation$ plaitctl watch --since 1m\n%s\n", out)
	lab.Must(t, lab.Holds(out, "default/cache -> default/db", "default/db-from-web"))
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
  plaitctl watch --all-nodes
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
