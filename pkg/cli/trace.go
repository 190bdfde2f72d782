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

// journey is the way of a packet and its reply.
type journey struct {
	Verdict string `json:"verdict"`
	// Outcome is that of the last leg that could be traced.
	Outcome     inspect.Outcome `json:"outcome"`
	Source      netip.AddrPort  `json:"source"`
	Destination netip.AddrPort  `json:"destination"`
	Request     []inspect.Leg   `json:"request"`
	Reply       []inspect.Leg   `json:"reply,omitempty"`
	// Backends has a journey for each backend, if the destination is a Service.
	Backends []journey `json:"backends,omitempty"`
}

type tracer struct {
	*options
	protocol  string
	port      uint16
	portGiven bool
	ipv6      bool
	nodes     []api.Node
}

func (o *options) traceCommand() *cobra.Command {
	t := &tracer{options: o}
	cmd := &cobra.Command{
		Use: "trace SOURCE DESTINATION", Short: "Say where a packet goes, and if it is dropped, why", Args: cobra.ExactArgs(2),
		Long: "Say where a packet goes, and if it is dropped, why.\n\nEach end is a namespace/pod, a node or an address. No packet is sent: this asks the\n" +
			"switches' own tracer. The exit status is 1 if the packet or its reply is dropped.",
		Example:           "  plaitctl trace shop/web shop/db --port 5432\n  plaitctl trace -n shop web 10.96.0.10 --port 53 --protocol udp\n  plaitctl trace worker-1 shop/db",
		ValidArgsFunction: completeWith(o.podNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			t.protocol, t.portGiven = strings.ToLower(t.protocol), cmd.Flags().Changed("port")
			if !slices.Contains([]string{"tcp", "udp", "sctp", "icmp"}, t.protocol) {
				return fmt.Errorf("the protocol must be one of tcp, udp, sctp, icmp, which %q is not", t.protocol)
			}
			j, err := t.run(cmd.Context(), args[0], args[1])
			if progress(""); err == nil {
				err = emit(o, j, func() { t.print(j, "") })
			}
			if err == nil && j.Outcome == inspect.Dropped {
				return errFindings
			}
			return err
		},
	}
	cmd.Flags().Uint16Var(&t.port, "port", 80, "destination port")
	cmd.Flags().StringVar(&t.protocol, "protocol", "tcp", "`tcp|udp|sctp|icmp`")
	cmd.Flags().BoolVarP(&t.ipv6, "ipv6", "6", false, "use IPv6 where both ends have both families")
	return cmd
}

func (t *tracer) run(ctx context.Context, source, destination string) (journey, error) {
	node, err := t.anyNode(ctx)
	if err != nil {
		return journey{}, err
	}
	reply, _ := t.ask(ctx, node, inspect.Request{Operation: inspect.OpNodes}) // without the agent, this node's pods will do
	t.nodes = reply.Nodes
	from, err := t.resolve(ctx, source)
	if err != nil {
		return journey{}, err
	}
	to, err := t.resolve(ctx, destination)
	if err != nil {
		return journey{}, err
	}
	packet, err := t.firstPacket(from, to)
	if err != nil {
		return journey{}, err
	}
	if from.kind == endPod {
		packet.Client = packet.Source.Addr()
	}
	if from.kind == endOutside { // it comes in by the destination's node
		from.node = cmp.Or(t.node, to.node, node)
	}
	if to.kind != endPod {
		if s := t.findService(ctx, packet.Destination, to.kind == endNode); s != nil {
			return t.throughService(ctx, from, to, packet, s)
		}
	}
	return t.travel(ctx, from.node, to, packet)
}

func (t *tracer) firstPacket(from, to end) (inspect.Packet, error) {
	const clientPort = 40000
	side := map[endKind]inspect.Side{endPod: inspect.FromPod, endNode: inspect.FromHost, endOutside: inspect.FromGateway}[from.kind]
	for _, ipv6 := range []bool{t.ipv6, !t.ipv6} {
		fits := func(addr netip.Addr) bool { return addr.IsValid() && addr.Is6() == ipv6 }
		if i, j := slices.IndexFunc(from.addresses, fits), slices.IndexFunc(to.addresses, fits); i >= 0 && j >= 0 {
			return inspect.Packet{
				Side: side, Protocol: t.protocol, Source: netip.AddrPortFrom(from.addresses[i], clientPort), Destination: netip.AddrPortFrom(to.addresses[j], t.port),
			}, nil
		}
	}
	return inspect.Packet{}, fmt.Errorf("%s %v and %s %v have no address family in common", from.name, from.addresses, to.name, to.addresses)
}

// nameOf returns the name of a node, which "" stands for if it is this one.
func (o *options) nameOf(ctx context.Context, node string) string {
	if node == "" {
		return o.localName(ctx)
	}
	return node
}

