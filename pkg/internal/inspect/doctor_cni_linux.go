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
	if rival, found := host.FindRival(paths.CNIConf); found {
		e.fail(rival.Remedy+", and recreate the pods that the other network has served", "%s", rival.Problem)
	}
	e.pass("the runtime's first configuration is %s, or delegates to it", paths.CNIConf)
}

func (e *exam) checkAddresses() {
	status, _ := e.status()
	if status.FreeAddresses == 0 {
		e.fail("move pods away, or register the node again with a wider subnet", "%v is full, with %d pods", status.Subnets, status.Pods)
	}
	e.pass("%d are free", status.FreeAddresses)
}
