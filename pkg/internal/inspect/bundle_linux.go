package inspect

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
)

// bundle gathers from a fixed list that has no credential on it: no kubeconfig, no
// environment, and of the switch's database only Plait's own rows. What cannot
// be read gives a file that says why.
func (n *node) bundle() map[string]string {
	files := map[string]string{}
	keep := func(name string) func([]byte, error) {
		return func(content []byte, err error) {
			if files[name] = string(content); err != nil {
				files[name] = fmt.Sprintf("not available: %v\n", err)
			}
		}
	}
	keep("status.json")(indented(n.status()))
	keep("nodes.json")(indented(n.members()))
	keep("pods.json")(indented(n.pods()))
	keep("doctor.json")(indented(n.doctor()))
	n.Diff, n.Raw = false, true
	held, err := n.flows()
	keep("flows.json")(indented(held.Flows, err))
	wanted, err := within(n.ctx, n.agent.Flows)
	keep("wanted-flows.txt")([]byte(strings.Join(wanted, "\n")), err)
	keep("datapath.txt")(n.appctl("dpctl/show", "--statistics"))
	keep("cni.conflist")(os.ReadFile(n.paths().CNIConf))
	keep("kernel.txt")(os.ReadFile("/proc/version"))
	tables, err := host.DescribeTables()
	keep("nftables.txt")([]byte(tables), err)
	database := "--db=unix:" + filepath.Join(n.paths().OVSRunDir, "db.sock")
	for name, command := range map[string][]string{
		"bridge.txt":     {"ovs-vsctl", database, "--timeout=5", "list", "bridge", api.Bridge, "--", "list", "interface", api.Gateway, api.Tunnel},
		"links.txt":      {"ip", "-statistics", "address"},
		"routes.txt":     {"ip", "route", "show", "table", "all"},
		"neighbours.txt": {"ip", "neighbour"},
		"rules.txt":      {"ip", "rule"},
	} {
		keep(name)(n.output(command[0], command[1:]...))
	}
	return files
}

func indented[T any](value T, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return json.MarshalIndent(value, "", " ")
}
