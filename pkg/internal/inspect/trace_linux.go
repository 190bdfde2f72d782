package inspect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"

	goovs "github.com/digitalocean/go-openvswitch/ovs"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/vswitchd"
)

// term is a condition in ovs-ofctl's syntax, for the fields that go-openvswitch cannot name.
type term string

func (t term) MarshalText() ([]byte, error) { return []byte(t), nil }
func (t term) GoString() string             { return string(t) }

// describe returns a packet as the tracer takes it.
func (n *node) describe(p Packet, local []api.Pod) (protocol goovs.Protocol, terms []goovs.Match, err error) {
	add := func(format string, args ...any) { terms = append(terms, term(fmt.Sprintf(format, args...))) }
	source, destination, ports := p.Source.Addr(), p.Destination.Addr(), n.state().Ports
	if !slices.Contains([]string{"tcp", "udp", "sctp", "icmp"}, p.Protocol) || !source.IsValid() || source.Is4() != destination.Is4() {
		return "", nil, errors.New("a packet needs a protocol, and two addresses of one family")
	}
	port, mac := api.Gateway, flows.GatewayMAC()
	switch p.Side {
	case FromPod:
		i := slices.IndexFunc(local, func(pod api.Pod) bool { return slices.Contains(pod.Addresses, source) })
		if i < 0 {
			return "", nil, fmt.Errorf("no pod on node %s has the address %s", n.name(), source)
		}
		port, mac = local[i].Link, flows.PodMAC(local[i].Addresses[0])
	case FromTunnel:
		prefix := map[bool]string{true: "tun_", false: "tun_ipv6_"}[p.Peer.Is4()]
		port = api.Tunnel
		add("tun_id=1,%ssrc=%s,%[1]sdst=%[3]s", prefix, p.Peer, n.address())
	case FromHost, FromGateway:
	}
	if ports[port].Number == 0 {
		return "", nil, fmt.Errorf("%s is not a port of bridge %s on node %s; run plaitctl doctor", port, api.Bridge, n.name())
	}
	add("in_port=%d,dl_src=%s,dl_dst=%s,nw_ttl=%d", ports[port].Number, mac, flows.GatewayMAC(), map[bool]int{true: flows.HostTTL, false: 64}[p.Side == FromHost])
	protocol, echo := goovs.Protocol(p.Protocol), map[bool]int{false: 8, true: 0}
	if source.Is4() {
		add("nw_src=%s,nw_dst=%s", source, destination)
	} else {
		protocol, echo = protocol+"6", map[bool]int{false: 128, true: 129}
		add("ipv6_src=%s,ipv6_dst=%s", source, destination)
	}
	switch p.Protocol {
	case "icmp":
		add("%s_type=%d", strings.Replace(string(protocol), "6", "v6", 1), echo[p.Reply])
	case "tcp":
		add("tcp_flags=%s", map[bool]string{false: "syn", true: "syn|ack"}[p.Reply])
		fallthrough
	default:
		add("%s_src=%d,%[1]s_dst=%[3]d", p.Protocol, p.Source.Port(), p.Destination.Port())
	}
	return protocol, terms, nil
}

func (n *node) control() vswitchd.Control { return vswitchd.Control{RunDir: n.paths().OVSRunDir} }

// appctl runs a command of ovs-vswitchd, given as it would be to ovs-appctl.
func (n *node) appctl(args ...string) ([]byte, error) {
	return within(n.ctx, func(ctx context.Context) ([]byte, error) {
		output, err := n.control().Run(ctx, args[0], args[1:]...)
		return []byte(output), err
	})
}

func (n *node) output(program string, args ...string) ([]byte, error) {
	return within(n.ctx, func(ctx context.Context) ([]byte, error) {
		out, err := exec.CommandContext(ctx, program, args...).CombinedOutput()
		if err != nil {
			return nil, fmt.Errorf("%s: %w: %s", program, err, out)
		}
		return out, nil
	})
}

func (n *node) trace() (Leg, error) {
	if _, err := n.database(); err != nil {
		return Leg{}, err
	}
	local, err := n.pods()
	if err != nil {
		return Leg{}, err
	}
	protocol, terms, err := n.describe(n.Packet, local)
	if err != nil {
		return Leg{}, err
	}
	// The library's own reading of a trace keeps only the last pass and fails on
	// fields that it does not know, so the text is taken as it goes by.
	var text []byte
	client := goovs.New(goovs.Exec(func(_ string, args ...string) ([]byte, error) {
		text, err = n.appctl(args...)
		return text, err
	}))
	_, _ = client.App.ProtoTrace(api.Bridge, protocol, terms, "--ct-next", map[bool]string{false: "trk,new", true: "trk,est,rpl"}[n.Packet.Reply])
	if err != nil {
		return Leg{}, fmt.Errorf("trace the packet: %w", err)
	}
	hits := parseTrace(string(text))
	if len(hits) == 0 {
		return Leg{}, fmt.Errorf("cannot read this trace:\n%s", text)
	}
	g := n.glossary()
	leg := n.judge(g, hits, local)
	n.police(g, hits, &leg)
	return leg, nil
}

