package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/internal/capture"
	"github.com/plait-net/plait/pkg/internal/inspect"
	"github.com/plait-net/plait/pkg/internal/podname"
)

// toStdout is the value of --write for standard output.
const toStdout = "-"

// capturer holds the flags of the capture command.
type capturer struct {
	*options
	path   string
	limits capture.Options
}

func (o *options) captureCommand() *cobra.Command {
	c := &capturer{options: o}
	cmd := &cobra.Command{
		Use:   "capture POD -w FILE",
		Short: "Write a pod's packets into a pcap file",
		Long: `Write a pod's packets into a pcap file, for tcpdump or Wireshark.

It has all that the pod sends, also what is then dropped, and all that reaches the pod.
The pod needs no tool. The capture ends with Ctrl-C, at a limit, or when the pod goes.`,
		Example: examples(
			"plaitctl capture shop/web -w web.pcap",
			"plaitctl capture -n shop deploy/web --port 53 --for 30s -w dns.pcap",
			"plaitctl capture shop/web -w - | tcpdump -n -r -",
			"plaitctl capture shop/web -w - | wireshark -k -i -",
		),
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: o.completePods,
		RunE: func(cmd *cobra.Command, args []string) error {
			return c.run(cmd.Context(), args[0])
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&c.path, "write", "w", "", "new `file` to write, or - for standard output")
	flags.Uint64VarP(&c.limits.Count, "count", "c", 0, "end after this `number` of packets")
	flags.DurationVar(&c.limits.Duration, "for", 0, "end after this time")
	flags.Uint16Var(&c.limits.Port, "port", 0, "only packets from or to this TCP, UDP or SCTP `port`")
	flags.Uint32VarP(&c.limits.SnapLength, "snap-length", "s", 0, "keep only the first `bytes` of each packet")
	return cmd
}

func (c *capturer) checkFlags() error {
	switch {
	case c.path == "":
		return errors.New("say where the packets go with -w FILE, or with -w - for a pipe")
	case c.path == toStdout && isTerminal(os.Stdout):
		return errors.New("a pcap is not fit for a terminal; give -w FILE, or add: | tcpdump -n -r -")
	case c.format != "":
		return errors.New("a capture is always a pcap, so --output does not apply")
	}
	return c.limits.Check()
}

func (c *capturer) run(ctx context.Context, text string) error {
	if err := c.checkFlags(); err != nil {
		return err
	}
	pod, err := c.findOnePod(ctx, text)
	if err != nil {
		return err
	}
	if pod.kind == endpointNode {
		return fmt.Errorf("pod %s is on the host network, so it has no link of its own; run tcpdump on %s", pod.name, pod.node)
	}

	stream, stop := c.start(ctx, pod)
	defer stop()
	receiver, err := capture.Receive(stream)
	if err != nil {
		return err
	}
	// The file is made only now, so that a failure to start leaves none.
	out, err := c.create()
	if err != nil {
		return err
	}
	notice("capturing %s on %s, link %s; Ctrl-C ends it", pod.name, receiver.Start.Node, receiver.Start.Link)

	ending, err := receiver.WritePcap(out)
	if errors.Is(err, capture.ErrBrokenOff) && wasInterrupted(ctx) {
		notice("the last packets before Ctrl-C may be missing, and are not counted; --for and --count wait for them")
		err = nil
	}
	if ending == capture.LinkDeleted {
		notice("pod %s has gone", pod.name)
	}
	notice("packets captured: %d, left out by the kernel: %d", receiver.Packets, receiver.Lost)
	if receiver.Lost > 0 {
		notice("they came faster than they were written, which --port or --snap-length may cure; the pod has lost none by that")
	}
	return errors.Join(err, out.Close())
}

// wasInterrupted waits a moment. A terminal's Ctrl-C also goes to the command of --via, which may end first.
func wasInterrupted(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return true
	case <-time.After(time.Second):
		return false
	}
}

// start has the pod's node capture, and returns what the node sends. stop ends that, and waits for the end.
func (c *capturer) start(ctx context.Context, pod endpoint) (stream io.Reader, stop func()) {
	namespace, name, _ := strings.Cut(pod.name, "/")
	request := inspect.Request{
		Operation: inspect.OpCapture,
		Capture:   inspect.Capture{Pod: podname.Of(namespace, name), Address: pod.addresses[0], Options: c.limits},
	}
	ctx, cancel := context.WithCancel(ctx)
	reader, writer := io.Pipe()
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_ = writer.CloseWithError(c.stream(ctx, pod.node, request, writer))
	}()
	return reader, func() {
		cancel()
		_ = reader.Close()
		<-ended
	}
}

// create opens the output. Packets are private, so only its owner can read a file.
func (c *capturer) create() (*os.File, error) {
	if c.path == toStdout {
		return os.Stdout, nil
	}
	return os.OpenFile(c.path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
}
