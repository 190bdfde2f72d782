package settings

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// start takes the first steps of an agent that has a pod, a settings file and nothing saved.
func start(t *testing.T, file string, tunnel ovs.Interface) (config.State, engine.Report) {
	t.Helper()
	dir := t.TempDir()
	flags := &config.Flags{}
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.Register(set)
	flags.RegisterShared(set)
	flags.ConfigFile = filepath.Join(dir, "settings.yaml")
	flags.StateDir = dir
	flags.NodesFile = "nodes.yaml" // with an API server, no tunnel has to wait
	if err := os.WriteFile(flags.ConfigFile, []byte(file), 0o600); err != nil {
		t.Fatal(err)
	}
	deps := enginetest.NewRig().FeatureDeps(flags)
	deps.LogLevel = zap.NewAtomicLevel()
	f, err := Kind.New(deps)
	if err != nil {
		t.Fatal(err)
	}
	in := &engine.Inputs{Pods: make([]pods.Pod, 1), Bridge: bridge.State{Config: &bridge.Config{}, DatabaseErr: keep.ErrPending}}
	f.Step(in, nil)
	in.Bridge = bridge.State{Config: &bridge.Config{Tunnels: plan.Tunnels{plan.TunnelOf(tunnel)}, Datapath: ovs.Kernel}}
	f.Step(in, nil)
	return in.Settings, f.Report(in, engine.Result{})
}

func TestWithoutSavedSettingsTheBridgeSaysWhatIsInForce(t *testing.T) {
	vxlan := ovs.Interface{Type: "vxlan", Options: map[string]string{"dst_port": "4789"}}
	for _, c := range []struct {
		file    string
		found   ovs.Interface
		tunnel  config.Tunnel
		port    int
		pending int
	}{
		{"", vxlan, config.VXLAN, 4789, 0},
		{"tunnelPort: 4789", vxlan, config.VXLAN, 4789, 0},
		{"tunnel: gre", vxlan, config.VXLAN, 4789, 1},
		{"tunnelPort: 8472", vxlan, config.VXLAN, 4789, 1},
		{"userspaceUplink: true", vxlan, config.VXLAN, 4789, 1},
		{"{tunnel: geneve, confirm: [tunnel=geneve]}", vxlan, config.Geneve, 6081, 0},
		{"", ovs.Interface{Type: "ip6gre"}, config.GRE, 0, 1},
		{"tunnel: gre", ovs.Interface{}, config.GRE, 0, 0},
	} {
		state, report := start(t, c.file, c.found)
		if state.Tunnel != c.tunnel || state.Port() != c.port || len(report.Warnings) != c.pending {
			t.Errorf("%q over %v gives %s:%d, and %v", c.file, c.found, state.Tunnel, state.Port(), report.Warnings)
		}
	}
}

func TestBadFileIsAFaultWhileNoGoodOneIsKnown(t *testing.T) {
	_, report := start(t, "tunel: gre", ovs.Interface{})
	if len(report.Faults) != 1 || !strings.Contains(report.Faults[0].Error(), `"tunel"`) {
		t.Errorf("the faults are %v", report.Faults)
	}
}
