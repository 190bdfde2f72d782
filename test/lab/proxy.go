package lab

// StartProxy runs kube-proxy on one node, and waits until its rules for IPv4 are in.
func (n *Node) StartProxy(flags ...string) *Process {
	n.t.Helper()
	proxy := n.Start("kube-proxy", append([]string{
		"--kubeconfig", n.lab.API.Kubeconfig, "--hostname-override", n.Name, "-v=2",
		// These keep it off settings that belong to the whole machine.
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0",
		"--oom-score-adj=0",
	}, flags...)...)
	Eventually(n.t, "kube-proxy on "+n.Name+" has its rules in", func() error {
		Must(n.t, proxy.Running())
		return Holds(proxy.Log(), `"SyncProxyRules complete" ipFamily="IPv4"`)
	})
	return proxy
}
