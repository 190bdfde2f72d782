package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
)

// directory knows who listens where in one lab.
type directory struct {
	mu      sync.Mutex
	servers []*Host
	// backends has the echo service behind each address and port of a Service.
	backends map[netip.AddrPort]netip.AddrPort
}

func (d *directory) addServer(h *Host) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.servers = append(d.servers, h)
}

func (d *directory) removeServer(h *Host) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.servers = slices.DeleteFunc(d.servers, func(server *Host) bool { return server == h })
}

func (d *directory) addBackend(front, backend netip.AddrPort) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.backends[front] = backend
}

// find returns the host that serves an address, or nil, and the address under which it does.
func (d *directory) find(to netip.AddrPort) (*Host, netip.AddrPort) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if backend, ok := d.backends[to]; ok {
		to = backend
	}
	for _, server := range d.servers {
		if server.has(to.Addr()) {
			return server, to
		}
	}
	return nil, to
}

// has asks the kernel, since Addresses lacks gateways and outlives a DEL.
func (h *Host) has(addr netip.Addr) bool {
	var assigned []net.Addr
	err := h.Do(func() (err error) {
		assigned, err = net.InterfaceAddrs()
		return err
	})
	isAddr := func(a net.Addr) bool { return netip.MustParsePrefix(a.String()).Addr() == addr }
	return err == nil && slices.ContainsFunc(assigned, isAddr)
}

// Listening returns an error unless the echo service behind an address answers its own host, where no policy applies.
func (h *Host) Listening(protocol string, to netip.AddrPort) error {
	server, own := h.directory.find(to)
	if server == nil {
		return fmt.Errorf("no host serves %s", to)
	}
	if _, err := server.Ask(protocol, own); err != nil {
		return fmt.Errorf("%s does not listen at %s: %w", server.Name, own, err)
	}
	return nil
}

// TimedOut reports whether an error says that nothing came back, not even a refusal.
func TimedOut(err error) bool {
	var failure net.Error
	return errors.As(err, &failure) && failure.Timeout()
}

// Unanswered makes one call, and returns an error unless it times out. Over TCP, a handshake is an answer.
func (h *Host) Unanswered(protocol string, to netip.AddrPort) (err error) {
	if protocol == "tcp" {
		err = h.Handshake(to)
	} else {
		_, err = h.Ask(protocol, to)
	}
	if err == nil {
		return fmt.Errorf("%s reaches %s over %s", h.Name, to, protocol)
	}
	return Expect(TimedOut(err), "%s calls %s over %s, and in place of a timeout gets: %v", h.Name, to, protocol, err)
}

// Denied makes one call, and returns an error unless it times out although an echo service listens there.
func (h *Host) Denied(protocol string, to netip.AddrPort) error {
	return errors.Join(h.Unanswered(protocol, to), h.Listening(protocol, to))
}

// MustNotReach checks that calls to an echo service are denied, over both TCP and UDP.
func (h *Host) MustNotReach(to netip.AddrPort) {
	h.t.Helper()
	var calls sync.WaitGroup
	var tcpErr, udpErr error
	calls.Go(func() { tcpErr = h.Denied("tcp", to) })
	calls.Go(func() { udpErr = h.Denied("udp", to) })
	calls.Wait()
	Must(h.t, errors.Join(tcpErr, udpErr))
}
