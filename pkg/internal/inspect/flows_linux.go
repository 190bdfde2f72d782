package inspect

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// glossary has the names for the numbers in flows.
type glossary struct {
	openflow.Names
	owners   map[openflow.Cookie]string
	policies []api.Policy
	// rules has the policy of each rule's id.
	rules map[uint32]*api.Policy
}

func (n *node) glossary() glossary {
	state := n.state()
	g := glossary{Names: openflow.Names{Ports: map[openflow.Port]string{}, Tables: state.Tables}, owners: map[openflow.Cookie]string{}}
	g.addPolicies(n)
	if len(g.Tables) == 0 {
		g.Tables = flows.Tables()
	}
	for name, port := range state.Ports {
		g.Ports[port.Number] = name
	}
	local, _ := n.pods()
	for _, pod := range local {
		g.owners[flows.PodCookie(pod.Addresses[0])] = cmp.Or(pod.Name, pod.Addresses[0].String())
	}
	for _, peer := range n.peers() {
		for _, subnet := range peer.Subnets {
			g.owners[flows.PeerCookie(subnet)] = peer.Name
		}
	}
	return g
}

var kinds = map[flows.Kind]string{
	flows.KindPipeline: "pipeline", flows.KindDrop: "drop", flows.KindPeer: "peer", flows.KindPod: "pod", flows.KindPolicy: "policy", flows.KindOperator: "operator",
}

func (g glossary) owner(c openflow.Cookie) (kind, owner string) {
	if drop, ok := flows.DropOf(c); ok {
		return "drop", drop.String()
	}
	if drop, ok := flows.AuditOf(c); ok {
		return "audit", drop.String()
	}
	if p := g.rules[flows.RuleOf(c)]; p != nil {
		return "policy", p.Name
	}
	return cmp.Or(kinds[flows.KindOf(c)], "foreign"), g.owners[c]
}

func (n *node) flows() (reply Reply, err error) {
	if _, err := n.bridge(); err != nil {
		return reply, err
	}
	names := make(chan glossary, 1)
	go func() { names <- n.glossary() }()
	entries, err := n.entries()
	if n.Watch && err == nil {
		entries, reply.Version, err = n.awaitChange()
	}
	g := <-names
	if err != nil {
		return reply, err
	}
	if n.Watch { // for what was added while it waited
		n.members = func() ([]api.Node, error) { return within(n.ctx, n.agent.Nodes) }
		g = n.glossary()
	}
	slices.SortStableFunc(entries, func(a, b openflow.Entry) int {
		return cmp.Or(cmp.Compare(a.Table, b.Table), cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.Cookie, b.Cookie))
	})
	for _, table := range slices.Sorted(maps.Keys(g.Tables)) {
		reply.Tables = append(reply.Tables, g.Tables[table])
	}
	reply.Flows = make([]Flow, len(entries))
	for i, e := range entries {
		f := Flow{
			Table: g.Table(e.Table), Priority: int(e.Priority), Match: g.Match(e.Match), Actions: g.Instructions(e.Instructions),
			Cookie: "0x" + strconv.FormatUint(uint64(e.Cookie), 16), Packets: e.Packets, Bytes: e.Bytes, Seconds: e.Seconds,
		}
		if f.Kind, f.Owner = g.owner(e.Cookie); n.Raw || n.Diff {
			f.Raw = e.String()
		}
		if f.Policies = g.served(e.Flow, f.Actions); f.Kind == "policy" {
			f.Owner = strings.Join(keep.Abridge(f.Policies), ",")
		}
		reply.Flows[i] = f
	}
	n.translate(entries, reply.Flows)
	if n.Diff {
		reply.Flows, err = n.differences(entries, reply.Flows, g)
	}
	return reply, err
}

