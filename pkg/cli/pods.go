package cli

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

func (o *options) podsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "pods",
		Short: "List a node's pods, with their links and ports",
		Example: examples(
			"plaitctl pods",
			"plaitctl pods --node worker-1 -n shop",
		),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			reply, err := o.askTarget(cmd.Context(), inspect.Request{Operation: inspect.OpPods})
			if err != nil {
				return err
			}
			defaultState := stateOK
			if reply.PodsError != "" {
				defaultState = "unknown"
				printError(fmt.Errorf("the pods' states are unknown: %s", reply.PodsError))
			}
			pods := podsIn(o.namespace, reply.Pods)
			return o.emit(pods, func() { o.printPods(pods, defaultState) })
		},
	}
}

// podsIn returns the pods of a namespace, or all of them for "".
func podsIn(namespace string, all []api.Pod) []api.Pod {
	pods := []api.Pod{} // JSON shows an empty list, not null
	for _, pod := range all {
		if namespace == "" || strings.HasPrefix(pod.Name, namespace+"/") {
			pods = append(pods, pod)
		}
	}
	return pods
}

// printPods shows defaultState for a pod that has no known problem.
func (o *options) printPods(pods []api.Pod, defaultState string) {
	var rows [][]string
	for _, pod := range pods {
		rows = append(rows, []string{
			cmp.Or(pod.Name, "-"),
			commaSeparated(pod.Addresses),
			pod.Link,
			strconv.Itoa(pod.Port),
			strconv.Itoa(pod.MTU),
			cmp.Or(pod.Problem, defaultState),
		})
	}
	o.printList([]string{"NAME", "ADDRESSES", "LINK", "PORT", "MTU", "STATE"}, rows)
}
