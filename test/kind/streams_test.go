//go:build kind

package kind

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/plait-net/plait/test/lab"
)

// client is a run of plaitctl that goes on in the background.
type client struct {
	*exec.Cmd
	// stdout is the path of the file that has its output.
	stdout string
}

// startClient runs plaitctl on the workstation, and waits until it says on stderr that it has begun.
func (s *story) startClient(args, begun string) client {
	s.t.Helper()
	stdout := filepath.Join(s.t.TempDir(), "stdout")
	cmd := s.command(fmt.Sprintf("exec kubectl-plait %s >%s 2>%[2]s.err", args, stdout))
	lab.Must(s.t, cmd.Start())
	s.wait(begun, "cat %s.err", stdout)
	return client{Cmd: cmd, stdout: stdout}
}

// interrupt presses Ctrl-C, after which the client must end with status 0.
func (s *story) interrupt(c client) {
	s.t.Helper()
	lab.Must(s.t, c.Process.Signal(os.Interrupt))
	if err := c.Wait(); err != nil {
		s.t.Fatalf("%v: %s", err, s.run("cat %s.err", c.stdout))
	}
}

// waitStreams waits until so many processes of plaitctl run on a node.
func (s *story) waitStreams(node string, count int) {
	s.t.Helper()
	s.wait(fmt.Sprintf("<%d>", count), `docker exec %s sh -c 'echo "<$(ps -C plaitctl -o pid= | wc -l)>"'`, node)
}

func (s *story) capture() {
	dbNode := s.nodes[2]
	capture := s.startClient("capture db --port 8080 -w -", "capturing default/db on "+dbNode)
	s.fetch("web", s.db+":8080", "db")
	const read = "tcpdump -Z root -n -A -r - <%s"
	s.wait("200 OK", read, capture.stdout)
	s.interrupt(capture)
	lab.Must(s.t, lab.Holds(s.run(read, capture.stdout), "IP "+s.web+".", "IP "+s.db+".8080 > "))
	s.waitStreams(dbNode, 0)

	killed := s.startClient("capture db -w -", "capturing default/db")
	s.waitStreams(dbNode, 1)
	lab.Must(s.t, killed.Process.Kill())
	_ = killed.Wait() // it reports the signal
	s.waitStreams(dbNode, 0)
}

func (s *story) watchAndSuggest() {
	suggest := s.startClient("suggest --for 5m", "Watching default on 3 of 3 nodes")
	watch := s.startClient("watch -n default", "Watching 3 of 3 nodes")
	s.fetch("web", s.db+":8080", "db")
	s.wait("default/db", "grep allowed %s | grep default/web", watch.stdout)
	s.interrupt(suggest)

	s.t.Log(s.run("cat %s; kubectl apply -f - <%[1]s", suggest.stdout))
	s.waitDropped("db", s.web+":8080", "web")
	s.fetch("web", s.db+":8080", "db")
	s.wait("default/suggested-default-deny", "grep dropped %s", watch.stdout)

	s.t.Log("the watch goes on when an agent's pod is replaced")
	s.run("kubectl -n kube-system delete pod -l app.kubernetes.io/name=plait,app.kubernetes.io/component=agent "+
		"--field-selector spec.nodeName=%s", s.nodes[1])
	s.wait("<2>", `echo "<$(grep -c 'Watching 3 of 3' %s.err)>"`, watch.stdout)
	s.wait("3 of 3 agents are ready", "kubectl plait status")
	s.interrupt(watch)
	s.run("kubectl delete -f %s", suggest.stdout)
	s.fetch("db", s.web+":8080", "web")
	for _, node := range s.nodes {
		s.waitStreams(node, 0)
	}
}
