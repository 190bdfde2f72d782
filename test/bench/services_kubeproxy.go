package main

import (
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/plait-net/plait/test/lab"
)

// proxyMode is one way to run kube-proxy.
type proxyMode struct {
	// mode is the value of its --proxy-mode, and program is what it writes its rules with.
	mode, program string
	// variant is the build of iptables, if it uses one.
	variant string
}

var proxyModes = map[string]proxyMode{
	"iptables-legacy": {mode: "iptables", program: "iptables", variant: "legacy"},
	"iptables-nft":    {mode: "iptables", program: "iptables", variant: "nft"},
	"nftables":        {mode: "nftables", program: "nft"},
}

// proxyTuning has kube-proxy apply each change at once, with no periodic sync in its way and no line logged for each
// Service. The flags named after iptables hold for the nftables mode too.
var proxyTuning = []string{"--iptables-min-sync-period=0", "--iptables-sync-period=1h", "-v=0"}

// kubeProxyServices measures kube-proxy, on a pod network that leaves Services to it.
func (b *bench) kubeProxyServices(l *lab.Lab, modeName string) proxyResult {
	mode := proxyModes[modeName]
	name := "kube-proxy " + modeName
	result := proxyResult{name: name}
	n := b.newServiceNode(l)
	defer n.stop()
	if mode.variant != "" {
		n.selectIptables(mode.variant)
	}
	flags := append([]string{"--proxy-mode=" + mode.mode}, proxyTuning...)
	fmt.Printf("\nkube-proxy of %s with %s (%s)\n",
		n.Run("kube-proxy --version"), n.Run("%s --version", mode.program), strings.Join(flags, " "))

	began := time.Now()
	n.deadline = began.Add(b.scale.proxyLimit)
	proxy := n.StartKubeProxy(flags...)
	defer stopWithChildren(proxy)
	took, inTime := n.untilReached(n.backends[0], began)
	if !inTime || !n.untilIdle(proxy) {
		lab.Must(b, proxy.Running())
		fmt.Printf("%s: CUT OFF after %s, before it had loaded; it is left out of the ratios\n", name, b.scale.proxyLimit)
		return result
	}
	show(name+": load, until a call is answered", "s", samples{min(took[fromPod], took[fromHost]) / 1000})
	result.loadSeconds = show(name+": load, processor time", "s", samples{b.busyWithChildren(proxy) / 1000})

	var done int
	result.change, done = n.changes(name, proxy, b.rounds)
	if done < b.rounds {
		fmt.Printf("%s: CUT OFF after %s, with %d of %d changes made\n", name, b.scale.proxyLimit, done, b.rounds)
	}
	result.peak = show(name+": peak memory, without "+mode.program, "MiB", samples{b.peakOf(proxy)})
	lab.Must(b, lab.Expect(n.serviceFlows() == 0, "the switch has translated in kube-proxy's place"))
	return result
}

// selectIptables changes the alternatives in the node's own /etc.
func (n *serviceNode) selectIptables(variant string) {
	for _, program := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			n.Run(`ln -sf "$(command -v %[1]s-%[2]s%[3]s)" /etc/alternatives/%[1]s%[3]s`, program, variant, suffix)
		}
	}
}

// stopWithChildren ends the process group that the lab has made for a daemon.
func stopWithChildren(p *lab.Process) {
	_ = syscall.Kill(-p.PID(), syscall.SIGKILL)
	p.Stop(syscall.SIGKILL)
}
