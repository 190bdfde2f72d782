package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// statusTimeout is how long a node may take to give its status before it counts as unreachable.
// It is longer than a node waits for its own agent.
const statusTimeout = 30 * time.Second

// agentState says in a word how a node's agent is doing.
type agentState string

const (
	agentReady   agentState = "ready"
	agentUnready agentState = "unready"
	// agentDown is an agent that does not run or does not answer.
	agentDown agentState = "down"
	// agentMissing is that of a node which has no pod for it.
	agentMissing agentState = "missing"
	// agentUnreachable is that of a node which could not be asked.
	agentUnreachable agentState = "unreachable"
	// agentUnknown is that of a node which was not asked.
	agentUnknown agentState = "unknown"
)

// agentHealth is a part of the JSON of the nodes and status commands.
type agentHealth struct {
	Agent agentState `json:"agent"`
	// AgentProblem is a sentence, for each state but agentReady and agentUnknown.
	AgentProblem string `json:"agentProblem,omitempty"`
}

func troubledAgent(state agentState, format string, args ...any) agentHealth {
	return agentHealth{Agent: state, AgentProblem: fmt.Sprintf(format, args...)}
}

// agentReport is what is known of one node's agent.
type agentReport struct {
	Node string `json:"node"`
	agentHealth
	// Status is nil if the agent gave none.
	Status *api.Status `json:"status,omitempty"`
}

func (o *options) askAgents(ctx context.Context, nodes []string) []agentReport {
	return onNodes(nodes, func(node string) agentReport { return o.askAgent(ctx, node) })
}

// askAgent asks a node for its agent's status.
func (o *options) askAgent(ctx context.Context, node string) agentReport {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	reply, err := o.ask(ctx, node, inspect.Request{Operation: inspect.OpStatus})
	report := agentReport{Node: node}
	switch {
	case reply.Error != "":
		report.agentHealth = troubledAgent(agentDown, "%s", reply.Error)
	case errors.Is(ctx.Err(), context.DeadlineExceeded) && err != nil:
		report.agentHealth = troubledAgent(agentUnreachable, "the node gave no answer within %s", statusTimeout)
	case err != nil:
		report.agentHealth = troubledAgent(agentUnreachable, "%v", err)
	case reply.Status.Ready:
		report.Agent = agentReady
		report.Status = &reply.Status
	default:
		report.agentHealth = troubledAgent(agentUnready, "the agent is not ready: %s", reply.Status.Reason)
		report.Status = &reply.Status
	}
	return report
}

// agentHealth judges a node's agent by its Pod alone.
func (pods plaitPods) agentHealth() agentHealth {
	pod, found := pods[componentAgent]
	switch {
	case !found:
		return troubledAgent(agentMissing, "the node has no pod of Plait's agent")
	case !running(pod):
		return troubledAgent(agentDown, "the agent's pod %s is not running: %s", pod.Name, whyStopped(pod))
	case !pod.Status.ContainerStatuses[0].Ready:
		return troubledAgent(agentUnready, "the agent's pod %s is not ready", pod.Name)
	case !ready(pod):
		return troubledAgent(agentUnready, "the agent's pod %s is not ready; its node may be down", pod.Name)
	}
	return agentHealth{Agent: agentReady}
}

// whyStopped returns the reason that kubectl would show for a pod that is not running, such as CrashLoopBackOff.
func whyStopped(pod corev1.Pod) string {
	reason := pod.Status.Reason
	if len(pod.Status.ContainerStatuses) > 0 {
		switch state := pod.Status.ContainerStatuses[0].State; {
		case state.Waiting != nil:
			reason = state.Waiting.Reason
		case state.Terminated != nil:
			reason = state.Terminated.Reason
		}
	}
	return cmp.Or(reason, string(pod.Status.Phase))
}
