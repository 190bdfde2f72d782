//go:build vm

package vm

import (
	"fmt"
	"net"
	"strings"
)

const webPort = "8080"

// The page is many packets long, and ends with the pod's name.
const podManifest = `apiVersion: v1
kind: Pod
metadata: {name: %[1]s, labels: {app: %[1]s}}
spec:
  nodeName: %[2]s
  terminationGracePeriodSeconds: 0
  automountServiceAccountToken: false
  containers:
    - name: main
      image: plait.test/busybox:1
      imagePullPolicy: Never
      command: [sh, -c, "cd /tmp; seq 5000 >index.html; echo %[1]s >>index.html; exec httpd -f -p 8080 -r %[1]s"]`

// pod is a web server. Its shell has the guest's programs, in the pod's network.
type pod struct {
	shell
	name string
	node *guest
	// addresses has the IPv4 address first.
	addresses []string
}

// createPod does not wait for the pod to start.
func createPod(name string, node *guest) *pod {
	node.control.apply(fmt.Sprintf(podManifest, name, node.name))
	return &pod{name: name, node: node}
}

func (p *pod) waitRunning() {
	control := p.node.control
	control.wait("kubectl get pod "+p.name+" -o jsonpath={.status.phase}", "Running")
	p.addresses = strings.Fields(control.run("kubectl get pod " + p.name + " -o jsonpath={.status.podIPs[*].ip}"))
	if len(p.addresses) != 2 {
		control.t.Fatalf("%s has the addresses %v, and not one of each family", p.name, p.addresses)
	}
	pid := p.node.wait(fmt.Sprintf("pgrep -f '^httpd .* %s$'", p.name))
	p.shell = shell{t: control.t, try: func(script string) (string, error) {
		return p.node.try(fmt.Sprintf("nsenter --net --target %s bash -e -o pipefail <<'POD'\n%s\nPOD", pid, script))
	}}
}

// waitPage waits until the pod gets the whole page of a server from an address.
func (p *pod) waitPage(address, port string, server *pod) {
	p.t.Helper()
	p.wait(fmt.Sprintf(`printf 'GET / HTTP/1.0\r\n\r\n' | timeout 10 socat -t 10 - 'TCP:%s' | tail -n 2`,
		net.JoinHostPort(address, port)), "5000\n"+server.name)
}

// waitDropped waits until a connection times out, and checks that the server answers itself at that address.
func (p *pod) waitDropped(address, port string, server *pod) {
	p.t.Helper()
	p.wait(fmt.Sprintf("! socat /dev/null 'TCP:%s,connect-timeout=3'", net.JoinHostPort(address, port)), "timed out")
	server.waitPage(address, port, server)
}
