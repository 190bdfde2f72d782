package lab

import (
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"time"
)

const bitsPerByte = 8

// Rate is so many bits of payload that arrived in a time.
type Rate struct {
	Bits int64
	Time time.Duration
}

// PerSecond returns the rate in bits a second.
func (r Rate) PerSecond() float64 { return float64(r.Bits) / r.Time.Seconds() }

// Transfer sends so many bits over a new TCP connection to one of another host's addresses.
func (h *Host) Transfer(to *Host, addr netip.Addr, bits int64) Rate {
	h.t.Helper()
	var listener *net.TCPListener
	Must(h.t, to.Do(func() (err error) {
		listener, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
		return err
	}))
	defer listener.Close()
	began := time.Now()
	var sender net.Conn
	Must(h.t, h.Do(func() (err error) {
		sender, err = net.DialTimeout("tcp", listener.Addr().String(), Patience())
		return err
	}))
	defer sender.Close()
	go func() { _, _ = sender.Write(make([]byte, bits/bitsPerByte)) }() // a failure shows at the receiver

	Must(h.t, listener.SetDeadline(began.Add(Patience())))
	receiver, err := listener.Accept()
	Must(h.t, err)
	defer receiver.Close()
	Must(h.t, receiver.SetDeadline(began.Add(Patience())))
	_, err = io.CopyN(io.Discard, receiver, bits/bitsPerByte)
	Must(h.t, err)
	return Rate{Bits: bits, Time: time.Since(began)}
}

// Load is a steady flow of datagrams, which goes on whether they arrive or not.
type Load struct {
	received atomic.Int64
}

// Load offers so many bits a second to one of another host's addresses, until the test ends.
func (h *Host) Load(to *Host, addr netip.Addr, bitsPerSecond int64) *Load {
	h.t.Helper()
	const datagramBytes, tick = 1300, 10 * time.Millisecond
	var receiver, sender *net.UDPConn
	Must(h.t, to.Do(func() (err error) {
		receiver, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
		return err
	}))
	to.own(receiver)
	Must(h.t, h.Do(func() (err error) {
		sender, err = net.DialUDP("udp", nil, receiver.LocalAddr().(*net.UDPAddr))
		return err
	}))
	h.own(sender)
	stop := make(chan struct{})
	h.t.Cleanup(func() { close(stop) })

	load := &Load{}
	go func() {
		buffer := make([]byte, datagramBytes)
		for {
			n, err := receiver.Read(buffer)
			if err != nil {
				return
			}
			load.received.Add(int64(n) * bitsPerByte)
		}
	}()
	go func() {
		datagram := make([]byte, datagramBytes)
		perTick := 1 + int(float64(bitsPerSecond)*tick.Seconds())/(datagramBytes*bitsPerByte)
		ticker := time.NewTicker(tick)
		defer ticker.Stop()
		for {
			select {
			case <-stop:
				return
			case <-ticker.C:
			}
			for range perTick {
				_, _ = sender.Write(datagram)
			}
		}
	}()
	return load
}

// Measure returns a function that tells what has arrived since this call.
func (l *Load) Measure() func() Rate {
	began := time.Now()
	before := l.received.Load()
	return func() Rate {
		bits := l.received.Load() - before
		return Rate{Bits: bits, Time: time.Since(began)}
	}
}
