// Package cli is plaitctl, the command line for looking at Plait.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// options are the flags that all commands share, and what follows from them.
type options struct {
	kubeconfig, context, namespace string
	node, via                      string
	runDir, ovsRunDir              string
	format                         format

	out     *printer
	cluster func() (*cluster, error)
}

// errFindings makes the exit status 1 after a command has printed why.
var errFindings = errors.New("see above")

// Main runs plaitctl under the name args[0], and returns its exit status: 1 if
// it found a fault in the network, and 2 if it could not do its work.
func Main(ctx context.Context, args []string) int {
	klog.SetLogger(logr.Discard()) // client-go's errors come back as errors too
	o := &options{out: newPrinter(os.Stdout)}
	o.cluster = sync.OnceValues(o.connect)
	root := &cobra.Command{
		Use:   "plaitctl",
		Short: "Look at the Plait pod network",
		Long: "Look at the Plait pod network.\n\nOn a node it uses the local sockets, as root. Elsewhere it uses the kubeconfig,\n" +
			"and runs itself in the agents' pods.",
		Example:      "  plaitctl doctor\n  plaitctl trace shop/web shop/db --port 5432\n  plaitctl flows --node worker-1 --hit",
		SilenceUsage: true, SilenceErrors: true,
	}
	switch name := strings.TrimSuffix(filepath.Base(args[0]), ".exe"); name {
	case "kubectl_complete-plait":
		args = append([]string{name, cobra.ShellCompRequestCmd}, args[1:]...)
	case "kubectl-plait":
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl plait"}
	}
	flags := root.PersistentFlags()
	flags.StringVar(&o.kubeconfig, "kubeconfig", "", "kubeconfig `file`")
	flags.StringVar(&o.context, "context", "", "kubeconfig context to use")
	flags.StringVarP(&o.namespace, "namespace", "n", "", "namespace of pods that are named without one")
	flags.StringVar(&o.node, "node", "", "`name` of the node to look at (default this one)")
	flags.StringVar(&o.via, "via", "", "reach other nodes by running `command` NODE plaitctl, as with ssh, in place of pods/exec")
	flags.StringVar(&o.runDir, "run-dir", "", "the agent's `directory` on the node (default /run/plait)")
	flags.StringVar(&o.ovsRunDir, "ovs-run-dir", "", "`directory` of Open vSwitch's sockets (default the agent's, or /run/openvswitch)")
	flags.VarP(&o.format, "output", "o", "output format: `json|yaml|wide`")
	_ = root.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"json", "yaml", "wide"}, cobra.ShellCompDirectiveNoFileComp))
	_ = root.RegisterFlagCompletionFunc("node", completeWith(o.nodeNames))
	root.AddCommand(o.statusCommand(), o.nodesCommand(), o.podsCommand(), o.flowsCommand(), o.traceCommand(),
		o.doctorCommand(), o.pauseCommand(), o.bundleCommand(), answerCommand())

	root.SetArgs(args[1:])
	err := errors.Join(root.ExecuteContext(ctx), o.out.Flush())
	switch {
	case err == nil:
		return 0
	case ctx.Err() != nil:
		return 130
	case errors.Is(err, errFindings):
		return 1
	}
	for line := range strings.SplitSeq("plaitctl: "+strings.TrimSpace(err.Error()), "\n") {
		fmt.Fprintln(os.Stderr, plain(strings.ReplaceAll(line, "\t", "  ")))
	}
	return 2
}

// answerCommand is the far end of a request to another node.
func answerCommand() *cobra.Command {
	return &cobra.Command{
		Use: "answer", Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var request inspect.Request
			if err := json.NewDecoder(os.Stdin).Decode(&request); err != nil {
				return err
			}
			return json.NewEncoder(os.Stdout).Encode(inspect.Run(cmd.Context(), request))
		},
	}
}

func completeWith(names func(context.Context) ([]string, error)) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, prefix string) (matches []string, _ cobra.ShellCompDirective) {
		all, _ := names(cmd.Context())
		for _, name := range all {
			if strings.HasPrefix(name, prefix) {
				matches = append(matches, plain(name))
			}
		}
		return matches, cobra.ShellCompDirectiveNoFileComp
	}
}
