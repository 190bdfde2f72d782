package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// placedPod is a pod in the output of the pods command.
type placedPod struct {
	api.Pod
	// Node is left out if the command is about this node, or about that of --node.
	Node string `json:"node,omitempty"`

	state string
}

// podSelection is what the pods command lists.
type podSelection struct {
	nodes []string
	// names has the pods' names on their nodes. If it is empty, all pods of --namespace are listed.
	names []string
}

func (o *options) podsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "pods [NAME]",
		Short: "List pods, with their links and ports",
		Long: `List pods, with their links and ports.

On a node it lists that node's pods, and elsewhere all, unless --node picks a node.
With the name of a pod, a workload or a Service, it lists those pods wherever they are.
With node/NAME, it lists those of that node.`,
		Example: examples(
			"plaitctl pods",
			"plaitctl pods deploy/web -n shop",
			"plaitctl pods --node worker-1 -n shop",
		),
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: o.completePods,
		RunE: func(cmd *cobra.Command, args []string) error {
			selection, err := o.selectPods(cmd.Context(), args)
			if err != nil {
				return err
			}
			return o.showPods(cmd.Context(), selection)
		},
	}
}

func (o *options) selectPods(ctx context.Context, args []string) (podSelection, error) {
	if len(args) == 0 {
		nodes, err := o.targets(ctx)
		return podSelection{nodes: nodes}, err
	}
	ref, err := parseReference(args[0])
	if err != nil {
		return podSelection{}, err
	}
	if ref.resource == nodeResource && o.node == "" {
		return o.selectNode(ctx, ref), nil
	}
	pods, err := o.findSwitchPods(ctx, args[0])
	if err != nil {
		return podSelection{}, err
	}
	selection := podSelection{nodes: nodesOf(pods), names: namesOnNodes(pods)}
	if o.node != "" {
		selection.nodes = []string{o.node}
	}
	return selection, nil
}

// selectNode selects the pods of node/NAME, unless that is a pod in a namespace called node.
func (o *options) selectNode(ctx context.Context, ref reference) podSelection {
	if pod, err := o.searchPod(ctx, ref.text); err == nil {
		return podSelection{nodes: []string{pod.node}, names: []string{nameOnNode(pod.name)}}
	}
	return podSelection{nodes: []string{ref.name}}
}

// showPods shows what it could get before it reports the nodes that failed.
func (o *options) showPods(ctx context.Context, selection podSelection) error {
	withNodes := !slices.Equal(selection.nodes, []string{o.node})
	replies := o.askNodes(ctx, selection.nodes, inspect.Request{Operation: inspect.OpPods})
	if len(replies) == 1 && replies[0].err != nil {
		return replies[0].err
	}

	pods := []placedPod{} // JSON shows an empty list, not null
	var failures, stateErrors []error
	for _, reply := range replies {
		if reply.err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", reply.node, reply.err))
			continue
		}
		node := ""
		if withNodes {
			node = reply.node
		}
		defaultState := stateOK
		if reply.PodsError != "" {
			defaultState = "unknown"
			stateErrors = append(stateErrors, unknownStates(node, reply.PodsError))
		}
		for _, pod := range reply.Pods {
			if selection.has(pod, o.namespace) {
				pods = append(pods, placedPod{Pod: pod, Node: node, state: cmp.Or(pod.Problem, defaultState)})
			}
		}
	}
	for _, err := range firstN(stateErrors, maxFailuresShown) {
		printError(err)
	}
	if len(selection.names) > 0 && len(pods)+len(failures) == 0 {
		return fmt.Errorf("no port on %s belongs to %s", abridge(selection.nodes), abridge(selection.names))
	}
	emitErr := o.emit(pods, func() { o.printPods(pods, withNodes) })
	return errors.Join(emitErr, incomplete(failures, len(replies)))
}

// unknownStates is the warning about a node whose pods were read from their links. The node may be "".
func unknownStates(node, why string) error {
	if node == "" {
		return fmt.Errorf("the pods' states are unknown: %s", why)
	}
	return fmt.Errorf("the states of the pods on %s are unknown: %s", node, why)
}

func (s podSelection) has(pod api.Pod, namespace string) bool {
	if len(s.names) > 0 {
		return slices.Contains(s.names, pod.Name)
	}
	return namespace == "" || strings.HasPrefix(pod.Name, namespace+"/")
}

func (o *options) printPods(pods []placedPod, withNodes bool) {
	header := []string{"NAME", "ADDRESSES", "LINK", "PORT", "MTU", "STATE"}
	if withNodes {
		header = slices.Insert(header, 1, "NODE")
	}
	var rows [][]string
	for _, pod := range pods {
		row := []string{cmp.Or(pod.Name, "-")}
		if withNodes {
			row = append(row, pod.Node)
		}
		row = append(row, commaSeparated(pod.Addresses), pod.Link, strconv.Itoa(pod.Port), strconv.Itoa(pod.MTU), pod.state)
		rows = append(rows, row)
	}
	o.printList(header, rows)
}
