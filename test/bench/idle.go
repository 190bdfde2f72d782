package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"time"

	"github.com/plait-net/plait/test/lab"
)

const (
	// idleTime holds two of the checks that the agent makes once a minute.
	idleTime = 2 * time.Minute
	// probeEvery is how often the chart has the kubelet ask whether the agent is ready.
	probeEvery = 2 * time.Second
)

// idle measures two nodes on which nothing happens. One has two pods. The other is full, and is probed as by a kubelet.
func (b *bench) idle() {
	const settings = "/etc/plait/settings.yaml"
	l := lab.New(b, lab.Spec{Kubernetes: true, ProbePeers: true, Flags: []string{"--config=" + settings}})
	small, full := l.AddNode("east"), l.AddNode("west")
	l.Register(small.Member, full.Member)
	for n, pods := range map[*lab.Node]int{small: 2, full: localPods} {
		n.WriteFile(settings, "# The defaults.\n")
		n.StartAgent()
		n.WaitPeers(1)
		for i := range pods {
			n.Schedule(fmt.Sprintf("default/%s-%d", n.Name, i), nil)
		}
	}
	b.quiet(small, full.Agent)

	processes := [][]*lab.Process{{small.Agent}, {full.Agent}, {small.Vswitchd, small.Database}, {full.Vswitchd, full.Database}}
	var before []float64
	for _, group := range processes {
		before = append(before, b.busy(group...))
	}
	took := timed(func() {
		for range idleTime / probeEvery {
			time.Sleep(probeEvery)
			b.probe(full)
		}
	})
	millicores := func(group int) samples { return samples{1000 * (b.busy(processes[group]...) - before[group]) / took} }
	b.report.atMost("an idle agent, millicores", show("an idle agent with 2 pods", "m", millicores(0)), 2)
	show("an idle agent with 110 pods and a kubelet's probes", "m", millicores(1))
	show("idle OVS with 2 pods", "m", millicores(2))
	show("idle OVS with 110 pods", "m", millicores(3))
	show("an idle agent with 2 pods: peak memory", "MiB", samples{b.peak(small)})
	show("an idle agent with 110 pods: peak memory", "MiB", samples{b.peak(full)})
}

func (b *bench) probe(n *lab.Node) {
	dial := func(_ context.Context, network, address string) (net.Conn, error) {
		return n.Dial(network, 0, netip.MustParseAddrPort(address))
	}
	client := http.Client{Timeout: lab.Patience(), Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}
	reply, err := client.Get("http://127.0.0.1:9795/readyz")
	lab.Must(b, err)
	defer reply.Body.Close()
	lab.Must(b, lab.Expect(reply.StatusCode == http.StatusOK, "the agent is not ready"))
}
