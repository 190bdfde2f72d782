//go:build kind

package kind

import (
	"fmt"
	"os"
)

// wholeCluster needs the plugin that workstation has built. It leaves the cluster as it found it.
func (s *story) wholeCluster() {
	s.feed(fmt.Sprintf(`apiVersion: apps/v1
kind: Deployment
metadata: {name: front}
spec:
  selector: {matchLabels: {app: front}}
  template:
    metadata: {labels: {app: front}}
    spec:
      nodeName: %s
      terminationGracePeriodSeconds: 0
      containers: [{name: main, image: %q, imagePullPolicy: Never, command: [httpd, -f, -p, "8080"]}]
`, s.nodes[1], os.Getenv("WORKLOAD_IMAGE")), "kubectl apply -f -; kubectl rollout status deploy/front --timeout 3m")
	s.wait("Service default/db can reach 1 of the 1", "kubectl plait trace deploy/front svc/db")
	s.wait("default/front-", "kubectl plait pods deploy/front")
	s.run("kubectl delete deploy/front --cascade=foreground")

	s.wait("3 of 3 agents are ready", "kubectl plait status")
	s.wait(s.nodes[2], "kubectl plait pods -A | grep '^default/db '")
	s.wait("This is the view from", "kubectl plait services svc/db")
	s.wait("3", `kubectl plait nodes -o json | grep -c '"agent": "ready"'`)

	// This Node lacks the label that the DaemonSets select by, so it gets no pod of Plait's.
	s.feed(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "absent"}}`, "kubectl create -f -")
	s.wait("FAIL  absent: installed", "! kubectl plait doctor --probes 0")
	s.wait("the node has no pod of Plait's agent", "(! kubectl plait status) | grep '^absent '")
	s.run("kubectl delete node absent")
	s.wait("No fault found on 3 nodes", "kubectl plait doctor")
}
