package host

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"reflect"
	"time"

	"github.com/plait-net/plait/pkg/internal/keep"
)

const (
	// confMode is the loosest mode that the conflist may have.
	confMode fs.FileMode = 0o600
	// writeGracePeriod is how long a conflist that cannot be parsed must stay the same before
	// it counts as damaged. Until then another installer may be writing it in place.
	writeGracePeriod = 2 * time.Second
)

var errConfChanged = errors.New("another program has just changed it")

// confFile keeps the conflist, which the installers of service meshes edit too.
type confFile struct {
	// lastGood is the file as it was when it could last be parsed, or nil.
	// If the file is lost, other programs' entries are restored from it.
	lastGood object
	lastMode fs.FileMode

	// broken is the text that could not be parsed, first seen at brokenSince.
	broken      []byte
	brokenSince time.Time

	// right is what the last look found, if that needed no change. It spares the next look the parser.
	right judgedConf
}

type judgedConf struct {
	text string
	own  ownEntries
}

// keep writes the file only if Plait's entries in it are wrong, however it is formatted.
func (c *confFile) keep(path string, own ownEntries, out *keep.Outcome) error {
	text, err := os.ReadFile(path)
	missing := errors.Is(err, fs.ErrNotExist)
	if err != nil && !missing {
		return err
	}
	mode := c.modeFor(path)
	if !missing && c.right == (judgedConf{text: string(text), own: own}) {
		c.lastMode = mode
		tightenMode(path, mode, out)
		return nil
	}
	c.right = judgedConf{}
	have, parseErr := parseObject(text)
	unparsable := parseErr != nil && !missing
	if unparsable && c.mayBeHalfWritten(text) {
		if c.lastGood == nil {
			return fmt.Errorf("%w the CNI configuration: another program may be writing %s", keep.ErrPending, path)
		}
		return nil
	}
	c.brokenSince = time.Time{}

	base := have
	if parseErr != nil {
		base = c.lastGood
	}
	want := own.mergeInto(base)
	c.lastGood = want
	c.lastMode = mode
	if reflect.DeepEqual(have, want) {
		c.right = judgedConf{text: string(text), own: own}
		tightenMode(path, mode, out)
		return nil
	}

	err = writeConf(path, text, want, mode)
	if errors.Is(err, errConfChanged) {
		return nil // the next call starts from that program's text
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	out.Changed("wrote %s", path)
	return nil
}

// modeFor returns the mode that the file should have: its own, or its last, without what is looser than confMode.
func (c *confFile) modeFor(path string) fs.FileMode {
	info, err := os.Stat(path)
	switch {
	case err == nil:
		return info.Mode() & confMode
	case c.lastGood != nil:
		return c.lastMode
	}
	return confMode
}

// mayBeHalfWritten reports whether a text that cannot be parsed is younger than writeGracePeriod.
func (c *confFile) mayBeHalfWritten(text []byte) bool {
	if c.brokenSince.IsZero() || !bytes.Equal(text, c.broken) {
		c.broken = text
		c.brokenSince = time.Now()
	}
	return time.Since(c.brokenSince) < writeGracePeriod
}

// tightenMode sets the mode in place, which wakes no installer that watches the file.
func tightenMode(path string, mode fs.FileMode, out *keep.Outcome) {
	info, err := os.Stat(path)
	if err != nil {
		return
	}
	excessPermissions := info.Mode().Perm() &^ confMode
	if excessPermissions == 0 {
		return
	}
	if err := os.Chmod(path, mode); err != nil {
		out.Warn("%s is open to other users: %v", path, err)
		return
	}
	// Other installers routinely save the file with a mode of their own, so this alone is not reported as a repair.
	out.Expected = len(out.Changes) == 0
	out.Changed("set the mode of %s to %o", path, mode)
}

// writeConf replaces the file, unless it no longer holds the original text that was read from it.
func writeConf(path string, original []byte, conflist object, mode fs.FileMode) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(conflist); err != nil {
		return err
	}
	checkUnchanged := func() error {
		current, _ := os.ReadFile(path)
		if !bytes.Equal(current, original) {
			return errConfChanged
		}
		return nil
	}
	return replaceFile(path, bytes.NewReader(text.Bytes()), mode, checkUnchanged)
}
