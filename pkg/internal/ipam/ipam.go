// Package ipam leases addresses, and stores them as host-local does: one file
// per address, named by it, that holds a container id and an interface name.
package ipam

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/plait-net/plait/pkg/api"
)

// maxSubnets is how many subnets a pod has at most: one of each address family.
const maxSubnets = 2

// Store is a directory of leases. It expects to be the only writer.
type Store struct {
	dir string
	// writeFailed is true from a failed write until CheckStorage finds that the disk works.
	writeFailed atomic.Bool

	mu sync.Mutex
	// leases has the holder of each address. That of a damaged file is zero.
	leases map[netip.Addr]api.Attachment
	// lastReserved is the latest address leased in each of a pod's subnets.
	lastReserved [maxSubnets]netip.Addr
	// recentlyFreed has the latest addresses released, oldest first.
	recentlyFreed []netip.Addr
}

// Open reads the leases in dir.
func Open(dir string) (*Store, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the leases: %w", err)
	}
	s := &Store{dir: dir, leases: map[netip.Addr]api.Attachment{}}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if addr, err := netip.ParseAddr(entry.Name()); err == nil {
			s.leases[addr] = readLease(path)
		} else if temporaryName.MatchString(entry.Name()) {
			_ = os.Remove(path) // a write that was cut short
		}
	}
	for i := range maxSubnets {
		s.lastReserved[i] = s.readLastReserved(i)
	}
	return s, nil
}

// Leases returns the holder of each address. That of a damaged file is zero.
func (s *Store) Leases() map[netip.Addr]api.Attachment {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.leases)
}

// Save writes the leases of reserved addresses, and returns when they are on disk.
func (s *Store) Save(holder api.Attachment, addrs []netip.Addr) error {
	if err := s.write(holder, addrs); err != nil {
		return err
	}
	for i, addr := range addrs {
		s.writeLastReserved(i, addr)
	}
	return nil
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

// Release frees addresses. One whose file cannot be removed stays leased.
func (s *Store) Release(addrs ...netip.Addr) error {
	var errs []error
	for _, addr := range addrs {
		if err := removeLease(s.Path(addr)); err != nil {
			errs = append(errs, fmt.Errorf("release %s: %w", addr, err))
			continue
		}
		s.markFree(addr)
	}
	return errors.Join(errs...)
}

// Remove deletes the leases in dir, and dir itself if it holds nothing else.
func Remove(dir string) error {
	s, err := Open(dir)
	if err != nil {
		return err
	}
	leased := slices.Collect(maps.Keys(s.leases))
	err = s.Release(leased...)
	for i := range maxSubnets {
		_ = os.Remove(s.lastReservedPath(i))
	}
	_ = os.Remove(filepath.Join(dir, probeName))
	_ = os.Remove(dir)
	return err
}
