package main

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/test/lab"
)

const (
	mgmt      = "/run/openvswitch/plait0.mgmt"
	peersOnly = "cookie=0x7003000000000000/0xffff000000000000"
)

func peerFlows(members []lab.Member) (all []openflow.Flow) {
	for _, m := range members {
		all = append(all, flows.Peer{Subnet: m.Subnets[0], Address: m.Address}.Flows()...)
	}
	return all
}

// encode returns the bytes of a bundle, by recording them on their way to the switch.
func (b *bench) encode(n *lab.Node, changes openflow.Changes) []byte {
	path := n.Outside("/run/recorder")
	listener, err := net.Listen("unix", path)
	lab.Must(b, err)
	defer listener.Close()
	bridge, err := net.Dial("unix", n.Outside(mgmt))
	lab.Must(b, err)
	defer bridge.Close()
	recorded := make(chan []byte, 1)
	go func() {
		var sent bytes.Buffer
		if client, err := listener.Accept(); err == nil {
			go func() { _, _ = io.Copy(client, bridge) }()
			_, _ = io.Copy(io.MultiWriter(&sent, bridge), client)
		}
		recorded <- sent.Bytes()
	}()
	conn, err := openflow.Dial(lab.Context(b), path)
	lab.Must(b, err)
	lab.Must(b, conn.Commit(lab.Context(b), changes))
	conn.Close()
	const greeting = 16 // a hello and an echo request
	return lab.Receive(b, "the bundle is recorded", recorded)[greeting:]
}

// replay returns the milliseconds that the switch takes for a recorded bundle,
// written in one piece on a connection that is open already.
func (b *bench) replay(n *lab.Node, bundle []byte) float64 {
	return b.replayAfter(n, bundle, func() { b.quiet(n) })
}

// replayAfter calls wait between opening the connection and sending.
func (b *bench) replayAfter(n *lab.Node, bundle []byte, wait func()) float64 {
	conn, err := net.Dial("unix", n.Outside(mgmt))
	lab.Must(b, err)
	defer conn.Close()
	lab.Must(b, conn.SetDeadline(time.Now().Add(2*lab.Patience()))) // quiet may take half of that
	replies, message := bufio.NewReader(conn), make([]byte, 1<<16)
	exchange := func(request []byte, last func() bool) {
		_, err := conn.Write(request)
		for done := false; err == nil && !done; done = last() {
			if _, err = io.ReadFull(replies, message[:8]); err == nil {
				_, err = io.ReadFull(replies, message[8:binary.BigEndian.Uint16(message[2:])])
			}
			lab.Must(b, lab.Expect(message[1] != 1, "the switch refused the bundle"))
		}
		lab.Must(b, err)
	}
	const echoReply, vendor, commitReply = 3, 4, 5
	exchange([]byte{4, 0, 0, 8, 0, 0, 0, 1, 4, 2, 0, 8, 0, 0, 0, 1}, func() bool { return message[1] == echoReply })
	wait()
	return timed(func() { exchange(bundle, func() bool { return message[1] == vendor && message[21] == commitReply }) })
}

// floorOf returns a function that measures the floor for the members once. No agent may run then.
func (b *bench) floorOf(n *lab.Node, members []lab.Member) func() float64 {
	bundle := b.encode(n, openflow.Changes{Add: peerFlows(members)})
	return func() float64 {
		n.Ofctl("del-flows", peersOnly)
		took := b.replay(n, bundle)
		b.verify(n, members, false)
		return took
	}
}

// onePeerBundles measures the floor for a lone join. No agent may run then.
func (b *bench) onePeerBundles(n *lab.Node) (took samples) {
	one := peerFlows(lab.Phantoms(peers+1, 1))
	add, remove := b.encode(n, openflow.Changes{Add: one}), b.encode(n, openflow.Changes{Delete: one})
	for range 3 * b.rounds {
		took = append(took, b.replay(n, add))
		b.replay(n, remove)
	}
	return took
}
