package lab

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

var pingIDs atomic.Uint32

// pinger sends numbered echo requests that may not be fragmented.
type pinger struct {
	conn *net.IPConn
	to   netip.Addr
	id   int
}

func (h *Host) pinger(to netip.Addr) (*pinger, error) {
	p := &pinger{to: to, id: int(uint16(pingIDs.Add(1)))}
	network, level, option := "ip4:icmp", unix.IPPROTO_IP, unix.IP_MTU_DISCOVER
	if to.Is6() {
		network, level, option = "ip6:ipv6-icmp", unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER
	}
	return p, h.Do(func() (err error) {
		if p.conn, err = net.ListenIP(network, nil); err != nil {
			return err
		}
		raw, err := p.conn.SyscallConn()
		if err != nil {
			return err
		}
		failure := raw.Control(func(fd uintptr) {
			err = errors.Join(
				unix.SetsockoptInt(int(fd), level, option, unix.IP_PMTUDISC_DO),
				unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
		})
		return errors.Join(failure, err)
	})
}

// send sends a packet of the given size, headers included.
func (p *pinger) send(number, size int) error {
	message, headers := icmp.Message{Type: ipv4.ICMPTypeEcho}, 28
	if p.to.Is6() {
		message.Type, headers = ipv6.ICMPTypeEchoRequest, 48
	}
	data := make([]byte, size-headers)
	binary.BigEndian.PutUint32(data, uint32(number))
	message.Body = &icmp.Echo{ID: p.id, Seq: number & 0xffff, Data: data}
	b, err := message.Marshal(nil)
	if err == nil {
		_, err = p.conn.WriteTo(b, &net.IPAddr{IP: p.to.AsSlice()})
	}
	return err
}

// receive returns the number of the next reply.
func (p *pinger) receive(buffer []byte) (int, error) {
	for {
		n, _, err := p.conn.ReadFrom(buffer)
		if err != nil {
			return 0, err
		}
		const reply4, reply6 = 0, 129
		if n >= 12 && (buffer[0] == reply4 || buffer[0] == reply6) && int(binary.BigEndian.Uint16(buffer[4:])) == p.id {
			return int(binary.BigEndian.Uint32(buffer[8:])), nil
		}
	}
}

var errNoAnswer = errors.New("got no answer")

// Ping sends a few packets of the given size, one after the other. Each must be answered, and only once.
func (h *Host) Ping(to netip.Addr, size int) error { return h.ping(to, size, 4, attemptTime()) }

func (h *Host) ping(to netip.Addr, size, count int, limit time.Duration) error {
	p, err := h.pinger(to)
	if err != nil {
		return err
	}
	defer p.conn.Close()
	buffer := make([]byte, 1<<16)
	for i := range count {
		_ = p.conn.SetDeadline(time.Now().Add(limit))
		if err := p.send(i, size); err != nil {
			return err
		}
		switch number, err := p.receive(buffer); {
		case TimedOut(err):
			return fmt.Errorf("ping %d of %d bytes from %s to %s %w", i, size, h.Name, to, errNoAnswer)
		case err != nil:
			return err
		case number != i:
			return fmt.Errorf("ping %d from %s to %s was answered twice", number, h.Name, to)
		}
	}
	return nil
}

// PingDenied sends one ping, and returns an error unless it times out although an echo service listens there.
func (h *Host) PingDenied(to netip.Addr) error {
	err := h.ping(to, 100, 1, attemptTime())
	unanswered := Expect(errors.Is(err, errNoAnswer), "%s pings %s, and in place of a timeout gets: %v", h.Name, to, err)
	return errors.Join(unanswered, h.Listening("udp", Echo(to)))
}

// WaitPing waits until an address answers.
func (h *Host) WaitPing(to netip.Addr) {
	h.t.Helper()
	Eventually(h.t, fmt.Sprintf("%s reaches %s", h.Name, to), func() error { return h.ping(to, 100, 1, attemptTime()/10) })
}

// Flood is a ping that goes on until it is stopped.
type Flood struct {
	t      T
	pinger *pinger
	stop   chan struct{}
	sender sync.WaitGroup

	mu           sync.Mutex
	sent         []time.Time
	answered     map[int]bool
	latestAnswer int
	sendErr      error
}

// Flood starts a ping every millisecond, or every ten on an emulated processor.
func (h *Host) Flood(to netip.Addr) *Flood {
	h.t.Helper()
	h.WaitPing(to)
	p, err := h.pinger(to)
	Must(h.t, err)
	h.own(p.conn)
	f := &Flood{t: h.t, pinger: p, stop: make(chan struct{}), answered: map[int]bool{}}
	f.sender.Go(func() {
		every := time.Millisecond
		if Slow() {
			every *= 10
		}
		ticker := time.NewTicker(every)
		defer ticker.Stop()
		for f.backedUp() || f.next() != nil {
			select {
			case <-f.stop:
				return
			case <-ticker.C:
			}
		}
	})
	go func() {
		buffer := make([]byte, 2000)
		for number, err := p.receive(buffer); err == nil; number, err = p.receive(buffer) {
			f.mu.Lock()
			f.answered[number] = true
			f.latestAnswer = max(f.latestAnswer, number)
			f.mu.Unlock()
		}
	}()
	return f
}

// backedUp reports whether an emulated processor has fallen behind, so that the next ping should wait. The kernel
// answers through a socket with a small buffer, and sends no more replies while many are still on their way.
func (f *Flood) backedUp() bool {
	const window, longestWait = 16, 200 * time.Millisecond
	f.mu.Lock()
	defer f.mu.Unlock()
	return Slow() && len(f.sent)-f.latestAnswer > window && time.Since(f.sent[len(f.sent)-1]) < longestWait
}

// next sends a ping, and returns a check for its answer, or nil once the socket is closed.
func (f *Flood) next() func() error {
	f.mu.Lock()
	number := len(f.sent)
	f.sent = append(f.sent, time.Now())
	f.mu.Unlock()
	err := f.pinger.send(number, 100)
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	f.mu.Lock()
	f.sendErr = cmp.Or(f.sendErr, err)
	f.mu.Unlock()
	return func() error {
		f.mu.Lock()
		defer f.mu.Unlock()
		for later := number; later < len(f.sent); later++ {
			if f.answered[later] {
				return nil
			}
		}
		return errors.New("no answer")
	}
}

// Loss is the outcome of a Flood.
type Loss struct {
	Sent, Lost int
	// Gap is the longest time over which all pings were lost.
	Gap time.Duration
	// FirstLost is when the first ping was sent that got no answer, in the form of the programs' logs.
	FirstLost string
	// SendErr is the first error that the sender's own kernel gave. Such a ping counts as lost.
	SendErr error
}

// Stop waits until the address answers again, and counts what was lost before.
func (f *Flood) Stop() Loss {
	f.t.Helper()
	f.mu.Lock()
	loss := Loss{Sent: len(f.sent)}
	f.mu.Unlock()
	// Replies keep their order but for a moment when a datapath flow is set up,
	// so after two more round trips none is still on its way.
	for range 2 {
		Eventually(f.t, "the ping is answered", f.next())
	}
	close(f.stop)
	f.sender.Wait()
	_ = f.pinger.conn.Close()
	f.mu.Lock()
	defer f.mu.Unlock()
	loss.SendErr = f.sendErr
	first := -1
	for i, sent := range f.sent {
		switch {
		case f.answered[i] && first >= 0:
			loss.Gap, first = max(loss.Gap, sent.Sub(f.sent[first])), -1
		case !f.answered[i] && i < loss.Sent:
			if loss.Lost == 0 {
				loss.FirstLost = sent.UTC().Format("15:04:05.000")
			}
			loss.Lost++
			if first < 0 {
				first = i
			}
		}
	}
	return loss
}
