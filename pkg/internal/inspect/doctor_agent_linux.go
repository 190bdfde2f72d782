package inspect

import (
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/nearest"
)

const (
	// maxNodesListed bounds the other nodes that one check reports by name.
	maxNodesListed = 10
	// maxSuggestions is how many names are offered in place of one that no node has.
	maxSuggestions = 3
)

func (d *doctor) checkAgent() {
	const remedy = "start plaitd; in a cluster, see: kubectl -n kube-system logs --previous -l app.kubernetes.io/component=agent"
	status, err := d.status()
	if err != nil {
		d.fail(remedy, "%v", err)
		return
	}
	d.pass("version %s is running", status.Version)
}

// agentStatus is for the checks that depend on agentCheck, which has reported any error.
func (d *doctor) agentStatus() api.Status {
	status, _ := d.status()
	return status
}

// checkNode checks that the agent has found its own node, with a subnet.
func (d *doctor) checkNode() {
	members, err := d.members()
	if err != nil {
		d.fail("see the agent's log", "cannot list the nodes: %v", err)
		return
	}
	if len(members) == 0 {
		d.fail("check the agent's way to the API server, or its nodes file",
			"the agent knows no nodes: %s", d.agentStatus().Reason)
		return
	}
	var names []string
	for _, member := range members {
		names = append(names, member.Name)
	}
	i := slices.Index(names, d.name())
	if i < 0 {
		closest := nearest.Names(d.name(), names, maxSuggestions)
		d.fail("correct the agent's --node-name, or register the node",
			"no node is named %q; the closest names are %s", d.name(), closest)
		return
	}

	self := members[i]
	switch {
	case lacksSubnet(self):
		d.fail("give it one from a range that has room, by the settings allocateSubnets and clusterCIDR "+
			"or by kube-controller-manager's --allocate-node-cidrs; see docs/subnets.md",
			"the Node has no pod subnet; its agent says: %s", d.agentStatus().Reason)
	case self.Problem != "":
		d.unknown("it is left out; see the check %q", CheckSubnets)
	default:
		d.pass("%s has %v", self.Address, self.Subnets)
	}
}

func lacksSubnet(member api.Node) bool { return member.Problem == cluster.ErrNoSubnet.Error() }

// checkSubnets reports the nodes that are left out of the overlay, except those that only wait for a subnet.
func (d *doctor) checkSubnets() {
	members, err := d.members()
	if err != nil {
		d.unknown("cannot list the nodes: %v", err)
		return
	}
	leftOut := 0
	for _, member := range members {
		if member.Problem == "" || lacksSubnet(member) {
			continue
		}
		leftOut++
		if leftOut <= maxNodesListed {
			d.fail("delete the Node that is stale, or register this one again with a free subnet",
				"node %q is left out of the overlay: %s", member.Name, member.Problem)
		}
	}
	if leftOut > maxNodesListed {
		d.fail("plaitctl nodes lists them", "%d more nodes are left out", leftOut-maxNodesListed)
	}
	d.pass("no conflict among %d nodes", len(members))
}

func (d *doctor) checkReady() {
	status := d.agentStatus()
	if !status.Ready {
		d.fail("remove that cause; the agent then goes on by itself", "the agent is not ready: %s", status.Reason)
	}
	for _, warning := range status.Warnings {
		if !hasOwnCheck(warning) {
			d.fail("remove that cause; the agent's log has more", "the agent warns: %s", warning)
		}
	}
	d.pass("the agent is ready, with no warning")
}

// hasOwnCheck reports whether a warning of the agent is about a fault that another check finds too.
func hasOwnCheck(warning string) bool {
	phrases := []string{
		"sorts ahead",                 // checkCNI
		"firewalld",                   // checkFirewall
		"may take over",               // checkDaemons
		encryptionRefused,             // checkPaths
		"peers cannot use encryption", // checkWireGuard
	}
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(warning, phrase) })
}

func (d *doctor) checkAddresses() {
	status := d.agentStatus()
	if status.FreeAddresses == 0 {
		d.fail("move pods away, or register the node again with a wider subnet",
			"%v is full, with %d pods", status.Subnets, status.Pods)
		return
	}
	d.pass("%d are free", status.FreeAddresses)
}
