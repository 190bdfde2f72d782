package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

func registerWithoutSubnets(l *lab.Lab, nodes ...*lab.Node) {
	for _, n := range nodes {
		l.Register(lab.Member{Name: n.Name, Address: n.Member.Address})
	}
}

// waitAllocated waits until a node's Node has podCIDRs and no claim, and tells the lab of them.
func waitAllocated(t *testing.T, l *lab.Lab, n *lab.Node) []netip.Prefix {
	t.Helper()
	var node corev1.Node
	lab.Eventually(t, n.Name+" has a subnet", func() error {
		node = l.API.Node(n.Name)
		done := len(node.Spec.PodCIDRs) > 0 && node.Annotations[api.AnnotationSubnetClaim] == ""
		return lab.Expect(done, "it has %v and %v", node.Spec.PodCIDRs, node.Annotations)
	})
	n.Member.Subnets = member("", "", node.Spec.PodCIDRs...).Subnets
	return n.Member.Subnets
}

// holdAllocations makes the API server refuse podCIDRs for Nodes with the label "held", so that their agents stop halfway.
func holdAllocations(t *testing.T, l *lab.Lab, nodes []*lab.Node) {
	t.Helper()
	const group, kind = "admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy"
	lab.Must(t, l.API.Apply("/apis/"+group+"/validatingadmissionpolicies", "hold", group, kind,
		`metadata: {name: hold}, spec: {validations: [{expression: "!has(object.spec.podCIDRs)", message: held}],
			matchConstraints: {resourceRules: [
				{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}]}}`))
	lab.Must(t, l.API.Apply("/apis/"+group+"/validatingadmissionpolicybindings", "hold", group, kind+"Binding",
		`metadata: {name: hold}, spec: {policyName: hold, validationActions: [Deny],
			matchResources: {objectSelector: {matchLabels: {held: "yes"}}}}`))
	for _, n := range nodes {
		l.API.Patch("/api/v1/nodes/"+n.Name, `{"metadata": {"labels": {"held": "yes"}}}`)
	}
	lab.Eventually(t, "the API server holds allocations", func() error {
		return lab.Holds(fmt.Sprint(tryPatch(l, nodes[0].Name, `{"spec": {"podCIDR": "10.1.0.0/24"}}`, "")), "held")
	})
}

// tryPatch asks whether a change to a Node would pass, as the admin or else as the shipped agent on a node.
func tryPatch(l *lab.Lab, node, patch, asAgentOn string) error {
	request := l.API.Client.Patch(types.MergePatchType).AbsPath("/api/v1/nodes", node).Param("dryRun", "All").Body([]byte(patch))
	if asAgentOn != "" {
		request.SetHeader("Impersonate-User", shippedAccount)
		request.SetHeader("Impersonate-Extra-authentication.kubernetes.io%2Fnode-name", asAgentOn)
	}
	return l.API.Try(request, nil)
}

