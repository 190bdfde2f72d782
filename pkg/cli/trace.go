package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

const (
	defaultTracePort = 80
	// clientPort is the source port of a traced packet. Any ephemeral port would do.
	clientPort = 40000
)

// traceResult is the path of a packet and of its reply.
type traceResult struct {
	Verdict string `json:"verdict"`
	// Outcome is that of the last leg that could be traced.
	Outcome     inspect.Outcome `json:"outcome"`
	Source      netip.AddrPort  `json:"source"`
	Destination netip.AddrPort  `json:"destination"`
	Request     []inspect.Leg   `json:"request"`
	Reply       []inspect.Leg   `json:"reply,omitempty"`
	// Service is namespace/name, if the destination is known to be one.
	Service string `json:"service,omitempty"`
	// Backends has a result for each of its backends that was traced. If the switch has
	// translated the packet, the first is the one that it chose, whose legs Request and Reply repeat.
	Backends []traceResult `json:"backends,omitempty"`

	// cutShort is true if the packet or its reply could not be followed to its end.
	cutShort bool
}

// tracer holds the flags and the state of the trace command.
type tracer struct {
	*options
	protocol      string
	protocolGiven bool
	port          portFlag
	ipv6          bool

	// serviceName is set once the destination is known to be a Service.
	serviceName string
	// choices says which pod was traced, for each end that has several.
	choices []string

	// nodes is the cluster as an agent sees it. It is empty if nodesErr is set.
	nodes    []api.Node
	nodesErr error
}

func (o *options) traceCommand() *cobra.Command {
	t := &tracer{options: o, port: portFlag{number: defaultTracePort}}
	cmd := &cobra.Command{
		Use:   "trace SOURCE DESTINATION",
		Short: "Say where a packet goes, and if it is dropped, why",
		Long: `Say where a packet goes, and if it is dropped, why.

Each end is a pod, a node, an address, or a workload such as deploy/web, for which
one of its pods is traced. The destination may also be a Service: NAMESPACE/svc/NAME,
or svc/NAME in the namespace of --namespace or else of the source. No packet is sent:
this asks the switches' own tracer. The exit status is 1 if the packet or its reply
is dropped or refused.`,
		Example: examples(
			"plaitctl trace shop/web shop/db --port 5432",
			"plaitctl trace -n shop deploy/web svc/db",
			"plaitctl trace shop/web kube-system/svc/kube-dns --port dns",
			"plaitctl trace -n shop web 10.96.0.10 --port 53 --protocol udp",
			"plaitctl trace worker-1 shop/db",
		),
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: t.completeEnd,
		RunE: func(cmd *cobra.Command, args []string) error {
			t.protocolGiven = cmd.Flags().Changed("protocol")
			return t.run(cmd.Context(), args[0], args[1])
		},
	}
	flags := cmd.Flags()
	flags.Var(&t.port, "port", "destination port, by `number` or by its name in a Service")
	flags.StringVar(&t.protocol, "protocol", "tcp", "`tcp|udp|sctp|icmp`")
	flags.BoolVarP(&t.ipv6, "ipv6", "6", false, "use IPv6 where both ends have both families")
	return cmd
}

// completeEnd completes the names of pods, and for the destination those of Services before their kind is typed.
func (t *tracer) completeEnd(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
	kinds := slices.Concat(workloadResources, []*resource{serviceResource, nodeResource})
	names, directive := t.completeNames(podResource, kinds...)(cmd, args, prefix)
	if _, kind := typedKind(prefix); len(args) == 1 && kind != serviceResource {
		services := t.spellings(cmd.Context(), serviceResource, serviceResource.short+"/")
		names = append(names, completions(services, prefix)...)
	}
	return names, directive
}

