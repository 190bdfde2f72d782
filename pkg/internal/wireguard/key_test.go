package wireguard

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/keep"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// keepKey does what Keep does with the key of a device that works, and returns the public one.
func keepKey(t *testing.T, k *Keeper, ofDevice wgtypes.Key) (cluster.Key, keep.Outcome) {
	t.Helper()
	key, err := k.privateKey(ofDevice)
	must(t, err)
	var out keep.Outcome
	k.publish(key, 1, &out)
	return k.State().Key, out
}

func TestKeyOutlastsTheDeviceInAFileThatOnlyRootReads(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	first, _ := keepKey(t, NewKeeper(dir), wgtypes.Key{})
	for path, want := range map[string]fs.FileMode{dir: 0o700, filepath.Join(dir, "wireguard.key"): 0o600} {
		info, err := os.Stat(path)
		must(t, err)
		if info.Mode().Perm() != want {
			t.Errorf("%s has the mode %s", path, info.Mode())
		}
	}
	for _, ofDevice := range []wgtypes.Key{{}, {8}} {
		k := NewKeeper(dir)
		atStart := k.State().Key
		if again, out := keepKey(t, k, ofDevice); !first.Valid() || atStart != first || again != first || len(out.Changes) > 0 {
			t.Errorf("%s becomes %s and then %s, with the changes %q", first, atStart, again, out.Changes)
		}
	}
}

// A saved key says that the node must never fall back to plaintext.
func TestKeyIsNotSavedBeforeTheDeviceWorks(t *testing.T) {
	dir := t.TempDir()
	k := NewKeeper(dir)
	_, err := k.privateKey(wgtypes.Key{})
	must(t, err)
	if k.State().Key.Valid() || NewKeeper(dir).State().Key.Valid() {
		t.Error("the node has a key")
	}
}

func TestDamagedKeyFileIsRestoredFromTheDevice(t *testing.T) {
	ofDevice := wgtypes.Key{8}
	want := cluster.Key(ofDevice.PublicKey())
	for _, text := range []string{"", "junk", ofDevice.String()[:20], wgtypes.Key{}.String()} {
		dir := t.TempDir()
		must(t, os.WriteFile(keyFile(dir), []byte(text), 0o600))
		k := NewKeeper(dir)
		atStart := k.State().Key
		if key, _ := keepKey(t, k, ofDevice); atStart.Valid() || key != want || NewKeeper(dir).State().Key != want {
			t.Errorf("a file with %q gives %s and then %s", text, atStart, key)
		}
	}
}

func TestRotationIsSavedAtOnceAndShownOnlyWhenTheDeviceHasIt(t *testing.T) {
	dir := t.TempDir()
	k, ofDevice := NewKeeper(dir), wgtypes.Key{8}
	old, _ := keepKey(t, k, ofDevice)
	rotated, err := k.Rotate()
	must(t, err)
	k.publish(ofDevice, 1, new(keep.Outcome)) // by a Keep that began before
	if shown, saved := k.State().Key, NewKeeper(dir).State().Key; rotated == old || shown != old || saved != rotated {
		t.Errorf("from %s to %s: %s is shown, and %s saved", old, rotated, shown, saved)
	}
	if key, _ := keepKey(t, k, ofDevice); key != rotated {
		t.Errorf("the device gets %s, want %s", key, rotated)
	}
}

func TestKeyThatCannotBeSavedWorksWithAWarningAndIsNotRotated(t *testing.T) {
	notAFolder := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(notAFolder, nil, 0o600))
	k := NewKeeper(notAFolder)
	key, out := keepKey(t, k, wgtypes.Key{})
	if !key.Valid() || len(out.Warnings) != 1 {
		t.Errorf("the key is %s, with the warnings %q", key, out.Warnings)
	}
	_, err := k.Rotate()
	if after, _ := keepKey(t, k, wgtypes.Key{}); err == nil || after != key {
		t.Errorf("a rotation leads from %s to %s: %v", key, after, err)
	}
}

func TestForgottenKeyDoesNotComeBack(t *testing.T) {
	dir := t.TempDir()
	k := NewKeeper(dir)
	old, _ := keepKey(t, k, wgtypes.Key{})
	must(t, k.forgetKey())
	must(t, k.forgetKey())
	if k.State() != (State{}) || NewKeeper(dir).State() != (State{}) {
		t.Error("the node still has a key")
	}
	if key, _ := keepKey(t, k, wgtypes.Key{}); key == old {
		t.Error("the node has its old key again")
	}
}
