package inspect

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/plait-net/plait/pkg/internal/host"
)

// checkCNI checks that the container runtime finds Plait's configuration and plugin, and no other network first.
func (d *doctor) checkCNI() {
	paths := d.paths()
	d.checkCNIFile(paths.CNIConf)
	d.checkCNIFile(filepath.Join(paths.CNIBinDir, host.PluginName))
	if rival, found := host.FindRival(paths.CNIConf); found {
		d.fail(rival.Remedy+", and recreate the pods that the other network has served", "%s", rival.Problem)
	}
	d.pass("the runtime's first configuration is %s, or delegates to it", paths.CNIConf)
}

func (d *doctor) checkCNIFile(path string) {
	_, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		d.fail(d.repairRemedy(), "%s is missing, so the runtime cannot start pods", path)
	case err != nil:
		d.fail("make that path readable, since the runtime needs it to start pods", "%v", err)
	}
}
