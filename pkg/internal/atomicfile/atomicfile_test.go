package atomicfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestErrorsHoldNoTemporaryName(t *testing.T) {
	dir := t.TempDir()
	missing := filepath.Join(dir, "missing")
	occupied := filepath.Join(dir, "occupied")
	if err := os.Mkdir(occupied, 0o755); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{
		filepath.Join(missing, "file"): "open a temporary file in " + missing + ": no such file or directory",
		occupied:                       "rename a temporary file to " + occupied + ": file exists",
	} {
		writeErr := Write(path, []byte("text"), 0o600)
		replaceErr := Replace(path, strings.NewReader("text"), 0o600, nil)
		for _, err := range []error{writeErr, replaceErr} {
			// The agent recognises a storage fault by the error's type.
			if !errors.As(err, new(*fs.PathError)) || err.Error() != want {
				t.Errorf("the error is %v in place of %s", err, want)
			}
		}
	}
	if entries, _ := os.ReadDir(dir); len(entries) != 1 {
		t.Errorf("the directory holds %v", entries)
	}
}
