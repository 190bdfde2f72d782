//go:build kind

package kind

import (
	"os"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// One node is enough to show that the agent starts without any Service address. The lab tests the ways between nodes.
func TestClusterWithoutKubeProxy(t *testing.T) {
	c := newCluster(t, withoutKubeProxy)
	node := c.nodes[0]
	address := c.address(node)
	values := "replaceKubeProxy=true,apiServer=https://" + address + ":6443"
	if _, err := os.Stat("/sys/module/openvswitch"); err != nil {
		values += ",settings.userspaceUplink=true"
	}
	c.run(`kind load docker-image --name %s plait:dev "$WORKLOAD_IMAGE"`, c.name)
	c.run("deploy/render.sh plait.yaml --set %s | kubectl apply -f -", values)
	c.rollout()
	c.run("kubectl wait node/%s --for condition=Ready --timeout 2m", node)
	daemonSets := c.run("kubectl -n kube-system get daemonsets -o jsonpath={.items[*].metadata.name}")
	lab.Must(t, lab.Expect(daemonSets == "plait plait-ovs", "the DaemonSets are: %s", daemonSets))

	c.wait("default", "kubectl get serviceaccount default") // no pod is admitted before that exists
	c.pod("web", node)
	c.run("kubectl expose pod web --type NodePort --port 80 --target-port 8080")
	clusterIP := c.run("kubectl get service web -o jsonpath={.spec.clusterIP}")
	nodePort := address + ":" + c.run("kubectl get service web -o jsonpath={.spec.ports[0].nodePort}")
	apiIP := c.run("kubectl get service kubernetes -o jsonpath={.spec.clusterIP}")
	const (
		page        = "20000\nweb"
		fromNode    = "docker exec %s curl -sSk --noproxy '*' -m 5 %s"
		fromOutside = `docker run --rm --network kind "$WORKLOAD_IMAGE" timeout 5 wget -Y off -q -O - %s`
	)
	c.fetch("web", clusterIP, "web")
	c.wait(page, fromNode, node, "http://"+clusterIP)
	c.wait("gitVersion", fromNode, node, "https://"+apiIP+"/version")
	c.wait(page, fromOutside, "http://"+nodePort)
	c.wait(`"healthy":true`, fromOutside, "http://"+address+":10256/healthz")
}