// awaitChange returns when the flows differ from the version After, or else after a while.
func (n *node) awaitChange() (entries []openflow.Entry, version string, err error) {
	conn, _ := n.bridge()
	changed, wait := make(chan struct{}, 1), 20*time.Second
	err = conn.Monitor(n.ctx, func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	})
	if errors.As(err, new(openflow.Error)) {
		wait = time.Second
	}
	for waited := false; ; waited = true {
		if entries, err = n.entries(); err != nil {
			return nil, "", err
		}
		var sum uint64
		for _, e := range entries {
			hash := fnv.New64a()
			text, _ := e.AppendBinary(nil)
			hash.Write(text)
			sum += hash.Sum64()
		}
		if version = strconv.FormatUint(sum, 16); version != n.After || waited {
			return entries, version, nil
		}
		select {
		case <-changed:
		case <-conn.Done():
		case <-time.After(wait):
		case <-n.ctx.Done():
		}
	}
}

var parsedFlow = regexp.MustCompile(`(?m)^OFPT_FLOW_MOD .*?: ADD (?:table:\d+ )?(?:priority=\d+,?)?(\S*?) ?(?:cookie:\S+ )?(?:idle:\d+ )?(?:hard:\d+ )?actions=(.*)$`)

// translate has OVS put into words the flows that have fields or actions which
// Plait never uses. Without its tool they stay in hexadecimal.
func (n *node) translate(entries []openflow.Entry, described []Flow) {
	var strange []int
	var messages []byte
	for i, f := range described {
		if text := f.Match + f.Actions; (f.Kind == "foreign" || f.Kind == "operator") && (strings.Contains(text, "unknown(") || strings.Contains(text, "field_")) {
			strange = append(strange, i)
			messages, _ = entries[i].AppendBinary(messages)
			if f.Raw != "" {
				described[i].Raw = "# " + f.Raw
			}
		}
	}
	if len(strange) == 0 {
		return
	}
	text, _ := within(n.ctx, func(ctx context.Context) ([]byte, error) {
		cmd := exec.CommandContext(ctx, "ovs-ofctl", "ofp-parse", "-")
		cmd.Stdin = bytes.NewReader(messages)
		return cmd.Output()
	})
	parsed := parsedFlow.FindAllStringSubmatch(string(text), -1)
	if len(parsed) != len(strange) {
		return
	}
	for j, i := range strange {
		f, bare := &described[i], entries[i].Flow
		f.Match, f.Actions = parsed[j][1], parsed[j][2]
		if bare.Match, bare.Instructions = (openflow.Match{}), (openflow.Instructions{}); f.Raw != "" {
			f.Raw = strings.TrimSuffix(strings.TrimSuffix(bare.String(), " actions=drop")+","+f.Match, ",") + " actions=" + f.Actions
		}
	}
}

var rawFlow = regexp.MustCompile(`^cookie=(\w+),table=(\d+),priority=(\d+),?(\S*) actions=(.*)$`)

// differences compares the switch with what the agent wants.
func (n *node) differences(entries []openflow.Entry, held []Flow, g glossary) (diff []Flow, err error) {
	wanted, err := within(n.ctx, n.agent.Flows)
	if err != nil {
		return nil, fmt.Errorf("a diff needs the agent: %w", err)
	}
	have := make(map[string]bool, len(entries))
	for i, e := range entries {
		text := e.String()
		have[text] = true
		if _, ok := slices.BinarySearch(wanted, text); !ok && held[i].Kind != "operator" {
			held[i].Change = "unwanted"
			diff = append(diff, held[i])
		}
	}
	for _, text := range wanted {
		if have[text] {
			continue
		}
		f := Flow{Raw: text, Match: text, Change: "missing"}
		if parts := rawFlow.FindStringSubmatch(text); parts != nil {
			cookie, _ := strconv.ParseUint(parts[1], 0, 64)
			table, _ := strconv.Atoi(parts[2])
			f.Priority, _ = strconv.Atoi(parts[3])
			f.Cookie, f.Table, f.Match, f.Actions = parts[1], g.Table(openflow.Table(table)), parts[4], parts[5]
			f.Kind, f.Owner = g.owner(openflow.Cookie(cookie))
		}
		diff = append(diff, f)
	}
	return diff, nil
}
