//go:build kind

package kind

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// chartStory has three nodes, to which the controller manager gives no subnets.
type chartStory struct {
	*helmCluster
}

// failSoon keeps short the hooks that are meant to fail.
const failSoon = "hooks.timeoutSeconds=40"

func TestChartOnAClusterWithoutSubnets(t *testing.T) {
	s := chartStory{newHelmCluster(t, withoutSubnets)}
	s.runSteps([]step{
		{"an install whose image is missing goes with --no-hooks", s.missingImage},
		{"helm test fails while the agents have no subnet", s.noSubnets},
		{"an agent may set only its own Node's empty podCIDRs", s.admission},
		{"an install that never got ready is uninstalled", s.uninstall},
		{"with allocateSubnets, helm test passes on tainted nodes and under a default deny", s.allocate},
		{"helm test fails when the tunnel between two nodes is cut", s.brokenNetwork},
		{"an uninstall names a node that is down, and can be rolled back and retried", s.nodeDown},
		{"an upgrade from the first release loses no packet", s.upgrade},
		{"after a drain, an uninstall leaves nothing, and no pod is stuck", s.drainAndUninstall},
	})
}

func (s chartStory) missingImage() {
	s.install("image.tag=missing,image.pullPolicy=Never")
	s.helmFails("uninstall plait --timeout 10s", "plait-uninstall")
	s.waitNoObjects("plait-uninstall")
	s.run("kubectl -n kube-system get daemonset plait")
	s.helm("uninstall plait --no-hooks")
	s.mustBeGone()
}

func (s chartStory) noSubnets() {
	s.install(failSoon)
	s.wait("allocateSubnets", "kubectl get events -n default --field-selector reason=PlaitNotReady")
	s.helmFails("test plait", s.nodes[0]+": its agent is not ready", s.nodes[2]+": its agent is not ready")
}

func (s chartStory) admission() {
	own, other := s.nodes[1], s.nodes[2]
	patch := s.asAgent(own)
	const subnet = `{"spec": {"podCIDR": "10.9.0.0/24", "podCIDRs": ["10.9.0.0/24"]}}`
	lab.Must(s.t, lab.Holds(patch(own, subnet), `"kind": "Node"`, `"podCIDR": "10.9.0.0/24"`))
	lab.Must(s.t, lab.Holds(patch(other, subnet), "only its own Node"))
	for _, body := range []string{
		`{"spec": {"unschedulable": true}}`,
		`{"spec": {"taints": null}}`,
		`{"spec": {"podCIDR": "10.9.0.0/24", "podCIDRs": ["10.9.0.0/24"], "unschedulable": true}}`,
		`{"metadata": {"labels": {"site": "edge"}}}`,
	} {
		lab.Must(s.t, lab.Holds(patch(own, body), "nothing but"))
	}
}

func (s chartStory) uninstall() {
	lab.Must(s.t, lab.Holds(s.helm("uninstall plait"), "Nodes cleaned: 3."))
	s.mustBeGone()
}

func (s chartStory) allocate() {
	s.waitEmpty("kubectl get nodes -o jsonpath={.items[*].spec.podCIDRs}")
	s.run("kubectl taint nodes --all dedicated=test:NoSchedule")
	s.feed(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "deny"},
		"spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}}`, "kubectl -n kube-system create -f -")
	s.install("settings.allocateSubnets=true,settings.clusterCIDR=10.244.0.0/16," + failSoon)
	s.rollout()
	lab.Must(s.t, lab.Holds(s.helm("test plait"), "All 3 agents are ready"))
	lab.Must(s.t, lab.Holds(s.helm("test plait --logs"), "POD LOGS: plait-test"))

	subnets := strings.Fields(s.run("kubectl get nodes -o jsonpath={.items[*].spec.podCIDR}"))
	slices.Sort(subnets)
	if len(slices.Compact(subnets)) != len(s.nodes) {
		s.t.Errorf("the Nodes' subnets are %v", subnets)
	}
	const another = `{"spec": {"podCIDR": "10.9.0.0/24", "podCIDRs": ["10.9.0.0/24"]}}`
	lab.Must(s.t, lab.Holds(s.asAgent(s.nodes[1])(s.nodes[1], another), "may not change podCIDR"))
	s.run("kubectl taint nodes --all dedicated-; kubectl -n kube-system delete networkpolicy deny")
}