// hit is a table that a traced packet passes, and what the tracer says of it.
type hit struct {
	table   openflow.Table
	cookie  openflow.Cookie
	missed  bool
	match   string
	actions []string
}

var (
	traceRule   = regexp.MustCompile(`^ ?(\d+)\. (?:(No match.*)|(?:(.*), )?priority \d+(?:, cookie (0x[0-9a-f]+))?)$`)
	traceAction = regexp.MustCompile(`^    (\S.*)$`)
	traceOutput = regexp.MustCompile(`^     -> output port is (\d+)`)
)

// parseTrace reads the passes through Plait's bridge, and skips those through others.
func parseTrace(text string) (hits []hit) {
	ours := false
	for line := range strings.SplitSeq(text, "\n") {
		if bridge, ok := strings.CutPrefix(strings.TrimSpace(line), `bridge("`); ok {
			ours = bridge == api.Bridge+`")`
		} else if m := traceRule.FindStringSubmatch(line); ours && m != nil {
			table, _ := strconv.ParseUint(m[1], 10, 8)
			cookie, _ := strconv.ParseUint(m[4], 0, 64)
			hits = append(hits, hit{table: openflow.Table(table), cookie: openflow.Cookie(cookie), missed: m[2] != "", match: m[3]})
		} else if !ours || len(hits) == 0 {
			continue
		} else if last := &hits[len(hits)-1]; traceOutput.MatchString(line) && len(last.actions) > 0 {
			last.actions[len(last.actions)-1] = "output:" + traceOutput.FindStringSubmatch(line)[1]
		} else if m := traceAction.FindStringSubmatch(line); m != nil && !strings.HasPrefix(m[1], "thaw") && !strings.HasPrefix(m[1], "Resuming") {
			// The tracer ends a pass that conntrack continues with a drop of its own.
			if m[1] != "drop" || len(last.actions) == 0 {
				last.actions = append(last.actions, m[1])
			}
		}
	}
	return hits
}

var (
	outputAction = regexp.MustCompile(`^output:(\d+)$`)
	tunnelAction = regexp.MustCompile(`^set_field:(\S+)->tun_(?:ipv6_)?dst$`)
	tableNumber  = regexp.MustCompile(`(goto_table:|table=)\d+`)
)

func (n *node) judge(g glossary, hits []hit, local []api.Pod) Leg {
	leg := Leg{Node: n.name(), Address: n.address(), Outcome: Dropped}
	out := ""
	for _, h := range hits {
		for i, action := range h.actions {
			if m := tunnelAction.FindStringSubmatch(action); m != nil {
				leg.Peer, _ = netip.ParseAddr(m[1])
				leg.To = cmp.Or(g.owners[h.cookie], m[1])
			} else if m := outputAction.FindStringSubmatch(action); m != nil {
				port, _ := strconv.ParseUint(m[1], 10, 32)
				out = cmp.Or(g.Ports[openflow.Port(port)], m[1])
				h.actions[i] = "output:" + out
			}
		}
		kind, owner := g.owner(h.cookie)
		actions := tableNumber.ReplaceAllStringFunc(strings.Join(h.actions, ","), func(text string) string {
			i := strings.IndexAny(text, ":=") + 1
			table, _ := strconv.ParseUint(text[i:], 10, 8)
			return text[:i] + g.Table(openflow.Table(table))
		})
		if h.missed {
			kind = "no flow"
		}
		leg.Steps = append(leg.Steps, Step{g.Table(h.table), strings.TrimSpace(kind + " " + owner), h.match, actions})
	}
	last := hits[len(hits)-1]
	drop, counted := flows.DropOf(last.cookie)
	switch pod := slices.IndexFunc(local, func(pod api.Pod) bool { return pod.Link == out }); {
	case out == api.Tunnel:
		leg.Outcome = Tunnelled
	case out == api.Gateway:
		leg.Outcome, leg.To = ToHost, leg.Node
	case pod >= 0:
		leg.Outcome, leg.To = Delivered, cmp.Or(local[pod].Name, out)
	case out != "":
		leg.Reason = fmt.Sprintf("it is sent to port %s, which is no pod's", out)
	case counted:
		leg.Reason = drop.Meaning()
	case last.missed:
		leg.Reason = "no flow matches it, so Plait's are missing; run plaitctl doctor"
	default:
		kind, _ := g.owner(last.cookie)
		leg.Reason = fmt.Sprintf("the %s flow with cookie %#x sends it nowhere; see plaitctl flows --diff", kind, uint64(last.cookie))
	}
	if leg.Outcome == Dropped {
		leg.Table, leg.To, leg.Peer = g.Table(last.table), "", netip.Addr{}
	}
	return leg
}
