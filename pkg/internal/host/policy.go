package host

import (
	"context"
	"fmt"
	"net/netip"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sigs.k8s.io/knftables"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/keep"
)

const policyTable = "plait-policy"

// Policer enforces egress rules on what pods send into the host, where a Service's
// address has been translated. It is not safe for concurrent use.
type Policer struct {
	table keptTable
}

// Keep replaces the table in one transaction. Without an isolated pod there is none.
func (p *Policer) Keep(ctx context.Context, want flows.Policies, out *keep.Outcome) error {
	if len(want.Isolated[flows.Ingress])+len(want.Isolated[flows.Egress]) == 0 {
		return p.table.remove(ctx, policyTable, out)
	}
	_, err := p.table.keep(ctx, policyTable, func(t table) { writePolicies(t, want) }, func(t table) {
		denied := Denied(ctx) // the count goes on in the new table
		t.Add(&knftables.Counter{Name: "denied", Packets: &denied, Bytes: new(uint64)})
	}, out)
	return err
}

// HasPolicies reports whether the table exists.
func HasPolicies() bool { return hasTable(policyTable) }

var packetCount = regexp.MustCompile(`packets (\d+)`)

// Denied returns how many packets no egress rule has allowed.
func Denied(ctx context.Context) (packets uint64) {
	if !hasTable(policyTable) {
		return 0
	}
	text, _ := exec.CommandContext(ctx, "nft", "list", "counter", "inet", policyTable, "denied").Output()
	if match := packetCount.FindSubmatch(text); match != nil {
		packets, _ = strconv.ParseUint(string(match[1]), 10, 64)
	}
	return packets
}

func writePolicies(t table, p flows.Policies) {
	rule := func(chain string, words ...any) {
		t.Add(&knftables.Rule{Chain: chain, Rule: knftables.Concat(words...)})
	}
	t.Add(&knftables.Chain{Name: "egress"})
	forward := t.chain("forward", knftables.FilterType, knftables.ForwardHook, knftables.FilterPriority+"-5")
	for _, like := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
		var selves []string
		for _, addr := range slices.Concat(p.Isolated[:]...) {
			if addr.Is4() == like.Is4() {
				selves = append(selves, fmt.Sprint(addr, " . ", addr))
			}
		}
		if ip := ipWord(like); len(selves) > 0 {
			forward("a pod always reaches itself, through a Service too", fromGateway, ip, "saddr .", ip, "daddr {", strings.Join(selves, ", "), "}", markAsHost(like), "accept")
		}
	}
	forward("what the switch does not deliver itself", fromGateway, "jump egress")
	t.chain("input", knftables.FilterType, knftables.InputHook, knftables.FilterPriority+"-5")("what is for this node", fromGateway, "jump egress")
	rule("egress", "ct direction reply accept")
	rule("egress", "ct state related accept")

	// Pods with the same rules share a chain, so a packet meets only its own pod's rules.
	rulesOf := map[netip.Addr][]int{}
	for i, r := range p.Rules {
		for _, addr := range r.Pods {
			rulesOf[addr] = append(rulesOf[addr], i)
		}
	}
	chains, sets, jumps := map[string]string{}, map[string]string{}, map[string][]string{}
	for _, addr := range p.Isolated[flows.Egress] {
		ip := ipWord(addr)
		key := fmt.Sprint(ip, rulesOf[addr])
		if chains[key] == "" {
			chains[key] = fmt.Sprint("pods-", len(chains))
			t.Add(&knftables.Chain{Name: chains[key]})
			for _, i := range rulesOf[addr] {
				name := fmt.Sprint("rule-", p.Rules[i].ID)
				if sets[name+ip] == "" {
					sets[name+ip] = t.set(name, addr, p.Rules[i].Blocks)
				}
				for _, ports := range portConditions(p.Rules[i].Ports) {
					rule(chains[key], ip, "daddr", sets[name+ip], ports, "accept")
				}
			}
			rule(chains[key], `counter name "denied"`, map[bool]string{false: "drop", true: "accept"}[p.Audit])
		}
		jumps[ip] = append(jumps[ip], fmt.Sprint(addr, " : goto ", chains[key]))
	}
	for _, ip := range []string{"ip", "ip6"} {
		if len(jumps[ip]) > 0 {
			rule("egress", ip, "saddr vmap {", strings.Join(jumps[ip], ", "), "}")
		}
	}
}

func portConditions(all []flows.Ports) (conditions []string) {
	if len(all) == 0 {
		return []string{""}
	}
	for _, p := range all {
		ports := fmt.Sprint(p.First)
		if p.Last > p.First {
			ports = fmt.Sprintf("%d-%d", p.First, p.Last)
		}
		conditions = append(conditions, fmt.Sprintf("meta l4proto %d th dport %s", p.Protocol, ports))
	}
	return conditions
}

// markAsHost is the statement that lets a packet past every ingress policy.
func markAsHost(like netip.Addr) string {
	if like.Is4() {
		return fmt.Sprint("ip ttl set ", flows.HostTTL)
	}
	return fmt.Sprint("ip6 hoplimit set ", flows.HostTTL)
}
