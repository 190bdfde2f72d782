package main

import (
	"bufio"
	"fmt"
	"maps"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/plait-net/plait/test/lab"
)

// The callers.
const (
	fromPod  = "a pod"
	fromHost = "the host"
)

// serviceNode is a node with a client and the probe's backends, on which one proxy is measured.
type serviceNode struct {
	*lab.Node
	bench *bench
	api   *lab.API
	// callers has those that the proxy serves.
	callers map[string]*lab.Host
	// backends are the probe's endpoints, and spare is the pod that the next change brings in.
	backends []*lab.Pod
	spare    *lab.Pod
	// deadline is when the measures are cut off.
	deadline time.Time
}

// newServiceNode returns one whose pods have a network, and no Services yet.
func (b *bench) newServiceNode(l *lab.Lab) *serviceNode {
	n := &serviceNode{Node: l.AddNode(fmt.Sprint("node-", len(l.Nodes))), bench: b, api: l.API}
	l.Register(n.Member)
	l.Replace(n.Member)
	n.StartAgentWithoutServices()
	n.WaitReady()
	n.callers = map[string]*lab.Host{fromPod: n.Pod("client").Host, fromHost: n.Host}
	for i := range endpointsEach {
		n.backends = append(n.backends, n.Pod(fmt.Sprint("backend-", i)))
	}
	n.spare = n.Pod("spare")
	n.patchProbe()
	return n
}

// stop leaves the processors to the next node.
func (n *serviceNode) stop() {
	n.Agent.Stop(syscall.SIGKILL)
	n.Vswitchd.Stop(syscall.SIGKILL)
	n.Database.Stop(syscall.SIGKILL)
}

func (n *serviceNode) patchProbe() {
	var entries []string
	for _, pod := range n.backends {
		entries = append(entries, fmt.Sprintf(`{"addresses": ["%s"], "nodeName": %q}`, pod.Addresses[0], n.Name))
	}
	n.api.Patch(lab.SlicesPath+"/"+probeName, `{"endpoints": [%s]}`, strings.Join(entries, ", "))
}

// callProbe opens one connection, and returns the name of the pod that answers.
func callProbe(caller *lab.Host) (string, error) {
	conn, err := caller.Dial("tcp", 0, probeAddress)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	name, err := bufio.NewReader(conn).ReadString(' ')
	return strings.TrimSpace(name), err
}

// untilReached calls the probe until each caller has reached a pod, and returns the milliseconds since began for each.
// Its pauses grow with the wait: they add about a hundredth, and leave the processors to a proxy that takes long.
func (n *serviceNode) untilReached(pod *lab.Pod, began time.Time) (took map[string]float64, inTime bool) {
	took = map[string]float64{}
	waiting := maps.Clone(n.callers)
	for len(waiting) > 0 && time.Now().Before(n.deadline) {
		lab.Must(n.bench, n.Vswitchd.Running()) // or a crash would pass for a slow proxy
		for name, caller := range waiting {
			if answer, _ := callProbe(caller); answer == pod.Name {
				took[name] = milliseconds(time.Since(began))
				delete(waiting, name)
			}
		}
		time.Sleep(time.Since(began) / (100 * endpointsEach))
	}
	return took, len(waiting) == 0
}

// untilIdle waits until a proxy, the programs that it runs, and the switch have no work left.
func (n *serviceNode) untilIdle(proxy *lab.Process) (inTime bool) {
	busy := func() float64 { return n.bench.busyWithChildren(proxy) + n.bench.busy(n.Vswitchd) }
	for time.Now().Before(n.deadline) {
		lab.Must(n.bench, proxy.Running())
		before := busy()
		time.Sleep(250 * time.Millisecond)
		if busy()-before < 10 && proxy.Children().Running == "" {
			return true
		}
	}
	return false
}

// changes replaces one of the probe's endpoints again and again, and prints how long that takes.
// It returns the medians by caller, and how many rounds ended before the deadline.
func (n *serviceNode) changes(name string, proxy *lab.Process, rounds int) (medians map[string]float64, done int) {
	times := map[string]samples{}
	var busy samples
	for ; done < rounds; done++ {
		joining := n.spare
		n.spare = n.backends[0]
		n.backends = append(n.backends[1:], joining)
		before := n.bench.busyWithChildren(proxy)
		began := time.Now()
		n.patchProbe()
		took, inTime := n.untilReached(joining, began)
		if !inTime || !n.untilIdle(proxy) {
			break
		}
		busy = append(busy, n.bench.busyWithChildren(proxy)-before)
		for caller := range took {
			times[caller] = append(times[caller], took[caller])
		}
	}
	medians = map[string]float64{}
	for _, caller := range []string{fromPod, fromHost} {
		if len(times[caller]) > 0 {
			medians[caller] = show(name+": one change, from "+caller, "ms", times[caller])
		}
	}
	if done > 0 {
		show(name+": a change, own processor time", "ms", busy)
	}
	return medians, done
}

// busyWithChildren is busy, with the programs that a process has run to their end.
func (b *bench) busyWithChildren(p *lab.Process) float64 {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.PID()))
	lab.Must(b, err)
	// cutime and cstime are the 14th and 15th fields after the name.
	user := b.number(string(text), `\)(?: \S+){13} (\d+)`)
	system := b.number(string(text), `\)(?: \S+){14} (\d+)`)
	const millisecondsPerTick = 10
	return b.busy(p) + (user+system)*millisecondsPerTick
}