func TestTwentyAgentsThatStartAtOnceTakeDistinctSubnets(t *testing.T) {
	const count = 20
	l := lab.New(t, lab.Spec{Kubernetes: true, Families: lab.DualStack})
	east, west := l.AddNode("east"), l.AddNode("west")
	for i := len(l.Nodes); i < count; i++ {
		// The others get no pods, so they need no ovs-vswitchd.
		n := l.AddBareNode(fmt.Sprint("node-", i))
		n.Address()
		n.StartDatabase()
	}
	registerWithoutSubnets(l, l.Nodes...)
	killedHalfway, killedAnywhere := l.Nodes[1:4], l.Nodes[4:8]
	holdAllocations(t, l, killedHalfway)
	settings := filepath.Join(l.Dir(), "settings.yaml")
	l.Flags = []string{"--config", settings}
	l.Underlay.WriteFile(settings, "")
	for _, n := range l.Nodes {
		n.StartAgent()
	}
	for _, n := range l.Nodes {
		n.WaitUnready(fmt.Sprintf("the Node %q has no pod subnet yet", n.Name), "allocateSubnets is off")
	}
	l.API.WaitEvent("east", "PlaitNotReady", `"east" has no pod subnet`)

	t.Log("one file starts them all, on ranges that have just twenty subnets of each family")
	l.Underlay.WriteFile(settings,
		`{allocateSubnets: true, clusterCIDR: [10.244.0.0/20, 10.245.0.0/22, "fd00:244::/60", "fd00:245::/62"]}`)
	for _, n := range killedAnywhere {
		n.WaitStatus("has the new settings", func(s api.Status) error { return lab.Holds(s.Settings["allocateSubnets"], "true") })
		n.Agent.Stop(syscall.SIGKILL)
		n.StartAgent()
	}
	for _, n := range killedHalfway {
		n.WaitUnready("held")
		n.Agent.Stop(syscall.SIGKILL)
	}
	for _, n := range killedHalfway {
		l.API.Patch("/api/v1/nodes/"+n.Name, `{"metadata": {"labels": {"held": null}}}`)
		n.StartAgent()
	}

	var taken []netip.Prefix
	for _, n := range l.Nodes {
		subnets := waitAllocated(t, l, n)
		if len(subnets) != 2 || subnets[0].Bits() != 24 || subnets[1].Bits() != 64 {
			t.Fatalf("%s has %v", n.Name, subnets)
		}
		for _, subnet := range subnets {
			if slices.ContainsFunc(taken, subnet.Overlaps) {
				t.Fatalf("%s has %s, which overlaps one of %v", n.Name, subnet, taken)
			}
			taken = append(taken, subnet)
		}
	}
	east.WaitPeers(2 * (count - 1))
	west.WaitPeers(2 * (count - 1))
	east.Pod("web").MustReach(west.Pod("db").Addresses...)
}

const shippedAccount = "system:serviceaccount:kube-system:plait"

// applyShippedAccess applies the roles and the admission policy of deploy/plait.yaml.
func applyShippedAccess(t *testing.T, l *lab.Lab) {
	t.Helper()
	manifest, err := os.ReadFile("../../deploy/plait.yaml")
	lab.Must(t, err)
	const rbac, admission = "/apis/rbac.authorization.k8s.io/v1/", "/apis/admissionregistration.k8s.io/v1/"
	for kind, collection := range map[string]string{
		"ClusterRole":                      rbac + "clusterroles",
		"ClusterRoleBinding":               rbac + "clusterrolebindings",
		"Role":                             rbac + "namespaces/default/roles",
		"RoleBinding":                      rbac + "namespaces/default/rolebindings",
		"ValidatingAdmissionPolicy":        admission + "validatingadmissionpolicies",
		"ValidatingAdmissionPolicyBinding": admission + "validatingadmissionpolicybindings",
	} {
		for document := range strings.SplitSeq(string(manifest), "\n---\n") {
			if strings.Contains(document, "\nkind: "+kind+"\n") {
				request := l.API.Client.Patch(types.ApplyPatchType).AbsPath(collection, "plait").Body([]byte(document))
				lab.Must(t, l.API.Try(request.Param("fieldManager", "lab").Param("force", "true"), nil))
			}
		}
	}
}

// useShippedAccount makes a node's agent act as its pod would.
func useShippedAccount(t *testing.T, l *lab.Lab, n *lab.Node) {
	t.Helper()
	admin, err := os.ReadFile(l.API.Kubeconfig)
	lab.Must(t, err)
	user := fmt.Sprintf(`user: {as: %q, as-user-extra: {authentication.kubernetes.io/node-name: [%s]}, `, shippedAccount, n.Name)
	n.Kubeconfig = filepath.Join(l.Dir(), "kubeconfig-"+n.Name)
	l.Underlay.WriteFile(n.Kubeconfig, strings.Replace(string(admin), "user: {", user, 1))
}

