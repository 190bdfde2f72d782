//go:build kind

// Package kind tests the image and the manifests on a kind cluster. run.sh prepares for it.
package kind

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/plait-net/plait/test/lab"
)

type cluster struct {
	t          *testing.T
	name       string
	kubeconfig string
	env        []string
	nodes      []string
}

// shape is how a cluster is made.
type shape struct {
	// workers has the ends of their names.
	workers []string
	// controlPlane has further fields of that node's configuration, each after a comma.
	controlPlane string
	// networking is a further line of that section of kind's configuration.
	networking string
	// patchVariable is the environment variable that may name a file with the rest of the configuration.
	patchVariable string
}

var (
	withKubeProxy    = shape{workers: []string{"-worker", "-worker2"}, patchVariable: "KIND_PATCH"}
	withOneWorker    = shape{workers: []string{"-worker"}, patchVariable: "KIND_PATCH"}
	withoutKubeProxy = shape{networking: "kubeProxyMode: none", patchVariable: "KIND_PATCH_WITHOUT_PROXY"}
	// This is what kubeadm makes without --pod-network-cidr.
	withoutSubnets = shape{
		workers:       []string{"-worker", "-worker2"},
		controlPlane:  `, kubeadmConfigPatches: ['{kind: ClusterConfiguration, networking: {podSubnet: ""}}']`,
		patchVariable: "KIND_PATCH",
	}
)

func newCluster(t *testing.T, shape shape) *cluster {
	c := &cluster{t: t, name: fmt.Sprint("plait-test-", os.Getpid()), kubeconfig: filepath.Join(t.TempDir(), "kubeconfig")}
	c.env = append(os.Environ(), "KUBECONFIG="+c.kubeconfig)
	c.nodes = []string{c.name + "-control-plane"}
	for _, worker := range shape.workers {
		c.nodes = append(c.nodes, c.name+worker)
	}
	patch, err := os.ReadFile(cmp.Or(os.Getenv(shape.patchVariable), os.DevNull))
	lab.Must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			out, err := c.try("", `kubectl get nodes,pods -A -o wide; kubectl get events -A | tail -30
				kubectl -n kube-system logs -l app.kubernetes.io/name=plait --prefix --tail 20`)
			t.Log(out, err)
		}
		c.run("kind delete cluster --name %s", c.name)
	})
	config := fmt.Sprintf(`kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes: [{role: control-plane%s}%s]
networking:
  disableDefaultCNI: true
  %s
%s`, shape.controlPlane, strings.Repeat(", {role: worker}", len(shape.workers)), shape.networking, patch)
	c.feed(config, `kind create cluster --name %s --image "$NODE_IMAGE" --config -`, c.name)
	return c
}

// step is a part of a test that builds on the parts before.
type step struct {
	name string
	run  func()
}

// runSteps stops at the first step that fails.
func (c *cluster) runSteps(steps []step) {
	t := c.t
	for _, step := range steps {
		passed := t.Run(step.name, func(t *testing.T) {
			c.t = t
			step.run()
		})
		c.t = t
		if !passed {
			t.FailNow()
		}
	}
}

// patience is how long any one script may take. The longest is a ping that spans two rollouts.
const patience = 10 * time.Minute

func (c *cluster) command(script string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	c.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, "bash", "-ec", "set -o pipefail; "+script)
	cmd.WaitDelay = time.Minute // for children that hold its output open
	cmd.Dir, cmd.Env = "../..", c.env
	return cmd
}

