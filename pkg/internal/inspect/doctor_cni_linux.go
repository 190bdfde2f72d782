package inspect

import (
	"os"
	"path/filepath"

	"github.com/plait-net/plait/pkg/internal/host"
)

func (e *exam) checkCNI() {
	paths := e.paths()
	for _, path := range []string{paths.CNIConf, filepath.Join(paths.CNIBinDir, host.PluginName)} {
		if _, err := os.Stat(path); err != nil {
			e.fail(e.restore(), "%s is missing, so the runtime cannot start pods", path)
		}
	}
	if first := host.Shadow(paths.CNIConf); first != "" {
		e.fail("remove it, and recreate the pods that it has served", "%s sorts ahead of Plait's file, so the runtime uses that network", first)
	}
	e.pass("%s comes first", paths.CNIConf)
}

func (e *exam) checkAddresses() {
	status, _ := e.status()
	if status.FreeAddresses == 0 {
		e.fail("move pods away, or register the node again with a wider subnet", "%v is full, with %d pods", status.Subnets, status.Pods)
	}
	e.pass("%d are free", status.FreeAddresses)
}
