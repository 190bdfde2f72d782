// Package ipam leases addresses, and stores them as host-local does: one file
// per address, named by it, that holds a container id and an interface name.
package ipam

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host/atomicfile"
)

// FullError says that a subnet has no free address.
type FullError struct {
	Subnet netip.Prefix
}

func (e FullError) Error() string {
	return fmt.Sprintf("subnet %s is full: all %d of its pod addresses are leased", e.Subnet, capacity(e.Subnet))
}

// Store is a directory of leases. It expects to be the only writer.
type Store struct {
	dir string
	// writeFailed is true from a failed write until CheckStorage finds that the disk works.
	writeFailed atomic.Bool

	mu sync.Mutex
	// leases has the zero holder for a damaged file.
	leases map[netip.Addr]api.Attachment
	// last is the latest address leased in each of a pod's subnets.
	last [2]netip.Addr
	// freed has the latest addresses released, oldest first.
	freed []netip.Addr
}

const (
	dirMode  = 0o755
	fileMode = 0o600
)

// resting is how many released addresses are passed over while others are free.
const resting = 64

var temporary = regexp.MustCompile(`^\.[0-9a-f]+[.:][0-9a-f.:]+$`)

// Open reads the leases in dir.
func Open(dir string) (*Store, error) {
	s := &Store{dir: dir, leases: map[netip.Addr]api.Attachment{}}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the leases: %w", err)
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if addr, err := netip.ParseAddr(entry.Name()); err == nil {
			s.leases[addr] = readLease(path)
		} else if temporary.MatchString(entry.Name()) {
			_ = os.Remove(path) // a write that was cut short
		}
	}
	for i := range s.last {
		text, _ := os.ReadFile(s.cursor(i))
		s.last[i], _ = netip.ParseAddr(strings.TrimSpace(string(text)))
	}
	return s, nil
}

func readLease(path string) api.Attachment {
	if info, err := os.Lstat(path); err != nil || !info.Mode().IsRegular() || info.Size() > 4096 {
		return api.Attachment{}
	}
	text, _ := os.ReadFile(path)
	words := strings.Fields(string(text))
	if len(words) != 2 || strings.ContainsRune(string(text), 0) {
		return api.Attachment{}
	}
	return api.Attachment{ContainerID: words[0], IfName: words[1]}
}

func (s *Store) cursor(i int) string {
	return filepath.Join(s.dir, "last_reserved_ip."+strconv.Itoa(i))
}

// Path returns the file of a lease.
func (s *Store) Path(addr netip.Addr) string { return filepath.Join(s.dir, addr.String()) }

// Leases returns the holder of each address. That of a damaged file is zero.
func (s *Store) Leases() map[netip.Addr]api.Attachment {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.leases)
}

// Save returns when reserved addresses are on disk.
func (s *Store) Save(holder api.Attachment, addrs []netip.Addr) error {
	if err := s.write(holder, addrs); err != nil {
		return err
	}
	for i, addr := range addrs {
		_ = os.WriteFile(s.cursor(i), []byte(addr.String()), fileMode) // only a hint
	}
	return nil
}

// Reserve takes an address in each of at most two subnets. No pod may use them before Save.
func (s *Store) Reserve(holder api.Attachment, subnets []netip.Prefix) ([]netip.Addr, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	addrs := make([]netip.Addr, len(subnets))
	for i, subnet := range subnets {
		if addrs[i] = s.next(subnet, s.last[i]); !addrs[i].IsValid() {
			return nil, FullError{subnet}
		}
	}
	for i, addr := range addrs {
		s.leases[addr], s.last[i] = holder, addr
	}
	return addrs, nil
}

// next goes round the subnet from the last lease. If only addresses that were
// just released are free, it takes the one that has rested longest.
func (s *Store) next(subnet netip.Prefix, addr netip.Addr) (best netip.Addr) {
	rank := map[netip.Addr]int{}
	for i, freed := range s.freed {
		rank[freed] = i + 1
	}
	for range capacity(subnet) {
		if addr = addr.Next(); !usable(subnet, addr) {
			addr = subnet.Addr().Next().Next()
		}
		switch _, taken := s.leases[addr]; {
		case taken:
		case rank[addr] == 0:
			return addr
		case !best.IsValid() || rank[addr] < rank[best]:
			best = addr
		}
	}
	return best
}

// usable leaves out a subnet's first address, its gateway, and IPv4's broadcast address.
func usable(subnet netip.Prefix, addr netip.Addr) bool {
	return subnet.Contains(addr) && subnet.Addr().Next().Less(addr) && (addr.Is6() || subnet.Contains(addr.Next()))
}

func capacity(subnet netip.Prefix) int {
	switch bits := subnet.Addr().BitLen() - subnet.Bits(); {
	case bits > 30:
		return math.MaxInt32
	case subnet.Addr().Is4():
		return max(1<<bits-3, 0)
	default:
		return max(1<<bits-2, 0)
	}
}

// Free returns how many more pods the subnets can hold.
func (s *Store) Free(subnets []netip.Prefix) (least int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, subnet := range subnets {
		free := capacity(subnet)
		for addr := range s.leases {
			if usable(subnet, addr) {
				free--
			}
		}
		if i == 0 || free < least {
			least = free
		}
	}
	return least
}

// Claim makes sure that addresses which are in use are leased, and reports
// whether it had to write their files. They count as leased even if that fails.
func (s *Store) Claim(holder api.Attachment, addrs []netip.Addr) (written bool, err error) {
	s.mu.Lock()
	for _, addr := range addrs {
		s.leases[addr] = holder
	}
	s.mu.Unlock()
	for _, addr := range addrs {
		if readLease(s.Path(addr)) != holder {
			return true, s.write(holder, addrs)
		}
	}
	return false, nil
}

func (s *Store) write(holder api.Attachment, addrs []netip.Addr) error {
	err := os.MkdirAll(s.dir, dirMode)
	for _, addr := range addrs {
		if err == nil {
			err = atomicfile.Write(s.Path(addr), []byte(holder.ContainerID+"\r\n"+holder.IfName), fileMode)
		}
	}
	if err == nil {
		err = syncDir(s.dir)
	}
	if err != nil {
		s.writeFailed.Store(true)
		return fmt.Errorf("write the lease for %v in %s: %w", addrs, s.dir, err)
	}
	return nil
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// Remove deletes the leases in dir, and dir itself if it holds nothing else.
func Remove(dir string) error {
	s, err := Open(dir)
	if err != nil {
		return err
	}
	err = s.Release(slices.Collect(maps.Keys(s.leases))...)
	for _, path := range []string{s.cursor(0), s.cursor(1), filepath.Join(dir, probeName), dir} {
		_ = os.Remove(path)
	}
	return err
}

// Release frees addresses. One whose file cannot be removed stays leased.
func (s *Store) Release(addrs ...netip.Addr) (err error) {
	for _, addr := range addrs {
		if failure := os.Remove(s.Path(addr)); failure != nil {
			if _, gone := os.Lstat(s.Path(addr)); gone == nil {
				err = errors.Join(err, fmt.Errorf("release %s: %w", addr, failure))
				continue
			}
		}
		s.mu.Lock()
		delete(s.leases, addr)
		s.freed = append(s.freed[max(0, len(s.freed)+1-resting):], addr)
		s.mu.Unlock()
	}
	return err
}