func (c *cluster) try(input, format string, args ...any) (string, error) {
	var stderr bytes.Buffer
	cmd := c.command(fmt.Sprintf(format, args...))
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s%s", fmt.Sprintf(format, args...), err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

func (c *cluster) feed(input, format string, args ...any) string {
	c.t.Helper()
	out, err := c.try(input, format, args...)
	lab.Must(c.t, err)
	return out
}

func (c *cluster) run(format string, args ...any) string {
	c.t.Helper()
	return c.feed("", format, args...)
}

// wait runs a script until it succeeds with output that holds want.
func (c *cluster) wait(want, format string, args ...any) {
	c.t.Helper()
	for deadline := time.Now().Add(3 * time.Minute); ; time.Sleep(500 * time.Millisecond) {
		out, err := c.try("", format, args...)
		if err = cmp.Or(err, lab.Holds(out, want)); err == nil {
			return
		} else if time.Now().After(deadline) {
			c.t.Fatalf("waited in vain for %s: %v", fmt.Sprintf(format, args...), err)
		}
	}
}

// install applies deploy/plait.yaml, and waits until all nodes are Ready.
func (c *cluster) install() {
	c.run(`kind load docker-image --name %s plait:dev "$WORKLOAD_IMAGE"; kubectl apply -f deploy/plait.yaml`, c.name)
	c.run("kubectl -n kube-system wait daemonset/plait-ovs --for jsonpath={.status.numberReady}=%d --timeout 3m", len(c.nodes))
	if _, err := os.Stat("/sys/module/openvswitch"); err != nil {
		c.t.Log("this kernel has no openvswitch module, so the agents must wait for the opt-in")
		c.wait("userspaceUplink setting", "kubectl get events --field-selector reason=PlaitNotReady")
		c.configure("")
		c.run("kubectl -n kube-system delete pods -l app.kubernetes.io/component=agent")
	}
	c.rollout()
	for _, node := range c.nodes {
		c.run("kubectl wait node/%s --for condition=Ready --timeout 2m", node)
		c.run("kubectl wait node/%s --for condition=NetworkUnavailable=False", node)
	}
}

func (c *cluster) rollout() {
	c.t.Helper()
	c.run("kubectl -n kube-system rollout status daemonset/plait --timeout 4m")
}

// configure replaces the settings, and has the kubelets fetch them now and not at their next round.
func (c *cluster) configure(settings string) {
	c.t.Helper()
	if _, err := os.Stat("/sys/module/openvswitch"); err != nil {
		settings += "\nuserspaceUplink: true\n"
	}
	c.feed(settings, `kubectl -n kube-system create configmap plait --from-file settings.yaml=/dev/stdin \
		--dry-run=client -o yaml | kubectl replace -f -`)
	now := time.Now().UnixNano()
	c.run("kubectl -n kube-system annotate pods -l app.kubernetes.io/component=agent --overwrite touched=%d", now)
}

// annotated waits until all Nodes have an annotation of Plait's.
func (c *cluster) annotated(key, value string) {
	c.t.Helper()
	const list = `kubectl get nodes -o jsonpath='{range .items[*]}{.metadata.annotations.plait-net\.github\.io/%s};{end}'`
	c.wait(strings.Repeat(value+";", len(c.nodes)), list, key)
}

// pod starts a web server that answers with its name, and returns its address.
func (c *cluster) pod(name, node string) string {
	c.t.Helper()
	c.feed(fmt.Sprintf(`apiVersion: v1
kind: Pod
metadata: {name: %s, labels: {app: %[1]s}}
spec:
  nodeName: %s
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: %s
      imagePullPolicy: Never
      command: [sh, -c, "cd /tmp; seq 20000 >index.html; echo %[1]s >>index.html; exec httpd -f -p 8080"]
      ports: [{containerPort: 8080, hostPort: 8000}]
      securityContext: {capabilities: {add: [NET_RAW]}}
`, name, node, os.Getenv("WORKLOAD_IMAGE")), "kubectl apply -f -; kubectl wait pod/%s --for condition=Ready --timeout 3m", name)
	return c.run("kubectl get pod %s -o jsonpath={.status.podIP}", name)
}

// fetch waits until a pod gets the whole page of another.
func (c *cluster) fetch(from, address, server string) {
	c.t.Helper()
	c.wait("20000\n"+server, "kubectl exec %s -- timeout 5 wget -q -O - http://%s", from, address)
}

// waitDropped waits until a pod's call times out, and checks that the server answers itself at that address.
func (c *cluster) waitDropped(from, address, server string) {
	c.t.Helper()
	const terminated = "status 143" // by busybox's timeout. A refusal gives 1.
	c.wait(terminated, "kubectl exec %s -- sh -c 'timeout 2 wget -q -O /dev/null http://%s; echo status $?'", from, address)
	c.fetch(server, address, server)
}

// on returns the pod of a component on a node.
func (c *cluster) on(node, component string) string {
	return c.run("kubectl -n kube-system get pods -l app.kubernetes.io/component=%s --field-selector spec.nodeName=%s -o name",
		component, node)
}

// asAgent returns a function that tries a patch of a Node, or of its status, with the rights of one node's agent.
// The function changes nothing, and returns the API server's answer.
func (c *cluster) asAgent(node string) func(path, body string) string {
	pod := strings.TrimPrefix(c.on(node, "agent"), "pod/")
	token := c.run("kubectl -n kube-system create token plait --bound-object-kind Pod --bound-object-name %s", pod)
	server := c.run("kubectl config view -o jsonpath={.clusters[0].cluster.server}")
	return func(path, body string) string {
		return c.run(`curl -sSk --noproxy '*' -X PATCH -H 'Authorization: Bearer %s' \
			-H 'Content-Type: application/strategic-merge-patch+json' \
			-d '%s' '%s/api/v1/nodes/%s?dryRun=All'`, token, body, server, path)
	}
}

// cutTunnel makes tunnel packets from a node to an address go astray. Dropped, they would fail the sender's whole batch.
func (c *cluster) cutTunnel(node, to string) (mend func()) {
	const cut = "type filter hook egress device eth0 priority 0; ip daddr %s udp dport 4789 udp dport set 9;"
	c.run("docker exec %s nft 'table netdev cut { chain c { "+cut+" }; }'", node, to)
	return func() { c.run("docker exec %s nft delete table netdev cut", node) }
}

// address returns a node's own address.
func (c *cluster) address(node string) string {
	return c.run("docker inspect --format '{{.NetworkSettings.Networks.kind.IPAddress}}' %s", node)
}
