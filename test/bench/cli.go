package main

import (
	"syscall"

	"github.com/plait-net/plait/test/lab"
)

// cli compares plaitctl's dump of 5,000 peers with that of ovs-ofctl.
func (b *bench) cli() {
	l := lab.Start(b, lab.Spec{}, "east")
	n := l.Nodes[0]
	l.Register(lab.Phantoms(0, peers)...)
	n.WaitPeers(peers)
	dump := func(command string) float64 {
		b.quiet(n)
		took := timed(func() { n.Run("%s >/run/dump", command) })
		lines := b.number(n.Run("wc -l </run/dump"), `(\d+)`)
		lab.Must(b, lab.Expect(lines > 2*peers, "%s prints %.0f lines", command, lines))
		return took
	}
	for _, how := range []string{"with the agent", "without it"} {
		var ours, theirs samples
		for range b.rounds {
			ours = append(ours, dump(lab.Program("plaitctl")+" flows"))
			theirs = append(theirs, dump("ovs-ofctl -O OpenFlow13 dump-flows plait0"))
		}
		b.report.atMost("plaitctl flows "+how+", times ovs-ofctl dump-flows",
			show("5,000 peers: plaitctl flows "+how, "ms", ours)/show("5,000 peers: ovs-ofctl dump-flows", "ms", theirs), 2)
		n.Agent.Stop(syscall.SIGTERM)
	}
}
