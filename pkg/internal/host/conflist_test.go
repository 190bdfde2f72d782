package host

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

var withPortmap = ownEntries{socket: api.DefaultSocket, portmap: true}

// conflistOf returns a conflist, with short names for some of its entries.
func conflistOf(entries string) string {
	entries = strings.NewReplacer(
		"PLAIT", `{"type": "plait-cni", "capabilities": {"bandwidth": true}}`,
		"PORTMAP", `{"type": "portmap", "capabilities": {"portMappings": true}}`,
		"MESH", `{"type": "mesh", "uid": 18446744073709551615, "nested": {"list": [1.50, null, "<"]}}`,
	).Replace(entries)
	return `{"cniVersion": "1.0.0", "name": "plait", "disableGC": true, "plugins": [` + entries + `]}`
}

func mustParse(t *testing.T, text string) object {
	t.Helper()
	parsed, err := parseObject([]byte(text))
	if err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return parsed
}

func mustWrite(t *testing.T, path, text string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

func TestOnlyPlaitsOwnEntriesAreRepaired(t *testing.T) {
	const operators = `{"type": "bandwidth", "ingressRate": 8, "ingressBurst": 8}`
	const firstRelease = `{"type": "plait-cni"}, PORTMAP, {"type": "bandwidth", "capabilities": {"bandwidth": true}}`
	for have, want := range map[string]string{
		`PLAIT, MESH, PORTMAP`:          `PLAIT, MESH, PORTMAP`,
		`MESH, {"type": "a"}`:           `PLAIT, PORTMAP, MESH, {"type": "a"}`,
		`MESH, PORTMAP, PLAIT, PORTMAP`: `PLAIT, MESH, PORTMAP`,
		`PLAIT, null, 7, {}, MESH`:      `PLAIT, PORTMAP, MESH`,
		`PLAIT, PORTMAP, ` + operators:  `PLAIT, PORTMAP, ` + operators,
		firstRelease + `, MESH`:         `PLAIT, PORTMAP, MESH`,
	} {
		path := filepath.Join(t.TempDir(), "10-plait.conflist")
		mustWrite(t, path, conflistOf(have))
		if err := new(confFile).keep(path, withPortmap, new(keep.Outcome)); err != nil {
			t.Fatal(err)
		}
		if now := readObject(path); !reflect.DeepEqual(now, mustParse(t, conflistOf(want))) {
			t.Errorf("%s became %v in place of %s", have, now, want)
		}
	}
}

func TestConflistIsLeftAloneWhileSomeoneWritesIt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "10-plait.conflist")
	synctest.Test(t, func(t *testing.T) {
		var file confFile
		var out keep.Outcome
		whole := conflistOf("PLAIT, PORTMAP, MESH")
		for length := range len(whole) + 1 {
			mustWrite(t, path, whole[:length])
			err := file.keep(path, withPortmap, &out)
			if pending := errors.Is(err, keep.ErrPending); pending != (length < len(whole)) || len(out.Changes) > 0 {
				t.Fatalf("after %d bytes: %v, %q", length, err, out.Changes)
			}
			time.Sleep(writeGracePeriod / 2)
		}

		// A writer that died leaves the file broken.
		mustWrite(t, path, whole[:20])
		for range 2 {
			if err := file.keep(path, withPortmap, &out); err != nil {
				t.Fatal(err)
			}
			time.Sleep(writeGracePeriod)
		}
		if now := readObject(path); !reflect.DeepEqual(now, mustParse(t, whole)) {
			t.Errorf("the file came back as %v", now)
		}
	})
}

func TestRepairGivesWayToAChangeMadeSinceTheFileWasRead(t *testing.T) {
	path := filepath.Join(t.TempDir(), "10-plait.conflist")
	theirs := conflistOf("MESH")
	mustWrite(t, path, theirs)
	err := writeConf(path, []byte(conflistOf("")), withPortmap.mergeInto(nil), confMode)
	now, _ := os.ReadFile(path)
	if !errors.Is(err, errConfChanged) || string(now) != theirs {
		t.Errorf("%v, and the file holds %s", err, now)
	}
}

func TestFileAheadIsARivalUnlessItLeadsToPlait(t *testing.T) {
	plait := conflistOf("PLAIT, MESH")
	for text, rival := range map[string]bool{
		plait: false,
		`{"type": "multus", "delegates": [` + plait + `]}`:                        false,
		`{"plugins": [{"type": "multus", "delegates": [{"type": "plait-cni"}]}]}`: false,
		`{"type": "multus", "clusterNetwork": "plait"}`:                           false,
		`{"type": "multus-shim", "clusterNetwork": "/host/10-plait.conflist"}`:    false,
		`{"type": "multus-shim", "clusterNetwork": "/host/02-mesh.conflist"}`:     false,

		`{"type": "multus-shim", "clusterNetwork": "/host/00-first.conf"}`:             true,
		`{"type": "multus", "delegates": [{"type": "flannel"}, ` + plait + `]}`:        true,
		`{"type": "multus", "clusterNetwork": "calico", "delegates": [` + plait + `]}`: true,
		`{"type": "multus", "delegates": []}`:                                          true,
		`{"name": "plait", "type": "bridge"}`:                                          true,
		`{`:                                                                            true,
	} {
		dir := t.TempDir()
		mustWrite(t, filepath.Join(dir, "00-first.conf"), text)
		mustWrite(t, filepath.Join(dir, "02-mesh.conflist"), plait)
		if _, found := FindRival(filepath.Join(dir, "10-plait.conflist")); found != rival {
			t.Errorf("%s is a rival: %t", text, found)
		}
	}
}

// A repair that needed another would go on for ever.
func FuzzConflist(f *testing.F) {
	f.Add(conflistOf("MESH, PORTMAP, 7, PLAIT"))
	f.Add(`{"plugins": {"type": 1}}`)
	f.Fuzz(func(t *testing.T, text string) {
		have, _ := parseObject([]byte(text))
		saved, err := json.Marshal(withPortmap.mergeInto(have))
		if err != nil {
			t.Fatal(err)
		}
		repaired := mustParse(t, string(saved))
		if !reflect.DeepEqual(withPortmap.mergeInto(repaired), repaired) || !leadsToPlait(firstPlugin(repaired), "") {
			t.Errorf("%q is repaired to %s", text, saved)
		}
	})
}
