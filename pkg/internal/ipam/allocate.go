package ipam

import (
	"fmt"
	"math"
	"net/netip"

	"github.com/plait-net/plait/pkg/api"
)

// maxRecentlyFreed is how many released addresses are passed over while others are free.
const maxRecentlyFreed = 64

// FullError says that a subnet has no free address.
type FullError struct {
	Subnet netip.Prefix
}

func (e FullError) Error() string {
	return fmt.Sprintf("subnet %s is full: all %d of its pod addresses are leased", e.Subnet, capacity(e.Subnet))
}

// Reserve takes an address in each of at most two subnets. No pod may use them before Save.
func (s *Store) Reserve(holder api.Attachment, subnets []netip.Prefix) ([]netip.Addr, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	addrs := make([]netip.Addr, len(subnets))
	for i, subnet := range subnets {
		addrs[i] = s.nextFree(subnet, s.lastReserved[i])
		if !addrs[i].IsValid() {
			return nil, FullError{Subnet: subnet}
		}
	}
	for i, addr := range addrs {
		s.leases[addr] = holder
		s.lastReserved[i] = addr
	}
	return addrs, nil
}

// nextFree goes round the subnet, starting after last. If only recently freed addresses are
// left, it returns the one that was freed first. If none is left, it returns the invalid address.
func (s *Store) nextFree(subnet netip.Prefix, last netip.Addr) netip.Addr {
	freedOrder := map[netip.Addr]int{}
	for i, addr := range s.recentlyFreed {
		freedOrder[addr] = i
	}
	var oldestFreed netip.Addr
	addr := last
	for range capacity(subnet) {
		addr = addr.Next()
		if !isPodAddress(subnet, addr) {
			addr = gatewayOf(subnet).Next()
		}
		if _, leased := s.leases[addr]; leased {
			continue
		}
		order, isRecent := freedOrder[addr]
		if !isRecent {
			return addr
		}
		if !oldestFreed.IsValid() || order < freedOrder[oldestFreed] {
			oldestFreed = addr
		}
	}
	return oldestFreed
}

func (s *Store) markFree(addr netip.Addr) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.leases, addr)
	s.recentlyFreed = append(s.recentlyFreed, addr)
	if len(s.recentlyFreed) > maxRecentlyFreed {
		s.recentlyFreed = s.recentlyFreed[1:]
	}
}

// Free returns how many more pods the subnets can hold.
func (s *Store) Free(subnets []netip.Prefix) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	least := 0
	for i, subnet := range subnets {
		free := s.countFree(subnet)
		if i == 0 || free < least {
			least = free
		}
	}
	return least
}

func (s *Store) countFree(subnet netip.Prefix) int {
	free := capacity(subnet)
	for addr := range s.leases {
		if isPodAddress(subnet, addr) {
			free--
		}
	}
	return free
}

func gatewayOf(subnet netip.Prefix) netip.Addr {
	return subnet.Addr().Next()
}

// isPodAddress leaves out a subnet's first address, its gateway, and IPv4's broadcast address.
func isPodAddress(subnet netip.Prefix, addr netip.Addr) bool {
	if !subnet.Contains(addr) {
		return false
	}
	isBroadcast := addr.Is4() && !subnet.Contains(addr.Next())
	return gatewayOf(subnet).Less(addr) && !isBroadcast
}

// capacity returns how many pod addresses a subnet has, up to math.MaxInt32.
func capacity(subnet netip.Prefix) int {
	const maxHostBits = 30
	hostBits := subnet.Addr().BitLen() - subnet.Bits()
	if hostBits > maxHostBits {
		return math.MaxInt32
	}
	reserved := 2 // the first address and the gateway
	if subnet.Addr().Is4() {
		reserved++ // the broadcast address
	}
	size := 1 << hostBits
	return max(size-reserved, 0)
}
