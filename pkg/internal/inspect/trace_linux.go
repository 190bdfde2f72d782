package inspect

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	goovs "github.com/digitalocean/go-openvswitch/ovs"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

// trace says what this node does with a packet.
func (n *node) trace(p Packet) (Leg, error) {
	if _, err := n.database(); err != nil {
		return Leg{}, err
	}
	pods, err := n.pods()
	if err != nil {
		return Leg{}, err
	}
	if lost, isLost := n.lostBeforeSwitch(p); isLost {
		return lost, nil
	}
	hits, err := n.lookups(p, pods)
	if err != nil {
		return Leg{}, err
	}
	copied := slices.ContainsFunc(hits, hit.copiesToAgent)
	hits = slices.DeleteFunc(hits, hit.onlyCopies)
	g := n.glossary()
	if slices.ContainsFunc(hits, hit.ofService) {
		g.addServices(n.fetchServices(n.request.Service))
	}
	for _, h := range hits {
		g.addLearned(h.cookie, strings.Join(h.actions, ","))
	}
	leg := n.switchLeg(g, p, hits, pods)
	leg.Translation = n.translation(g, p, hits)
	leg = n.applyPaths(p, hits, leg)
	if t := leg.Translation; t != nil && t.Backend.Addr() == p.Source.Addr() {
		leg.Notes = append(leg.Notes, hairpinNote)
	}
	leg, err = n.applyPolicies(g, p, hits, leg)
	if copied {
		leg.Notes = append(leg.Notes, "plaitctl watch shows such packets")
	}
	return leg, err
}

// lookups returns the flows that a packet hits.
//
// The tracer has no connections to look up, so a reply must be given the mark that conntrack would find. The reply
// of a pod to itself is looked up twice, with another mark each time. It is traced with each, and the parts are joined.
func (n *node) lookups(p Packet, pods []api.Pod) ([]hit, error) {
	if len(p.Marks) == 0 {
		return n.runTracer(p, 0, pods)
	}
	var joined []hit
	for _, mark := range slices.Backward(p.Marks) {
		hits, err := n.runTracer(p, mark, pods)
		if err != nil {
			return nil, err
		}
		joined = joinAtSecondLookup(joined, hits)
	}
	return joined, nil
}

// joinAtSecondLookup returns the first hits until they ask conntrack anew, and the later ones from there on.
func joinAtSecondLookup(first, later []hit) []hit {
	if len(first) == 0 {
		return later
	}
	for i, h := range first[:len(first)-1] {
		if !h.tracksAnew() {
			continue
		}
		resumed := first[i+1].table
		if j := slices.IndexFunc(later, func(h hit) bool { return h.table == resumed }); j >= 0 {
			return slices.Concat(first[:i+1], later[j:])
		}
	}
	return first
}

// runTracer runs ofproto/trace for a packet whose connection has the given mark. Since that
// is given fields and no packet, it has no side effects: it learns no flow, and counts nothing.
func (n *node) runTracer(p Packet, mark uint32, pods []api.Pod) ([]hit, error) {
	terms, err := n.packetTerms(p, pods)
	if err != nil {
		return nil, err
	}
	if mark != 0 {
		// The tracer would lose the mark in the userspace datapath's second zone, which a fragment is spared.
		terms = append(terms, termf("ct_mark=%d", mark), termf("nw_frag=first"))
	}
	// Each option is for one lookup in conntrack. Further lookups find a new connection.
	var options []string
	if p.Reply {
		options = slices.Repeat([]string{"--ct-next", "trk,est,rpl"}, max(len(p.Marks), 1))
	}
	// go-openvswitch builds the command. Its parser keeps only the last pass, and fails on fields
	// that it does not know, so take the text and the error from the command, and ignore its result.
	var text string
	client := goovs.New(goovs.Exec(func(_ string, args ...string) ([]byte, error) {
		text, err = n.appctl(args[0], args[1:]...)
		return []byte(text), err
	}))
	_, _ = client.App.ProtoTrace(api.Bridge, ofctlProtocol(p), terms, options...)
	if err != nil {
		return nil, fmt.Errorf("trace the packet: %w", err)
	}
	hits := parseTrace(text)
	if len(hits) == 0 {
		return nil, fmt.Errorf("cannot read this trace:\n%s", text)
	}
	return hits, nil
}

