package ipam

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/plait-net/plait/pkg/api"
)

func open(t *testing.T, dir string) *Store {
	t.Helper()
	s, err := Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func holder(i int) api.Attachment {
	return api.Attachment{ContainerID: fmt.Sprint("c", i), IfName: "eth0"}
}

func lease(s *Store, i int, subnets []netip.Prefix) ([]netip.Addr, error) {
	addrs, err := s.Reserve(holder(i), subnets)
	if err != nil {
		return nil, err
	}
	return addrs, s.Save(holder(i), addrs)
}

var subnets = []netip.Prefix{netip.MustParsePrefix("10.0.0.16/29"), netip.MustParsePrefix("fd00::/64")}

func TestNoAddressIsLeasedTwiceAndNoneIsLost(t *testing.T) {
	dir, random := t.TempDir(), rand.New(rand.NewPCG(1, 0))
	s := open(t, dir)
	var held [][]netip.Addr
	for i := range 300 {
		switch choice := random.IntN(10); {
		case choice == 0:
			s = open(t, dir)
		case choice < 4 && len(held) > 0:
			j := random.IntN(len(held))
			if err := s.Release(held[j]...); err != nil {
				t.Fatal(err)
			}
			held = slices.Delete(held, j, j+1)
		default:
			addrs, err := lease(s, i, subnets)
			if errors.As(err, new(FullError)) && len(held) == 5 {
				continue
			}
			must(t, err)
			lastByte := addrs[0].As4()[3]
			if slices.Contains(slices.Concat(held...), addrs[0]) || lastByte < 18 || lastByte > 22 {
				t.Fatalf("with %v held, the lease is %v", held, addrs)
			}
			held = append(held, addrs)
		}
		if s.Free(subnets) != 5-len(held) || len(s.Leases()) != 2*len(held) {
			t.Fatalf("with %v held, %d are free and %v leased", held, s.Free(subnets), s.Leases())
		}
	}
}

func TestAddressThatHasRestedLongestIsReusedFirst(t *testing.T) {
	s := open(t, t.TempDir())
	var addrs []netip.Addr
	for i := range 5 {
		leased, _ := lease(s, i, subnets[:1])
		addrs = append(addrs, leased...)
	}
	err := s.Release(addrs[3], addrs[0])
	if next, failure := lease(s, 9, subnets[:1]); err != nil || failure != nil || next[0] != addrs[3] {
		t.Errorf("the next lease is %v in place of %s: %v", next, addrs[3], errors.Join(err, failure))
	}
}

func TestRemoveSparesFilesThatAreNoLeases(t *testing.T) {
	dir := t.TempDir()
	_, err := lease(open(t, dir), 1, subnets)
	for _, name := range []string{".10.0.0.19123456", ".profile", "notes"} {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
	}
	err = errors.Join(err, Remove(dir))
	if left, _ := os.ReadDir(dir); err != nil || fmt.Sprint(left) != "[- .profile - notes]" {
		t.Errorf("%v is left: %v", left, err)
	}
}
