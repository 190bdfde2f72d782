package inspect

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/hostproxy"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// bundleFiles holds the content of a bug report, by file name.
type bundleFiles map[string]string

// add adds a file. If its content could not be read, the file says why.
func (b bundleFiles) add(name, content string, err error) {
	if err != nil {
		content = fmt.Sprintf("not available: %v\n", err)
	}
	b[name] = content
}

func (b bundleFiles) addJSON(name string, value any, err error) {
	var content []byte
	if err == nil {
		content, err = json.MarshalIndent(value, "", " ")
	}
	b.add(name, string(content), err)
}

func (b bundleFiles) addCopy(name, path string) {
	content, err := os.ReadFile(path)
	b.add(name, string(content), err)
}

// addOutput adds what a program prints.
func (b bundleFiles) addOutput(ctx context.Context, name, program string, args ...string) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	output, err := exec.CommandContext(ctx, program, args...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", program, err, output)
	}
	b.add(name, string(output), err)
}

// bundle gathers the node's state for a bug report. It reads a fixed list of sources that hold
// no credential: no kubeconfig, no environment, no private key, and of the switch's database only Plait's own rows.
func (n *node) bundle() map[string]string {
	files := bundleFiles{}
	n.bundleAgent(files)
	n.bundleSwitch(files)
	n.bundleHost(files)
	return files
}

func (n *node) bundleAgent(files bundleFiles) {
	status, err := n.status()
	files.addJSON("status.json", status, err)

	members, err := n.members()
	files.addJSON("nodes.json", members, err)

	pods, err := n.pods()
	files.addJSON("pods.json", pods, err)

	services, err := n.services()
	files.addJSON("services.json", services, err)

	policies, err := withTimeout(n.ctx, n.agent.Policies)
	files.addJSON("policies.json", policies, err)

	clusterPolicies, err := withTimeout(n.ctx, n.agent.ClusterPolicies)
	files.addJSON("cluster-policies.json", clusterPolicies, err)

	checks, err := n.runChecks()
	files.addJSON("doctor.json", checks, err)
}

func (n *node) bundleSwitch(files bundleFiles) {
	installed, err := n.listFlows(flowQuery{raw: true})
	files.addJSON("flows.json", installed.Flows, err)

	wanted, err := withTimeout(n.ctx, n.agent.Flows)
	files.add("wanted-flows.txt", strings.Join(wanted, "\n"), err)

	datapath, err := n.appctl("dpctl/show", "--statistics")
	files.add("datapath.txt", datapath, err)

	database := "--db=unix:" + filepath.Join(n.paths().OVSRunDir, "db.sock")
	list := []string{database, "--timeout=5", "list", "bridge", api.Bridge, "--", "list", "interface", api.Gateway}
	files.addOutput(n.ctx, "bridge.txt", "ovs-vsctl", append(list, n.wires()...)...)
}

func (n *node) bundleHost(files bundleFiles) {
	files.addCopy("cni.conflist", n.paths().CNIConf)
	files.addCopy("kernel.txt", "/proc/version")

	tables, err := host.DescribeTables()
	files.add("nftables.txt", tables, err)
	if nft.Exists(hostproxy.TableName) {
		summary, err := nft.Summary(hostproxy.TableName)
		files.add("nftables-services.txt", summary, err)
	}

	n.bundleWires(files)

	files.addOutput(n.ctx, "links.txt", "ip", "-statistics", "address")
	files.addOutput(n.ctx, "routes.txt", "ip", "route", "show", "table", "all")
	files.addOutput(n.ctx, "neighbours.txt", "ip", "neighbour")
	files.addOutput(n.ctx, "rules.txt", "ip", "rule")
}

// bundleWires adds the host's part in direct routing and encryption, where the switch has their ports.
func (n *node) bundleWires(files bundleFiles) {
	var tables strings.Builder
	for _, via := range n.openPaths() {
		table, hasTable := netdevTables[via]
		if !hasTable {
			continue
		}
		// All else about these tables follows from the node's subnets and its peers'.
		if err := nft.VerifyNetdev(table); err != nil {
			fmt.Fprintln(&tables, err)
		} else {
			fmt.Fprintf(&tables, "nftables table netdev %s has its chains and rules\n", table)
		}
	}
	if tables.Len() > 0 {
		files.add("nftables-netdev.txt", tables.String(), nil)
	}
	if slices.Contains(n.wires(), api.Encrypted) {
		device, err := readWireGuard()
		files.addJSON("wireguard.json", device, err)
	}
}
