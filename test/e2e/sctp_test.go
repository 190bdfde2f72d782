package e2e

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// sctpEnd sends and hears SCTP INIT chunks on a raw socket, which needs no SCTP in the kernel.
type sctpEnd struct {
	socket *net.IPConn
	// heard has the tags of the chunks that have arrived.
	heard sync.Map
}

func openSCTP(t *testing.T, pod *lab.Pod) *sctpEnd {
	t.Helper()
	end := &sctpEnd{}
	lab.Must(t, pod.Do(func() (err error) {
		end.socket, err = net.ListenIP("ip4:132", nil)
		return err
	}))
	t.Cleanup(func() { _ = end.socket.Close() })
	go func() {
		packet := make([]byte, 2000)
		for {
			n, _, err := end.socket.ReadFrom(packet)
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if n == sctpInitSize {
				end.heard.Store(be.Uint32(packet[16:]), true)
			}
		}
	}()
	return end
}

const sctpInitSize = 32

// sendInit begins an association. The tag must not be 0.
func (e *sctpEnd) sendInit(fromPort uint16, to netip.AddrPort, tag uint32) error {
	const chunkInit, chunkSize, window, streams = 1, 20, 1500, 1
	packet := make([]byte, sctpInitSize)
	be.PutUint16(packet, fromPort)
	be.PutUint16(packet[2:], to.Port())
	packet[12] = chunkInit
	be.PutUint16(packet[14:], chunkSize)
	be.PutUint32(packet[16:], tag)
	be.PutUint32(packet[20:], window)
	be.PutUint16(packet[24:], streams)
	be.PutUint16(packet[26:], streams)
	binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, crc32.MakeTable(crc32.Castagnoli)))
	_, err := e.socket.WriteTo(packet, &net.IPAddr{IP: to.Addr().AsSlice()})
	return err
}

func (e *sctpEnd) hasHeard(tag uint32) bool {
	_, heard := e.heard.Load(tag)
	return heard
}

// The test takes no version for granted: doctor must complain just where real packets get past the policy.
func TestTrafficOverSCTPKeepsToItsPortsOrDoctorSaysSo(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	client := east.Schedule("default/client", nil)
	server := east.Schedule("default/server", map[string]string{"app": "server"})
	clientEnd, serverEnd := openSCTP(t, client), openSCTP(t, server)
	waitRule := func(protocol string) {
		spec := "{podSelector: {matchLabels: {app: server}}, ingress: [{ports: [{protocol: " + protocol + ", port: 80}]}]}"
		l.API.Policy("default/server", spec)
		lab.Eventually(t, "the rule is in the switch", func() error {
			return lab.Holds(east.Ofctl("dump-flows", "table=60"), strings.ToLower(protocol)+",tp_dst=80")
		})
	}
	l.API.Policy("default/closed", "{podSelector: {}}")
	waitRule("TCP")
	ctl(t, east.Host, "doctor", 0, "ok    ovs-faults")

	waitRule("SCTP")
	const call, callBack = 1, 2
	lab.Eventually(t, "the client reaches the server's port", func() error {
		lab.Must(t, clientEnd.sendInit(5000, netip.AddrPortFrom(server.Addresses[0], 80), call))
		return lab.Expect(serverEnd.hasHeard(call), "not yet")
	})
	east.Settle()
	dropped := east.Dropped("ingress_policy")
	lab.Must(t, serverEnd.sendInit(6000, netip.AddrPortFrom(client.Addresses[0], 7000), callBack))
	lab.Eventually(t, "the server's own call arrives or is dropped", func() error {
		return lab.Expect(clientEnd.hasHeard(callBack) || east.Dropped("ingress_policy") > dropped, "neither yet")
	})
	if clientEnd.hasHeard(callBack) {
		t.Log("the server reaches a closed port of the client")
		ctl(t, east.Host, "doctor", 1, "FAIL  ovs-faults", "every SCTP port", "3.2 or later", "Faults found: 1.")
	} else {
		ctl(t, east.Host, "doctor", 0, "ok    ovs-faults")
	}
}
