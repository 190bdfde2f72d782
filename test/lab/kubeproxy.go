package lab

// StartKubeProxy starts kube-proxy, and does not wait for it. The given flags override the lab's.
func (n *Node) StartKubeProxy(flags ...string) *Process {
	n.t.Helper()
	return n.Start("kube-proxy", append([]string{
		"--kubeconfig", n.lab.API.Kubeconfig, "--hostname-override", n.Name, "--nodeport-addresses=0.0.0.0/0,::/0", "-v=2",
		// These keep it off settings that belong to the whole machine.
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0",
		"--oom-score-adj=0",
	}, flags...)...)
}

// StartAgentWithoutServices starts an agent on the nodes file, which Replace writes.
// It reads no Services, so the node's pods depend on kube-proxy too.
func (n *Node) StartAgentWithoutServices() {
	n.t.Helper()
	kubeconfig := n.Kubeconfig
	n.Kubeconfig = ""
	n.StartAgent()
	n.Kubeconfig = kubeconfig
}

// RunKubeProxy is StartKubeProxy, and waits until its rules for IPv4 are in.
func (n *Node) RunKubeProxy(flags ...string) *Process {
	n.t.Helper()
	proxy := n.StartKubeProxy(flags...)
	Eventually(n.t, "kube-proxy on "+n.Name+" has its rules in", func() error {
		Must(n.t, proxy.Running())
		return Holds(proxy.Log(), `"SyncProxyRules complete" ipFamily="IPv4"`)
	})
	return proxy
}
