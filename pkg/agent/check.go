package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/events"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// standardInput stands for that in place of a path.
const standardInput = "-"

// newCheckCommand returns "plaitd check". It calls understood once the command line has proved right.
func newCheckCommand(flags *config.Flags, understood func()) *cobra.Command {
	var show bool
	command := &cobra.Command{
		Use:   "check",
		Short: "List the faults of a settings file and a nodes file, without starting",
		Long: "List the faults of a settings file (--config) and a nodes file (--nodes-file), without starting.\n" +
			"It needs no root, and reads nothing else. Either may be -, for standard input.\n" +
			"It takes the agent's flags, which override the settings file as they do for the agent.\n" +
			"The exit status is 1 if there is a fault, and 2 if the command line is wrong.",
		Example: "  plaitd check --config settings.yaml --nodes-file nodes.yaml --node-name east\n" +
			"  kubectl -n kube-system get configmap plait -o yaml | plaitd check --config -",
		RunE: func(command *cobra.Command, _ []string) error {
			if err := validateForCheck(flags); err != nil {
				return err
			}
			understood()
			c := checkRun{flags: flags, show: show, in: command.InOrStdin(), out: command.OutOrStdout()}
			return c.run()
		},
	}
	command.Flags().BoolVar(&show, "show", false, "also print what was read, with the defaults filled in")
	return command
}

func validateForCheck(flags *config.Flags) error {
	switch {
	case flags.ConfigFile == "" && flags.NodesFile == "":
		return errors.New("give --config, --nodes-file or both")
	case flags.ConfigFile == standardInput && flags.NodesFile == standardInput:
		return errors.New("only one of the files can be standard input")
	}
	_, portErr := flags.PortFault()
	return cmp.Or(flags.Validate(), portErr, host.CheckConfName(flags.CNIConf))
}

// checkRun is one run of "plaitd check".
type checkRun struct {
	flags  *config.Flags
	show   bool
	in     io.Reader
	out    io.Writer
	faults int
}

func (c *checkRun) run() error {
	settings := c.flags.Check(nil).Settings
	if c.flags.ConfigFile != "" {
		settings = c.checkSettings()
	}
	if c.flags.NodesFile != "" {
		c.checkNodes(settings)
	}
	if c.faults > 0 {
		return fmt.Errorf("found %s", count(c.faults, "fault"))
	}
	return nil
}

// checkSettings returns the settings that are good, over the defaults.
func (c *checkRun) checkSettings() config.Settings {
	data, err := c.read(c.flags.ConfigFile)
	checked := c.flags.Check(data)
	if err != nil {
		checked.Faults = yamlfile.FaultsOf(err)
	}
	summary := count(checked.Keys, "setting") + " and " + count(len(checked.Profiles), "profile")
	if c.flags.NodesFile != "" && len(checked.Profiles) > 0 {
		summary += "; profiles need Kubernetes' labels, so none applies with a nodes file"
	}
	c.report(c.flags.ConfigFile, checked.Faults, summary)
	if c.show && err == nil {
		c.showSettings(checked)
	}
	return checked.Settings
}

func (c *checkRun) checkNodes(settings config.Settings) {
	data, err := c.read(c.flags.NodesFile)
	if err != nil {
		c.report(c.flags.NodesFile, yamlfile.FaultsOf(err), "")
		return
	}
	nodes, faults := cluster.CheckFile(data, c.flags.NodeName, settings)
	c.report(c.flags.NodesFile, faults, count(len(nodes), "node"))
	if c.show {
		c.showNodes(nodes)
	}
}

func (c *checkRun) read(path string) ([]byte, error) {
	if path != standardInput {
		return yamlfile.Read(path)
	}
	// One byte more than any file may have is enough to refuse it.
	data, err := io.ReadAll(io.LimitReader(c.in, yamlfile.MaxSize+1))
	if err == nil && len(data) == 0 {
		return nil, yamlfile.Fault{Problem: "it is empty", Hint: "see whether the command before the pipe has failed"}
	}
	return data, err
}

// report prints a file's faults, or else its summary.
func (c *checkRun) report(path string, faults yamlfile.Faults, summary string) {
	if path == standardInput {
		path = "stdin"
	}
	if len(faults) == 0 {
		c.printLine("%s: ok, %s", path, summary)
	}
	for _, fault := range faults {
		if fault.Line == 0 {
			c.printLine("%s: %s", path, fault.Problem)
		} else {
			c.printLine("%s:%d: %s", path, fault.Line, fault.Problem)
		}
		c.printLine("    hint: %s", fault.Hint)
	}
	c.faults += len(faults)
}

func (c *checkRun) showSettings(checked config.Checked) {
	c.showValues("    ", checked.Settings.Values())
	for _, p := range checked.Profiles {
		var labels []string
		for _, key := range slices.Sorted(maps.Keys(p.Labels)) {
			labels = append(labels, strconv.Quote(key+"="+p.Labels[key]))
		}
		c.printLine("    profile %q, for nodes with %s", p.Name, strings.Join(labels, " and "))
		c.showValues("        ", p.Values)
	}
}

func (c *checkRun) showValues(indent string, values map[string]string) {
	for _, key := range slices.Sorted(maps.Keys(values)) {
		c.printLine("%s%s: %s", indent, key, cmp.Or(values[key], `""`))
	}
}

func (c *checkRun) showNodes(nodes []cluster.Node) {
	for _, n := range nodes {
		text := fmt.Sprintf("node %q: subnets %v", n.Name, n.Subnets)
		if n.Underlay.IsValid() {
			text += fmt.Sprintf(", address %s", n.Underlay)
		}
		offer := n.Offered()
		if n.Tunnel != "" {
			text += fmt.Sprintf(", tunnels %v, reached by %s", offer.Receives.List(), n.Tunnel)
		}
		if offer.MAC != (cluster.Offer{}).MAC {
			text += fmt.Sprintf(", mac %s", offer.MAC)
		}
		if offer.Key.Valid() {
			text += fmt.Sprintf(", publicKey %s", offer.Key)
		}
		c.printLine("    %s", text)
	}
}

// printLine keeps the text of a file, or its name, from steering the terminal.
func (c *checkRun) printLine(format string, args ...any) {
	_, _ = fmt.Fprintln(c.out, events.OneLine(fmt.Sprintf(format, args...)))
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
