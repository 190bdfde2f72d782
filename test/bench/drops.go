package main

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/plait-net/plait/test/lab"
)

const (
	// floodRate is in packets a second.
	floodRate = 20_000
	// transferBits is what two other pods exchange in one measure of their throughput.
	transferBits = 1 << 30
)

// drops measures what the copies of a flood of drops cost other pods, and the agent's memory.
func (b *bench) drops() {
	east := lab.Start(b, lab.Spec{}, "east").Nodes[0]
	web, db, noisy := east.Pod("shop/web"), east.Pod("shop/db"), east.Pod("shop/noisy")
	web.MustReach(db.Addresses...)
	b.floodWithDrops(noisy)
	throughput := func() float64 { return web.Transfer(db.Host, db.Addresses[0], transferBits).PerSecond() / 1e6 }

	var off, on, watched samples
	for range b.rounds {
		east.RestartAgent(syscall.SIGTERM, "--drop-history=false")
		east.Settle()
		off = append(off, throughput())
		east.RestartAgent(syscall.SIGTERM)
		east.Settle()
		on = append(on, throughput())
		watch := b.watchFlood(east)
		watched = append(watched, throughput())
		watch.Stop(syscall.SIGINT)
	}
	baseline := show("TCP between other pods during the flood, copies off", "Mbit/s", off)
	b.report.atLeast("throughput in a flood of drops / copies off", show("the same, copies on", "Mbit/s", on)/baseline, 0.9)
	b.report.atLeast("the same while watched / copies off", show("the same, and watched", "Mbit/s", watched)/baseline, 0.9)

	// The history and the list of repeats are full after the first spell.
	const spell = 30 * time.Second
	b.watchFlood(east)
	var resident samples
	for range 5 {
		time.Sleep(spell)
		resident = append(resident, b.resident(east.Agent))
	}
	show("the agent's memory, each 30 s of a watched flood", "MiB", resident)
	b.report.atMost("its memory after 150 s / after 30 s", resident[len(resident)-1]/resident[0], 1.1)
	served := east.Run("curl -sS http://127.0.0.1:9795/metrics")
	dropped := b.number(served, `plait_dropped_packets_total\{reason="no_route"\} (\S+)`)
	fmt.Printf("the switch has dropped %.0f packets in all\n", dropped)
}

// floodWithDrops has a pod send to an address that nobody has, each time to another port, until the part ends.
func (b *bench) floodWithDrops(pod *lab.Pod) {
	const tick = time.Millisecond
	unused := netip.MustParseAddr("10.244.1.99")
	pod.Run("ip route add %s via %s", unused, pod.Node.Gateways()[0])
	var socket *net.UDPConn
	lab.Must(b, pod.Do(func() (err error) {
		socket, err = net.ListenUDP("udp4", nil)
		return err
	}))
	b.Cleanup(func() { _ = socket.Close() })
	go func() {
		ticker := time.NewTicker(tick)
		defer ticker.Stop()
		for sent := 0; ; <-ticker.C {
			for range floodRate * tick / time.Second {
				sent++
				port := uint16(1 + sent%60000)
				if _, err := socket.WriteToUDPAddrPort([]byte("flood"), netip.AddrPortFrom(unused, port)); err != nil {
					return
				}
			}
		}
	}()
}

// watchFlood returns a watch that has seen the flood, and has been told that copies are left out.
func (b *bench) watchFlood(n *lab.Node) *lab.Process {
	watch := n.Start("env", "KUBECONFIG=/dev/null", lab.Program("plaitctl"), "watch")
	lab.Eventually(b, "the watch shows the flood", func() error {
		return lab.Holds(watch.Log(), "no_route", "from shop/noisy left out")
	})
	return watch
}

// resident returns how many MiB a process has in memory.
func (b *bench) resident(p *lab.Process) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	lab.Must(b, err)
	return b.number(string(status), `VmRSS:\s+(\d+)`) / 1024
}
