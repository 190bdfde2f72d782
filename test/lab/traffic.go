package lab

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

// EchoPort is where Serve listens.
const EchoPort = 8080

// Echo returns the echo service at an address.
func Echo(addr netip.Addr) netip.AddrPort { return netip.AddrPortFrom(addr, EchoPort) }

// Serve answers on EchoPort with the host's name and the address that it sees
// the caller under. Over TCP it then sends back all that it gets.
func (h *Host) Serve() {
	h.t.Helper()
	h.ServeOn(EchoPort)
}

// ServeOn is Serve for any port.
func (h *Host) ServeOn(port int) {
	h.t.Helper()
	Must(h.t, h.Do(func() error {
		for _, family := range []string{"4", "6"} {
			listener, err := net.Listen("tcp"+family, fmt.Sprint(":", port))
			if err != nil {
				return err
			}
			h.own(listener)
			go h.serveTCP(listener)
			socket, err := net.ListenUDP("udp"+family, &net.UDPAddr{Port: port})
			if err != nil {
				return err
			}
			h.own(socket)
			go h.serveUDP(socket, family == "6")
		}
		return nil
	}))
	h.directory.addServer(h)
}

func (h *Host) serveTCP(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		h.own(conn)
		go func() {
			defer conn.Close()
			_, _ = fmt.Fprintln(conn, h.Name, conn.RemoteAddr())
			_, _ = io.Copy(conn, struct{ io.Reader }{conn})
		}()
	}
}

// serveUDP answers from the address that was called, as a DNS server does.
func (h *Host) serveUDP(socket *net.UDPConn, six bool) {
	if six {
		_ = ipv6.NewPacketConn(socket).SetControlMessage(ipv6.FlagDst, true)
	} else {
		_ = ipv4.NewPacketConn(socket).SetControlMessage(ipv4.FlagDst, true)
	}
	buffer, control := make([]byte, 1<<16), make([]byte, 128)
	for {
		n, controlLen, _, from, err := socket.ReadMsgUDPAddrPort(buffer, control)
		if err != nil {
			return
		}
		var called4 ipv4.ControlMessage
		var called6 ipv6.ControlMessage
		_, _ = called4.Parse(control[:controlLen]), called6.Parse(control[:controlLen])
		source := (&ipv4.ControlMessage{Src: called4.Dst}).Marshal()
		if six {
			source = (&ipv6.ControlMessage{Src: called6.Dst}).Marshal()
		}
		_, _, _ = socket.WriteMsgUDPAddrPort(fmt.Appendf(nil, "%s %s\n%s", h.Name, from, buffer[:n]), source, from)
	}
}

// Answer is what an echo service says.
type Answer struct {
	Server string
	// Client is the caller's address as the server sees it.
	Client netip.Addr
}

// attemptTime is how long one exchange of packets may take.
func attemptTime() time.Duration { return Patience() / 40 }

// Dial connects over "tcp" or "udp", from the given port unless that is 0.
func (h *Host) Dial(protocol string, from int, to netip.AddrPort) (net.Conn, error) {
	dialer := net.Dialer{Timeout: attemptTime() * 9 / 10} // less than a SYN's first retransmission
	if from != 0 && protocol == "udp" {
		dialer.LocalAddr = &net.UDPAddr{Port: from}
	} else if from != 0 {
		dialer.LocalAddr = &net.TCPAddr{Port: from}
	}
	return h.DialWith(dialer, protocol, to)
}

// DialWith connects as a dialer says. It waits for the source port to be free: a socket that
// has been closed lives on while another test's new child process still has a copy of it.
func (h *Host) DialWith(dialer net.Dialer, protocol string, to netip.AddrPort) (conn net.Conn, err error) {
	h.t.Helper()
	Eventually(h.t, "the source port is free", func() error {
		err = h.Do(func() error {
			conn, err = dialer.Dial(protocol, to.String())
			return err
		})
		isTaken := errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL)
		return Expect(dialer.LocalAddr == nil || !isTaken, "%v", err)
	})
	return conn, err
}

// Handshake makes one attempt to open a TCP connection, and closes it.
func (h *Host) Handshake(to netip.AddrPort) error {
	conn, err := h.Dial("tcp", 0, to)
	if err == nil {
		_ = conn.Close()
	}
	return err
}