func (t *tracer) run(ctx context.Context, source, destination string) error {
	t.protocol = strings.ToLower(t.protocol)
	if !slices.Contains(inspect.Protocols, t.protocol) {
		return fmt.Errorf("the protocol must be one of %s, which %q is not", strings.Join(inspect.Protocols, ", "), t.protocol)
	}
	result, err := t.trace(ctx, source, destination)
	clearProgress()
	if err != nil {
		return err
	}
	if err := t.emit(result, func() { t.printAll(result) }); err != nil {
		return err
	}
	if result.Outcome == inspect.Dropped {
		return errFindings
	}
	return nil
}

func (t *tracer) trace(ctx context.Context, source, destination string) (traceResult, error) {
	askedNode, err := t.anyNode(ctx)
	if err != nil {
		return traceResult{}, err
	}
	t.loadNodes(ctx, askedNode)

	sources, err := t.resolve(ctx, source)
	if err != nil {
		return traceResult{}, err
	}
	from := t.pick(source, sources, func(e endpoint) bool { return e.node == t.node })
	if from.kind != endpointPod && t.nodesErr != nil {
		return traceResult{}, fmt.Errorf("cannot tell how a packet from %s enters the switch: %w", from.name, t.nodesErr)
	}
	destinations, err := t.resolveDestination(ctx, destination, from, askedNode)
	if err != nil {
		return traceResult{}, err
	}
	to := t.pick(destination, destinations, func(e endpoint) bool { return e.name != from.name })
	packet, err := t.firstPacket(from, to)
	if err != nil {
		return traceResult{}, err
	}
	if from.kind == endpointOutside {
		// A packet from outside enters at the destination's node, unless --node names another.
		from.node = cmp.Or(t.node, to.node, askedNode)
	}

	var s *service
	if to.kind != endpointPod {
		s, err = t.findService(ctx, from, to, packet.Destination)
		if err != nil {
			return traceResult{}, err
		}
	}
	switch {
	case s != nil:
		return t.traceService(ctx, from, to, packet, s)
	case t.port.name != "":
		return traceResult{}, fmt.Errorf("--port must be a number, since %s is not known to be a Service", to.name)
	}
	// The switch goes on translating while its agent is down, so the destination may be a Service all the same.
	return t.traceInSwitch(ctx, from.node, to, packet, 0)
}

// loadNodes asks a node for the list of nodes. It only records an error, since a trace from a pod can do without the list.
func (t *tracer) loadNodes(ctx context.Context, node string) {
	reply, err := t.ask(ctx, node, inspect.Request{Operation: inspect.OpNodes})
	if err != nil {
		t.nodesErr = fmt.Errorf("list the nodes: %w", err)
		return
	}
	t.nodes = reply.Nodes
}

// firstPacket returns the packet that opens a connection between two endpoints.
func (t *tracer) firstPacket(from, to endpoint) (inspect.Packet, error) {
	source, destination, found := addressPair(from, to, t.ipv6)
	if !found {
		source, destination, found = addressPair(from, to, !t.ipv6)
	}
	if !found {
		return inspect.Packet{}, fmt.Errorf("%s %v and %s %v have no address family in common",
			from.name, from.addresses, to.name, to.addresses)
	}

	packet := inspect.Packet{
		Protocol:    t.protocol,
		Source:      netip.AddrPortFrom(source, clientPort),
		Destination: netip.AddrPortFrom(destination, t.port.number),
	}
	switch from.kind {
	case endpointPod:
		packet.Side = inspect.FromPod
		packet.Client = source
	case endpointNode:
		packet.Side = inspect.FromHost
	case endpointOutside:
		packet.Side = inspect.FromGateway
	}
	return packet, nil
}

// addressPair returns the first address of each endpoint in one family, if both have one.
func addressPair(from, to endpoint, ipv6 bool) (source, destination netip.Addr, found bool) {
	source = from.firstAddress(ipv6)
	destination = to.firstAddress(ipv6)
	return source, destination, source.IsValid() && destination.IsValid()
}

// firstAddress returns the zero Addr if the endpoint has no address of the family.
func (e endpoint) firstAddress(ipv6 bool) netip.Addr {
	for _, addr := range e.addresses {
		if addr.IsValid() && addr.Is6() == ipv6 {
			return addr
		}
	}
	return netip.Addr{}
}
