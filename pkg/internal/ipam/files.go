package ipam

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/atomicfile"
)

const (
	dirMode  = 0o755
	fileMode = 0o600
	// maxLeaseSize is in bytes. A larger file counts as damaged.
	maxLeaseSize = 4096
)

// temporaryName matches a lease's file before its rename: a dot, the address, and a random number.
var temporaryName = regexp.MustCompile(`^\.[0-9a-f]+[.:][0-9a-f.:]+$`)

// Path returns the file of a lease.
func (s *Store) Path(addr netip.Addr) string {
	return filepath.Join(s.dir, addr.String())
}

// readLease returns the holder that a file names, or the zero holder if the file is missing or damaged.
func readLease(path string) api.Attachment {
	info, err := os.Lstat(path)
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxLeaseSize {
		return api.Attachment{}
	}
	data, _ := os.ReadFile(path)
	text := string(data)
	words := strings.Fields(text)
	if len(words) != 2 || strings.Contains(text, "\x00") {
		return api.Attachment{}
	}
	return api.Attachment{ContainerID: words[0], IfName: words[1]}
}

// write stores a lease for each address. It records a failure for CheckStorage.
func (s *Store) write(holder api.Attachment, addrs []netip.Addr) error {
	if err := s.writeFiles(holder, addrs); err != nil {
		s.writeFailed.Store(true)
		return fmt.Errorf("write the lease for %v in %s: %w", addrs, s.dir, err)
	}
	return nil
}

func (s *Store) writeFiles(holder api.Attachment, addrs []netip.Addr) error {
	if err := os.MkdirAll(s.dir, dirMode); err != nil {
		return err
	}
	content := []byte(holder.ContainerID + "\r\n" + holder.IfName)
	for _, addr := range addrs {
		if err := atomicfile.Write(s.Path(addr), content, fileMode); err != nil {
			return err
		}
	}
	return syncDir(s.dir)
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// removeLease fails only if the file is still there. On a read-only
// file system, even removing a missing file gives an error.
func removeLease(path string) error {
	removeErr := os.Remove(path)
	if removeErr == nil {
		return nil
	}
	if _, err := os.Lstat(path); err != nil {
		return nil
	}
	return removeErr
}

// lastReservedPath returns the file that holds the latest address leased in a pod's first or second subnet.
func (s *Store) lastReservedPath(subnetIndex int) string {
	return filepath.Join(s.dir, "last_reserved_ip."+strconv.Itoa(subnetIndex))
}

// readLastReserved returns the invalid address if the file is missing or damaged.
func (s *Store) readLastReserved(subnetIndex int) netip.Addr {
	text, _ := os.ReadFile(s.lastReservedPath(subnetIndex))
	addr, _ := netip.ParseAddr(strings.TrimSpace(string(text)))
	return addr
}

// writeLastReserved ignores a failure, since the file only says where the next search starts.
func (s *Store) writeLastReserved(subnetIndex int, addr netip.Addr) {
	_ = os.WriteFile(s.lastReservedPath(subnetIndex), []byte(addr.String()), fileMode)
}
