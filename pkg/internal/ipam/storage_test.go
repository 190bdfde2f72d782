package ipam

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectStorageFault(t *testing.T, s *Store, cause string) {
	t.Helper()
	want := "cannot write leases in " + s.dir + ": " + cause
	for range 2 {
		if err := s.CheckStorage(); err == nil || err.Error() != want {
			t.Errorf("the check gives %v in place of %s", err, want)
		}
	}
}

func TestStorageCheckWritesNothingWhileAllIsWell(t *testing.T) {
	parent := t.TempDir()
	must(t, open(t, filepath.Join(parent, "networks", "plait")).CheckStorage())
	if entries, _ := os.ReadDir(parent); len(entries) > 0 {
		t.Errorf("the check made %v", entries)
	}
}

func TestStorageCheckFindsAFileInTheFoldersWay(t *testing.T) {
	obstacle := filepath.Join(t.TempDir(), "networks")
	s := open(t, filepath.Join(obstacle, "plait"))
	must(t, os.WriteFile(obstacle, nil, 0o700))
	expectStorageFault(t, s, "not a directory")
	must(t, os.Remove(obstacle))
	must(t, s.CheckStorage())
}

func TestStorageCheckFindsAFolderWithoutWritePermission(t *testing.T) {
	dir := t.TempDir()
	must(t, os.Chmod(filepath.Dir(dir), 0o755))
	must(t, os.Chmod(dir, 0o555))
	// Root ignores permissions. The check goes by the real user id, so only that has to change.
	if os.Getuid() == 0 {
		const nobody, unchanged = 65534, -1
		must(t, syscall.Setresuid(nobody, unchanged, unchanged))
		defer func() { must(t, syscall.Setresuid(0, unchanged, unchanged)) }()
	}
	expectStorageFault(t, open(t, dir), "permission denied")
	expectStorageFault(t, open(t, filepath.Join(dir, "missing")), "permission denied")
}

func TestStorageCheckTriesTheDiskAfterALeaseHasFailed(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	// Directories in the way of both files stand for a disk that takes no writes.
	leasePath := filepath.Join(dir, "10.0.0.18")
	probePath := filepath.Join(dir, probeName)
	must(t, os.Mkdir(leasePath, 0o700))
	must(t, os.Mkdir(probePath, 0o700))
	must(t, s.CheckStorage())

	if _, err := lease(s, 1, subnets); err == nil {
		t.Fatal("the lease was written")
	}
	expectStorageFault(t, s, "is a directory")

	must(t, os.Remove(leasePath))
	must(t, os.Remove(probePath))
	must(t, s.CheckStorage())
	if entries, _ := os.ReadDir(dir); len(entries) > 0 {
		t.Errorf("the check left %v", entries)
	}
}