func TestSubnetsAreRefusedWhenFullAndUsedAgainWhenFree(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, ServicesForbidden: true,
		Flags: []string{"--allocate-subnets", "--cluster-cidr=10.244.0.0/16", "--subnet-length-ipv4=17"}})
	east := l.AddNode("east")
	registerWithoutSubnets(l, east)

	t.Log("the first release's role cannot give a subnet")
	east.StartAgent()
	east.WaitUnready(`needs the verb "patch" on "nodes"`)
	east.Agent.Stop(syscall.SIGTERM)

	t.Log("the shipped role can, but only to the agent's own Node")
	applyShippedAccess(t, l)
	l.Register(member("new", "192.0.2.40"))
	const setSubnet = `{"spec": {"podCIDR": "10.1.0.0/24", "podCIDRs": ["10.1.0.0/24"]}}`
	lab.Eventually(t, "the admission policy is in force", func() error {
		return lab.Holds(fmt.Sprint(tryPatch(l, "new", setSubnet, "east")), "only its own Node")
	})
	lab.Must(t, tryPatch(l, "east", setSubnet, "east"))
	mustFail(t, tryPatch(l, "east", `{"spec": {"unschedulable": true}}`, "east"), "nothing but")
	mustFail(t, tryPatch(l, "east", `{"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}`, "east"), "nothing but")
	l.API.Patch("/api/v1/nodes/east", `{"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}`)
	mustFail(t, tryPatch(l, "east", `{"spec": {"taints": null}}`, "east"), "nothing but")

	t.Log("a Windows node and a claim fill the range")
	l.API.Create("/api/v1/nodes",
		`{metadata: {name: win, labels: {kubernetes.io/os: windows}}, spec: {podCIDR: 10.244.200.0/24}}`)
	l.API.Patch("/api/v1/nodes/new", `{"metadata": {"annotations": {%q: "10.244.0.0/17"}}}`, api.AnnotationSubnetClaim)
	useShippedAccount(t, l, east)
	east.StartAgent()
	const full = `the Node "east" can get no pod subnet: clusterCIDR [10.244.0.0/16] has no free /17 left`
	east.WaitUnready(full)
	l.API.WaitEvent("east", "PlaitNotReady", full)
	diagnose(t, east, "node", full)

	t.Log("a deleted Node's subnet is used again")
	l.Unregister("win")
	lab.Must(t, lab.Holds(fmt.Sprint(waitAllocated(t, l, east)), "[10.244.128.0/17]"))
	east.WaitReady()
	east.Serve()
	east.Pod("web").MustReach(east.Gateways()...)
}

func TestNodeThatRegistersAgainKeepsTheSubnetOfItsPods(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, Flags: []string{"--allocate-subnets", "--cluster-cidr=10.244.0.0/16"}})
	east := l.AddNode("east")
	// The agent would not pick one so far into the range by itself.
	east.Member = member("east", east.Member.Address.String(), "10.244.200.0/24")
	l.Register(east.Member)
	l.API.Patch("/api/v1/nodes/east", `{"metadata": {"annotations": {%q: "10.244.7.0/24"}}}`, api.AnnotationSubnetClaim)
	east.StartAgent()
	lab.Must(t, lab.Holds(fmt.Sprint(waitAllocated(t, l, east)), "[10.244.200.0/24]"))
	east.WaitReady()
	east.Serve()
	web := east.Pod("web")

	for _, agentIsDown := range []bool{false, true} {
		if agentIsDown {
			east.Agent.Stop(syscall.SIGKILL)
		}
		l.Unregister("east")
		registerWithoutSubnets(l, east)
		if agentIsDown {
			east.StartAgent()
		}
		lab.Must(t, lab.Holds(fmt.Sprint(waitAllocated(t, l, east)), "[10.244.200.0/24]"))
		east.WaitReady()
		web.MustReach(east.Gateways()...)
	}
}