func (s chartStory) brokenNetwork() {
	mend := s.cutTunnel(s.nodes[1], s.address(s.nodes[2]))
	s.helmFails("test plait", "the test has failed", s.nodes[1]+": its test pod", s.nodes[2]+": its test pod")
	mend()
	s.waitEmpty("kubectl -n kube-system get pods -l app.kubernetes.io/component=echo -o name")
}

func (s chartStory) nodeDown() {
	up, down := s.nodes[1], s.nodes[2]
	s.run("docker exec %s systemctl stop kubelet", down)
	failToUninstall := func() {
		s.wait("unreachable:NoExecute", "kubectl get node %s -o jsonpath='{range .spec.taints[*]}{.key}:{.effect} {end}'", down)
		out := s.helmFails("uninstall plait", down+": its agent's pod has not stopped", "--no-hooks", "helm rollback plait 1")
		if strings.Contains(out, up+":") || strings.Contains(out, s.nodes[0]+":") {
			s.t.Error("a node that is up is named too")
		}
		s.waitNoObjects("plait-uninstall")
		s.run("! docker exec %s test -e /etc/cni/net.d/10-plait.conflist", up)
	}
	failToUninstall()

	s.helm("rollback plait 1")
	web := s.pod("web", up)
	s.pod("cache", s.nodes[0])
	s.fetch("cache", web+":8080", "web")
	// Without a grace period, kubectl would not wait for the runtime.
	s.run("kubectl delete pods web cache --grace-period 1")

	failToUninstall()
	s.run("docker exec %s systemctl start kubelet", down)
	s.uninstall()
}

// The Nodes have kept their subnets, which the first release needs.
func (s chartStory) upgrade() {
	s.run("kind load docker-image --name %s plait:old", s.name)
	s.helm("install plait %s/deploy/chart %s --set image.tag=old", os.Getenv("OLD_RELEASE"), s.datapath)
	s.rollout()
	const versions = `for pod in $(kubectl -n kube-system get pods -l app.kubernetes.io/component=agent -o name); do
		kubectl -n kube-system exec $pod -- plaitd --version; done | sort -u`
	lab.Must(s.t, lab.Holds(s.run(versions), "version old"))
	s.pod("web", s.nodes[1])
	db := s.pod("db", s.nodes[2])
	s.fetch("web", db+":8080", "db")
	switchPod := s.on(s.nodes[1], "ovs")

	stopPing := s.startPing("web", db)
	s.helm("upgrade plait %s --reuse-values --set image.tag=%s", s.chart, s.version)
	s.rollout()
	// The ping ends before the test starts its pods. On the userspace datapath, a new link can itself lose a packet.
	stopPing()
	s.helm("test plait")

	if now := s.run(versions); strings.Contains(now, "\n") || !strings.Contains(now, s.version) {
		s.t.Errorf("the agents are of: %s", now)
	}
	if s.on(s.nodes[1], "ovs") != switchPod {
		s.t.Error("the switch's pod was replaced")
	}
}

// This is the order of docs/uninstall.md.
func (s chartStory) drainAndUninstall() {
	s.feed(fmt.Sprintf(`apiVersion: apps/v1
kind: Deployment
metadata: {name: front}
spec:
  replicas: 2
  selector: {matchLabels: {app: front}}
  template:
    metadata: {labels: {app: front}}
    spec:
      terminationGracePeriodSeconds: 1
      containers: [{name: main, image: %q, imagePullPolicy: Never, command: [httpd, -f, -p, "8080"]}]
`, os.Getenv("WORKLOAD_IMAGE")), "kubectl apply -f -; kubectl rollout status deploy/front --timeout 3m")
	s.run("kubectl delete pods web db --grace-period 1")
	before := s.run("%s", s.traces(s.nodes[1]))
	lab.Must(s.t, lab.Holds(before, "plait0", "table inet plait", "conflist", "conf.db", "ovs-vswitchd"))

	s.run("kubectl drain --selector kubernetes.io/os=linux --ignore-daemonsets --delete-emptydir-data")
	s.uninstall()
	s.run("kubectl uncordon --selector kubernetes.io/os=linux")
	s.run("kubectl delete deploy/front --cascade=foreground --timeout 1m")
}