// viaGateway gives a packet from a host the source that it enters the switch with.
func (t *tracer) viaGateway(ctx context.Context, node string, p inspect.Packet) inspect.Packet {
	name := t.nameOf(ctx, node)
	for _, n := range t.nodes {
		for _, subnet := range n.Subnets {
			source, destination := p.Source.Addr(), p.Destination.Addr()
			foreign := !subnet.Contains(source) && (p.Side == inspect.FromHost || !subnet.Contains(destination))
			if n.Name != name || subnet.Addr().Is4() != source.Is4() || !foreign && source != destination {
				continue
			}
			translated := subnet.Addr().Next()
			if p.Side == inspect.FromGateway {
				translated = subnet.Addr() // a client that is routed through the node is not the node
			}
			p.Source = netip.AddrPortFrom(translated, p.Source.Port())
		}
	}
	return p
}

func (t *tracer) travel(ctx context.Context, node string, to end, p inspect.Packet) (j journey, err error) {
	if p.Side != inspect.FromPod {
		if overlay := to.kind == endPod || to.kind == endNode && t.inSubnet(p.Destination.Addr()); !overlay {
			return journey{Verdict: "left to the host: traffic between hosts never enters the switch", Outcome: inspect.ToHost, Source: p.Source, Destination: p.Destination}, nil
		}
		p = t.viaGateway(ctx, node, p)
	}
	j.Source, j.Destination = p.Source, p.Destination
	var last string
	if j.Request, last, j.Verdict, err = t.follow(ctx, node, p); err != nil {
		return j, err
	}
	end := j.Request[len(j.Request)-1]
	j.Outcome = end.Outcome
	back := inspect.Packet{Side: inspect.FromPod, Protocol: p.Protocol, Source: p.Destination, Destination: p.Source, Reply: true}
	if end.Outcome == inspect.ToHost && t.inSubnet(p.Destination.Addr()) {
		back.Side = inspect.FromHost
	} else if end.Outcome != inspect.Delivered {
		return j, nil
	}
	var verdict string
	if j.Reply, _, verdict, err = t.follow(ctx, last, back); err != nil {
		return j, err
	}
	if j.Reply[len(j.Reply)-1].Outcome == inspect.Dropped {
		j.Outcome, j.Verdict = inspect.Dropped, j.Verdict+", but the reply is "+verdict
	} else {
		j.Verdict += ", and the reply comes back"
	}
	return j, nil
}

func (t *tracer) inSubnet(addr netip.Addr) bool {
	return slices.ContainsFunc(t.nodes, func(n api.Node) bool {
		return slices.ContainsFunc(n.Subnets, func(p netip.Prefix) bool { return p.Contains(addr) })
	})
}

// follow traces a packet through a node, and on through the one that it is tunnelled to.
func (t *tracer) follow(ctx context.Context, node string, p inspect.Packet) (legs []inspect.Leg, last, verdict string, err error) {
	for {
		progress("tracing on %s", cmp.Or(node, "this node"))
		reply, err := t.ask(ctx, node, inspect.Request{Operation: inspect.OpTrace, Packet: p})
		if err != nil && len(legs) > 0 {
			return legs, last, fmt.Sprintf("%s, where it cannot be followed: %v", verdict, err), nil
		} else if err != nil {
			return nil, "", "", err
		}
		leg := reply.Leg
		legs, last = append(legs, leg), node
		switch leg.Outcome {
		case inspect.Delivered:
			verdict = fmt.Sprintf("delivered to %s on %s", leg.To, leg.Node)
		case inspect.ToHost:
			verdict = "handed to the host " + leg.Node
		case inspect.Dropped:
			verdict = fmt.Sprintf("dropped on %s in %s: %s", leg.Node, leg.Table, leg.Reason)
		case inspect.Tunnelled:
			verdict = fmt.Sprintf("tunnelled to %s (%s)", leg.To, leg.Peer)
		}
		if leg.Outcome != inspect.Tunnelled || len(legs) > 1 || !t.everywhere() {
			return legs, last, verdict, nil
		}
		node, p.Side, p.Peer, p.Client = leg.To, inspect.FromTunnel, leg.Address, netip.Addr{}
	}
}

func (t *tracer) print(j journey, prefix string) {
	t.out.line(map[bool]colour{true: red, false: green}[j.Outcome == inspect.Dropped], "%s%s", prefix, j.Verdict)
	for _, leg := range j.Request {
		for _, note := range leg.Notes {
			t.out.line(none, "  on %s, %s", leg.Node, note)
		}
	}
	for i, legs := range [][]inspect.Leg{j.Request, j.Reply} {
		for _, leg := range legs {
			t.out.line(none, "")
			t.out.line(bold, []string{"Request on %s: %s %s > %s", "Reply on %s: %s %[4]s > %[3]s"}[i], leg.Node, t.protocol, j.Source, j.Destination)
			var rows [][]string
			for _, step := range leg.Steps {
				if rows = append(rows, []string{step.Table, step.Owner, step.Actions}); t.format == "wide" {
					rows[len(rows)-1] = []string{step.Table, step.Owner, cmp.Or(step.Match, "*"), step.Actions}
				}
			}
			t.out.table("  ", rows, nil)
		}
	}
	for _, backend := range j.Backends {
		t.out.line(none, "")
		t.print(backend, fmt.Sprintf("Backend %s: ", backend.Destination))
	}
}
