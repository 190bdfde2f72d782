package wireguard

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/plait-net/plait/pkg/internal/atomicfile"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// The private key is kept in a file, so that peers still know it after a reboot or the loss of the device.
// The file also says that the node has encrypted before, and so must not fall back to plaintext.
const (
	stateDirMode = 0o700
	keyFileMode  = 0o600
)

func keyFile(stateDir string) string { return filepath.Join(stateDir, "wireguard.key") }

func readKey(path string) (key wgtypes.Key, ok bool) {
	text, _ := os.ReadFile(path)
	key, err := wgtypes.ParseKey(strings.TrimSpace(string(text)))
	return key, err == nil && key != wgtypes.Key{}
}

func writeKey(path string, key wgtypes.Key) error {
	err := os.MkdirAll(filepath.Dir(path), stateDirMode)
	if err == nil {
		err = atomicfile.Write(path, []byte(key.String()+"\n"), keyFileMode)
	}
	if err != nil {
		return fmt.Errorf("save the WireGuard key: %w", err)
	}
	return nil
}

// privateKey returns the keeper's key. Without one, it takes the device's, or else makes one.
func (k *Keeper) privateKey(ofDevice wgtypes.Key) (key wgtypes.Key, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.key == (wgtypes.Key{}) {
		k.key = ofDevice
	}
	if k.key == (wgtypes.Key{}) {
		k.key, err = wgtypes.GeneratePrivateKey()
	}
	return k.key, err
}

// publish notes that the device works with a key, and keeps the file.
func (k *Keeper) publish(key wgtypes.Key, index int, out *keep.Outcome) {
	k.mu.Lock()
	k.state = State{Key: cluster.Key(key.PublicKey()), Index: index}
	k.mu.Unlock()

	k.fileMu.Lock()
	defer k.fileMu.Unlock()
	latest, _ := k.privateKey(key) // a rotation may have come in between
	if saved, _ := readKey(k.keyFile); saved == latest {
		return
	}
	if err := writeKey(k.keyFile, latest); err != nil {
		out.Warn("%v; the node will have another after a reboot", err)
		return
	}
	out.Changed("wrote %s", k.keyFile)
}

// Rotate makes a new key, which the next Keep gives to the device. It returns the public one.
func (k *Keeper) Rotate() (cluster.Key, error) {
	key, err := wgtypes.GeneratePrivateKey()
	if err != nil {
		return cluster.Key{}, err
	}
	k.fileMu.Lock()
	defer k.fileMu.Unlock()
	if err := writeKey(k.keyFile, key); err != nil {
		return cluster.Key{}, err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.key = key
	return cluster.Key(key.PublicKey()), nil
}

func (k *Keeper) forgetKey() error {
	k.fileMu.Lock()
	defer k.fileMu.Unlock()
	k.mu.Lock()
	k.key = wgtypes.Key{}
	k.state = State{}
	k.mu.Unlock()
	// On a read-only file system, even removing a missing file is an error.
	if _, err := os.Lstat(k.keyFile); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return os.Remove(k.keyFile)
}