// Ask makes one attempt to call an echo service.
func (h *Host) Ask(protocol string, to netip.AddrPort) (Answer, error) {
	conn, err := h.Dial(protocol, 0, to)
	if err != nil {
		return Answer{}, err
	}
	defer conn.Close()
	size := 20_000 // several full segments
	if protocol == "udp" {
		size = 100
	}
	return Exchange(conn, size)
}

// Exchange sends so many bytes over a new connection to an echo service, and checks that they come back.
func Exchange(conn net.Conn, size int) (Answer, error) {
	limit := attemptTime()
	if _, stream := conn.(*net.TCPConn); stream {
		limit *= 5
	}
	sent := strings.Repeat("plait ", size)[:size]
	_ = conn.SetDeadline(time.Now().Add(limit))
	if _, err := io.WriteString(conn, sent); err != nil {
		return Answer{}, err
	}
	reader, back := bufio.NewReaderSize(conn, 1<<16), make([]byte, size)
	line, err := reader.ReadString('\n')
	if err == nil {
		_, err = io.ReadFull(reader, back)
	}
	if err != nil {
		return Answer{}, err
	}
	server, client, _ := strings.Cut(strings.TrimSpace(line), " ")
	from, err := netip.ParseAddrPort(client)
	damage := Expect(string(back) == sent, "the echo differs from what was sent")
	return Answer{server, from.Addr().Unmap()}, errors.Join(err, damage)
}

// Call waits until an echo service answers over both TCP and UDP, which must agree.
func (h *Host) Call(to netip.AddrPort) Answer {
	h.t.Helper()
	var answers [2]Answer
	for i, protocol := range []string{"udp", "tcp"} {
		Eventually(h.t, fmt.Sprintf("%s reaches %s over %s", h.Name, to, protocol), func() (err error) {
			answers[i], err = h.Ask(protocol, to)
			return err
		})
	}
	if answers[0] != answers[1] {
		h.t.Errorf("%s calls %s: UDP gives %v, but TCP %v", h.Name, to, answers[0], answers[1])
	}
	return answers[1]
}

// MustReach waits until each address answers a ping, since the userspace datapath
// drops the first packet to a peer. From then on ping, TCP and UDP must work at
// the first attempt, and no packet may come twice.
func (h *Host) MustReach(addrs ...netip.Addr) {
	h.t.Helper()
	if len(addrs) == 0 {
		h.t.Fatalf("%s has no address to reach", h.Name)
	}
	for _, addr := range addrs {
		h.WaitPing(addr)
		_, tcpErr := h.Ask("tcp", Echo(addr))
		_, udpErr := h.Ask("udp", Echo(addr))
		if err := errors.Join(h.Ping(addr, 100), tcpErr, udpErr); err != nil {
			h.t.Fatalf("%s cannot reach %s: %v", h.Name, addr, err)
		}
	}
}

// Stream is a TCP connection to an echo service, which carries data until it is stopped.
type Stream struct {
	stop   chan struct{}
	result chan error
}

// Stream starts one.
func (h *Host) Stream(to netip.AddrPort) *Stream {
	h.t.Helper()
	conn, err := h.Dial("tcp", 0, to)
	Must(h.t, err)
	h.own(conn)
	_, err = Exchange(conn, 1)
	Must(h.t, err)
	s := &Stream{make(chan struct{}), make(chan error, 1)}
	go func() {
		defer conn.Close()
		block := make([]byte, 4000)
		for last := false; !last; {
			select {
			case <-s.stop:
				last = true
			case <-time.After(2 * attemptTime() / 1000):
			}
			_ = conn.SetDeadline(time.Now().Add(Patience()))
			_, err := conn.Write(block)
			if err == nil {
				_, err = io.ReadFull(conn, block)
			}
			if err != nil {
				s.result <- fmt.Errorf("the stream from %s to %s broke: %w", h.Name, to, err)
				return
			}
		}
		s.result <- nil
	}()
	return s
}

// Stop makes a last exchange, and returns an error if the stream ever broke.
func (s *Stream) Stop() error {
	close(s.stop)
	return <-s.result
}

// Knock sends a datagram to an echo service, and reports whether it or an earlier one
// is answered or refused within a millisecond.
func Knock(conn net.Conn) bool {
	_ = conn.SetDeadline(time.Now().Add(time.Millisecond))
	_, writeErr := conn.Write([]byte("knock"))
	n, readErr := conn.Read(make([]byte, 200))
	return n > 0 || errors.Is(errors.Join(writeErr, readErr), syscall.ECONNREFUSED)
}
