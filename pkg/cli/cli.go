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
	"github.com/plait-net/plait/pkg/internal/version"
)

// The exit statuses.
const (
	exitOK          = 0
	exitFault       = 1
	exitError       = 2
	exitInterrupted = 130 // what a shell reports for SIGINT
)

// maxSuggestions is how many names an error offers in place of a missing or mistyped one.
const maxSuggestions = 3

// errFindings is returned by a command that has found a fault in the network, and has already printed it.
var errFindings = errors.New("see above")

// options holds the flags and the resources that all commands share.
type options struct {
	kubeconfig string
	context    string
	namespace  string
	node       string
	via        string
	runDir     string
	ovsRunDir  string
	format     format
	// allNamespaces is -A. If it is set, namespace is "".
	allNamespaces bool

	out *printer
	// cluster loads the kubeconfig on first use. It returns errNoCluster if there is none.
	cluster func() (*cluster, error)
}

// Main runs plaitctl under the name args[0], and returns its exit status: 1 if
// it found a fault in the network, and 2 if it could not do its work.
func Main(ctx context.Context, args []string) int {
	// client-go returns the errors that it logs, so its log would only repeat them.
	klog.SetLogger(logr.Discard())

	o := &options{out: newPrinter(os.Stdout)}
	o.cluster = sync.OnceValues(o.connect)
	root := o.rootCommand()

	// kubectl runs a plugin, and the plugin's completion, under these names.
	program := strings.TrimSuffix(filepath.Base(args[0]), ".exe")
	args = args[1:]
	switch program {
	case "kubectl-plait":
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl plait"}
	case "kubectl_complete-plait":
		args = append([]string{cobra.ShellCompRequestCmd}, args...)
	}
	root.SetArgs(args)

	runErr := root.ExecuteContext(ctx)
	flushErr := o.out.Flush()
	err := errors.Join(runErr, flushErr)
	switch {
	case err == nil:
		return exitOK
	case ctx.Err() != nil:
		return exitInterrupted
	case errors.Is(err, errFindings):
		return exitFault
	}
	printError(err)
	return exitError
}

func (o *options) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "plaitctl",
		Short: "Look at the Plait pod network",
		Long: `Look at the Plait pod network.

On a node it uses the local sockets, as root. Elsewhere it uses the kubeconfig,
and runs itself in the agents' pods.

Names are as kubectl takes them: web, pod/web, deploy/web, svc/db or node/worker-1.
In place of --namespace, put the namespace first: shop/web or shop/deploy/web.`,
		Example: examples(
			"plaitctl doctor",
			"plaitctl watch --since 10m",
			"plaitctl trace shop/web shop/db --port 5432",
			"plaitctl flows --node worker-1 --hit",
		),
		Version:       version.String(),
		SilenceUsage:  true,
		SilenceErrors: true,

		PersistentPreRunE: func(*cobra.Command, []string) error { return o.normalise() },
	}

	flags := root.PersistentFlags()
	flags.StringVar(&o.kubeconfig, "kubeconfig", "", "kubeconfig `file`")
	flags.StringVar(&o.context, "context", "", "kubeconfig context to use")
	flags.StringVarP(&o.namespace, "namespace", "n", "", "namespace to list, and of what is named without one")
	flags.BoolVarP(&o.allNamespaces, "all-namespaces", "A", false, "list all namespaces, whatever --namespace says")
	flags.StringVar(&o.node, "node", "", "`name` of the node to look at (default this one, or from a workstation all)")
	flags.StringVar(&o.via, "via", "",
		"reach other nodes by running `command` NODE plaitctl, as with ssh, in place of pods/exec")
	flags.StringVar(&o.runDir, "run-dir", "", "the agent's `directory` on the node (default /run/plait)")
	flags.StringVar(&o.ovsRunDir, "ovs-run-dir", "",
		"`directory` of Open vSwitch's sockets (default the agent's, or /run/openvswitch)")
	flags.VarP(&o.format, "output", "o", "output format: `json|yaml|wide`")
	_ = root.RegisterFlagCompletionFunc("output", completeFrom(formatNames))
	_ = root.RegisterFlagCompletionFunc("node", o.completeNames(nodeResource))
	_ = root.RegisterFlagCompletionFunc("namespace", completeWith(o.namespaceNames))

	root.AddCommand(
		o.statusCommand(),
		o.nodesCommand(),
		o.podsCommand(),
		o.servicesCommand(),
		o.flowsCommand(),
		o.traceCommand(),
		o.captureCommand(),
		o.watchCommand(),
		o.connectionsCommand(),
		o.suggestCommand(),
		o.doctorCommand(),
		o.pauseCommand(),
		o.rotateKeyCommand(),
		o.bundleCommand(),
		o.versionCommand(),
		o.hookCommand(),
		answerCommand(),
		streamCommand(),
	)
	return root
}

// normalise brings the shared flags into the form that commands read.
func (o *options) normalise() error {
	if o.allNamespaces {
		o.namespace = ""
	}
	if o.namespace != "" && unfitForPath(o.namespace) {
		return fmt.Errorf("--namespace: %q is not a namespace's name", o.namespace)
	}
	node, err := parseNodeName(o.node)
	if err != nil {
		return fmt.Errorf("--node: %w", err)
	}
	o.node = node
	return nil
}

// examples indents command lines for a command's help.
func examples(lines ...string) string {
	return "  " + strings.Join(lines, "\n  ")
}

// printError writes an error to stderr. It keeps the line breaks, and escapes other control characters.
func printError(err error) {
	text := "plaitctl: " + strings.TrimSpace(err.Error())
	text = strings.ReplaceAll(text, "\t", "  ")
	for line := range strings.SplitSeq(text, "\n") {
		fmt.Fprintln(os.Stderr, printable(line))
	}
}

// answerCommand is what plaitctl runs on another node. It reads one request from stdin, and writes the reply to stdout.
func answerCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "answer",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var request inspect.Request
			if err := json.NewDecoder(os.Stdin).Decode(&request); err != nil {
				return err
			}
			reply := inspect.Run(cmd.Context(), request)
			return json.NewEncoder(os.Stdout).Encode(reply)
		},
	}
}
