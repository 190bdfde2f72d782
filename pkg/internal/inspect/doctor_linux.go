package inspect

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/nearest"
)

// exam is a run of the doctor. A check that rests on one that failed is not made,
// so that each fault is named once, by its cause.
type exam struct {
	*node
	checks  []Check
	current string
	// blocked has the checks that failed or could not be made.
	blocked map[string]bool
}

func (e *exam) note(result Result, peer, remedy, format string, args ...any) {
	e.checks = append(e.checks, Check{Node: e.name(), Name: e.current, Result: result, Peer: peer, Detail: fmt.Sprintf(format, args...), Remedy: remedy})
	e.blocked[e.current] = e.blocked[e.current] || result != Pass
}

func (e *exam) fail(remedy, format string, args ...any) { e.note(Fail, "", remedy, format, args...) }

// pass counts only if the check has found nothing else.
func (e *exam) pass(format string, args ...any) {
	if !e.blocked[e.current] {
		e.note(Pass, "", "", format, args...)
	}
}

// restore is the remedy for what a running agent puts back by itself.
func (e *exam) restore() string {
	switch status, err := e.status(); {
	case err != nil:
		return "start the agent, which restores this"
	case !status.PausedUntil.IsZero():
		return "repair is paused; end that with: plaitctl pause 0"
	}
	return "the agent restores this within seconds; if it does not, its log names what keeps undoing that"
}

func (n *node) doctor() ([]Check, error) {
	if _, err := n.database(); errors.Is(err, fs.ErrPermission) {
		return nil, err
	}
	e := &exam{node: n, blocked: map[string]bool{}}
	for _, c := range []struct {
		name  string
		needs string
		run   func()
	}{
		{"agent", "", e.checkAgent},
		{"ovs", "", e.checkOVS},
		{"node", "agent", e.checkNode},
		{"subnets", "agent", e.checkSubnets},
		{"datapath", "ovs", e.checkDatapath},
		{"ready", "agent ovs node datapath", e.checkReady},
		{"flows", "ovs datapath planned", e.checkFlows},
		{"cni", "files planned", e.checkCNI},
		{"addresses", "agent planned", e.checkAddresses},
		{"forwarding", "planned", e.checkForwarding},
		{"firewall", "planned", e.checkFirewall},
		{"daemons", "files", e.checkDaemons},
		{"peer-settings", "agent planned", e.checkPeerSettings},
		{"probes", "ovs datapath planned flows", e.probe},
	} {
		// A node is planned once it has its gateway, without which little else exists.
		e.current, e.blocked["planned"], e.blocked["files"] = c.name, len(e.subnets()) == 0, n.SwitchOnly
		needs := strings.Fields(c.needs)
		switch i := slices.IndexFunc(needs, func(need string) bool { return e.blocked[need] }); {
		case i < 0:
			c.run()
		case needs[i] == "planned":
			e.note(Unknown, "", "", "the node has not been set up")
		case needs[i] == "files":
			e.note(Unknown, "", "", "the host's files are out of sight without the agent's pod")
		default:
			e.note(Unknown, "", "", "it rests on the check %q", needs[i])
		}
	}
	return e.checks, nil
}

// subnets are the agent's, or else those that the bridge remembers.
func (n *node) subnets() (subnets []netip.Prefix) {
	if status, err := n.status(); err == nil {
		return status.Subnets
	}
	for text := range strings.SplitSeq(n.state().Labels["plait-subnets"], ",") {
		if subnet, err := netip.ParsePrefix(text); err == nil {
			subnets = append(subnets, subnet)
		}
	}
	return subnets
}

func (e *exam) checkAgent() {
	status, err := e.status()
	if err != nil {
		e.fail("start plaitd; in a cluster, see: kubectl -n kube-system logs --previous -l app.kubernetes.io/component=agent", "%v", err)
	}
	e.pass("version %s is running", status.Version)
}

func (e *exam) checkNode() {
	members, _ := e.members()
	i := slices.IndexFunc(members, func(m api.Node) bool { return m.Name == e.name() })
	switch status, _ := e.status(); {
	case len(members) == 0:
		e.fail("check the agent's way to the API server, or its nodes file", "the agent knows no nodes: %s", status.Reason)
	case i < 0:
		var names []string
		for _, m := range members {
			names = append(names, m.Name)
		}
		e.fail("correct the agent's --node-name, or register the node", "no node is named %q; the closest names are %s", e.name(), nearest.Names(e.name(), names, 3))
	case members[i].Problem == cluster.ErrNoSubnet.Error():
		e.fail("run kube-controller-manager with --allocate-node-cidrs and a --cluster-cidr that has room", "the Node has no pod subnet")
	case members[i].Problem != "":
		e.note(Unknown, "", "", `it is left out; see the check "subnets"`)
	default:
		e.pass("%s has %v", members[i].Address, members[i].Subnets)
	}
}

func (e *exam) checkSubnets() {
	const most = 10
	members, _ := e.members()
	refused := slices.DeleteFunc(slices.Clone(members), func(m api.Node) bool { return m.Problem == "" || m.Problem == cluster.ErrNoSubnet.Error() })
	for _, m := range refused[:min(len(refused), most)] {
		e.fail("delete the Node that is stale, or register this one again with a free subnet", "node %q is left out of the overlay: %s", m.Name, m.Problem)
	}
	if len(refused) > most {
		e.fail("plaitctl nodes lists them", "%d more nodes are left out", len(refused)-most)
	}
	e.pass("no conflict among %d nodes", len(members))
}

func (e *exam) checkReady() {
	status, _ := e.status()
	if !status.Ready {
		e.fail("remove that cause; the agent then goes on by itself", "the agent is not ready: %s", status.Reason)
	}
	for _, warning := range status.Warnings {
		// Other checks find the rest for themselves.
		if !slices.ContainsFunc([]string{"sorts ahead", "firewalld", "may take over"}, func(known string) bool { return strings.Contains(warning, known) }) {
			e.fail("remove that cause; the agent's log has more", "the agent warns: %s", warning)
		}
	}
	e.pass("the agent is ready, with no warning")
}

// otherTunnel reports whether a peer announces another tunnel than this node's.
func otherTunnel(self api.Status, peer api.Node) bool {
	return self.Tunnel != "" && peer.Tunnel != "" && peer.Tunnel != fmt.Sprintf("%s:%d", self.Tunnel, self.TunnelPort)
}

func (e *exam) checkPeerSettings() {
	const most = 10
	status, _ := e.status()
	found, silent := 0, 0
	for _, peer := range e.peers() {
		switch {
		case peer.Tunnel == "":
			silent++
		case found == most:
		case otherTunnel(status, peer):
			found++
			e.note(Fail, peer.Name, "give all nodes the same tunnel, and restart their agents", "%s uses the tunnel %s, and this node %s:%d", peer.Name, peer.Tunnel, status.Tunnel, status.TunnelPort)
		case peer.MTU != status.MTU:
			found++
			e.note(Fail, peer.Name, "set mtu to the smaller one on all nodes", "pods on %s have the MTU %d, and here %d, so large datagrams are lost between them", peer.Name, peer.MTU, status.MTU)
		}
	}
	e.pass("%d peers announce the same tunnel and MTU, and %d announce none", len(e.peers())-silent, silent)
}