// The actions in a trace that hold a port or a table.
var (
	outputAction = regexp.MustCompile(`^output:(\d+)$`)
	tableAction  = regexp.MustCompile(`(goto_table:|table=|resubmit\(,)(\d+)`)
)

// switchLeg says where the switch sends a traced packet, or why it drops it.
func (n *node) switchLeg(g *glossary, p Packet, hits []hit, pods []api.Pod) Leg {
	leg := Leg{Node: n.name(), Address: n.address()}
	egressLink := ""
	for _, h := range hits {
		leg.Steps = append(leg.Steps, g.step(h))
		if peerAddress := h.sets("tun_dst", "tun_ipv6_dst"); peerAddress != "" {
			leg.Peer, _ = netip.ParseAddr(peerAddress)
			leg.To = cmp.Or(g.owners[h.cookie], peerAddress)
		}
		for _, action := range h.actions {
			if link, ok := g.outputLink(action); ok {
				egressLink = link
			}
			if action == "IN_PORT" {
				egressLink, _, _ = n.ingressLink(p, pods) // the tracer has been given that link, so it exists
			}
		}
	}

	pod, toPod := podOnLink(pods, egressLink)
	switch {
	case isWire(egressLink):
		leg.Outcome = Tunnelled
		leg.Crossing = n.crossing(egressLink, hits)
	case egressLink == api.Gateway:
		leg.Outcome = ToHost
		leg.To = leg.Node
	case toPod:
		leg.Outcome = Delivered
		leg.To = cmp.Or(pod.Name, egressLink)
	default:
		last := hits[len(hits)-1]
		leg.Outcome = Dropped
		leg.Table = g.Table(last.table)
		leg.Reason = g.dropReason(last, egressLink)
		leg.To = ""
		leg.Peer = netip.Addr{}
	}
	return leg
}

func podOnLink(pods []api.Pod, link string) (api.Pod, bool) {
	for _, pod := range pods {
		if pod.Link == link {
			return pod, true
		}
	}
	return api.Pod{}, false
}

// dropReason explains the loss of a packet, from its last lookup and the link that it left by, if any.
func (g *glossary) dropReason(last hit, egressLink string) string {
	if egressLink != "" {
		return fmt.Sprintf("it is sent to port %s, which is no pod's", egressLink)
	}
	if drop, ok := flows.DropOf(last.cookie); ok {
		return drop.Meaning()
	}
	if last.missed {
		return "no flow matches it, so Plait's are missing; run plaitctl doctor"
	}
	kind, _ := g.owner(last.cookie)
	return fmt.Sprintf("the %s flow with cookie %#x sends it nowhere; see plaitctl flows --diff", kind, uint64(last.cookie))
}

// step describes a lookup, with names in place of the numbers of tables and ports.
func (g *glossary) step(h hit) Step {
	kind, owner := g.owner(h.cookie)
	if h.missed {
		kind = "no flow"
	}
	var actions []string
	for _, action := range h.actions {
		if link, ok := g.outputLink(action); ok {
			action = "output:" + link
		}
		actions = append(actions, g.nameTables(action))
	}
	return Step{
		Table:   g.Table(h.table),
		Owner:   strings.TrimSpace(kind + " " + owner),
		Match:   h.match,
		Actions: strings.Join(actions, ","),
	}
}

// outputLink returns the name of the port that an action outputs to, or the number of a port that has none.
func (g *glossary) outputLink(action string) (string, bool) {
	groups := outputAction.FindStringSubmatch(action)
	if groups == nil {
		return "", false
	}
	port, _ := strconv.ParseUint(groups[1], 10, 32)
	return cmp.Or(g.Ports[openflow.Port(port)], groups[1]), true
}

// nameTables replaces the numbers of tables in an action by their names.
func (g *glossary) nameTables(action string) string {
	return tableAction.ReplaceAllStringFunc(action, func(reference string) string {
		groups := tableAction.FindStringSubmatch(reference)
		keyword := groups[1]
		table, _ := strconv.ParseUint(groups[2], 10, 8)
		return keyword + g.Table(openflow.Table(table))
	})
}