// These installs need no more than one node. Without kube-proxy, the hooks cannot use the API server's Service.
func TestChartOnOneNodeWithoutKubeProxy(t *testing.T) {
	h := newHelmCluster(t, withoutKubeProxy)
	node := h.nodes[0]
	values := "replaceKubeProxy=true,apiServer=https://" + h.address(node) + ":6443"
	h.runSteps([]step{
		{"kubectl can apply what helm template prints with a cluster at hand, and the agents stay", func() {
			render := fmt.Sprintf("helm template plait %s -n kube-system --dry-run=server --skip-tests %s --set %s",
				h.chart, h.datapath, values)
			first := h.run("%s", render)
			// Under another manager's name, Helm 4 could not take these objects over below.
			h.feed(first, "kubectl apply --server-side --field-manager helm -f -")
			h.wait("Helm did not install these agents", "kubectl -n kube-system logs job/plait-uninstall")
			h.rollout()
			h.run("kubectl wait node/%s --for condition=Ready --timeout 2m", node)
			h.waitEmpty("kubectl -n kube-system get daemonset plait-uninstall --ignore-not-found")
			// Without --take-ownership, Helm 4 itself refuses to render a chart whose objects exist.
			for _, flags := range []string{"--take-ownership", "--take-ownership --is-upgrade"} {
				if strings.Contains(h.run("%s %s", render, flags), "helm.sh/hook") {
					h.t.Errorf("with running agents, %s %s prints hooks", render, flags)
				}
			}
			h.run("kubectl -n kube-system delete job,rolebinding,role,serviceaccount -l app.kubernetes.io/name=plait-uninstall")

			const adopt = "install plait %s --take-ownership %s --set %s"
			lab.Must(h.t, lab.Holds(h.helm(adopt, h.chart, h.datapath, values), "This revision has no hooks"))
			h.helm("upgrade plait %s --reuse-values", h.chart)
			h.helm("uninstall plait")
			h.mustBeGone()
		}},
		{"helm test passes, with few tolerations and agents that update on delete", func() {
			h.install(values + ",agent.updateOnDelete=true,tolerations[0].key=node-role.kubernetes.io/control-plane")
			lab.Must(h.t, lab.Holds(h.helm("test plait"), "The agent is ready"))
			h.wait(node+"  "+h.version, "go run ./cmd/plaitctl version")
		}},
		{"a pod that is deleted after an uninstall goes when the node has a network again", func() {
			h.pod("web", node)
			h.helm("uninstall plait")
			h.mustBeGone()
			h.run("kubectl wait node/%s --for condition=Ready=false --timeout 1m", node)
			h.run("kubectl delete pod web --grace-period 1 --wait=false")
			h.wait("cni plugin not initialized", "kubectl get events --field-selector reason=FailedKillPod")
			h.install(values)
			h.run("kubectl wait pod/web --for delete --timeout 3m")
		}},
		{"an uninstall follows the value uninstall", func() {
			h.helm("upgrade plait %s --reuse-values --set uninstall=true", h.chart)
			h.rollout()
			h.helm("uninstall plait")
			h.mustBeGone()
		}},
		{"a node that the nodeSelector leaves out is not touched", func() {
			h.install(values + ",nodeSelector.network=plait")
			h.helmFails("upgrade plait "+h.chart+" --reuse-values --set nodeSelecter.network=plait", "nodeSelecter")
			// This is the last step of docs/flannel.md.
			widened := h.run("helm upgrade plait %s -n kube-system --reset-then-reuse-values --set nodeSelector.network=null "+
				"--dry-run=server", h.chart)
			lab.Must(h.t, lab.Expect(!strings.Contains(widened, "network: plait"), "the selector stays:\n%s", widened))
			lab.Must(h.t, lab.Holds(h.helm("uninstall plait"), "Nodes cleaned: 0."))
			h.mustBeGone()
		}},
		{"an Open vSwitch that is not the chart's keeps its database and its own bridge", func() {
			h.run(`helm template plait %s -n kube-system --show-only templates/ovs.yaml |
				sed 's/name: plait\(-ovs\)\?$/name: switch/' | kubectl apply -f -`, h.chart)
			h.install(values + ",ovs.enabled=false")
			h.rollout()
			const vsctl = "kubectl -n kube-system exec daemonset/switch -- ovs-vsctl "
			h.run(vsctl + "add-br other -- set bridge other datapath_type=netdev")
			h.helm("uninstall plait")
			bridges := h.run(vsctl + "list-br")
			lab.Must(h.t, lab.Expect(bridges == "other", "the bridges are: %s", bridges))
			h.run("docker exec %s test -s /var/lib/plait-ovs/conf.db", node)
		}},
	})
}
