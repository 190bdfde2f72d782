package host

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/coreos/go-iptables/iptables"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// accepts are the rules that let pod traffic through iptables' FORWARD chain.
var accepts = [][]string{
	{"-i", api.Gateway, "-m", "comment", "--comment", "plait", "-j", "ACCEPT"},
	{"-o", api.Gateway, "-m", "comment", "--comment", "plait", "-j", "ACCEPT"},
}

// backend is one of the kernel's two implementations of iptables, for one family.
type backend struct {
	program string
	ipv6    bool
	// names lists the tables of the legacy one, which a mere look would otherwise create.
	names string
}

var backends = []backend{
	{"iptables-nft", false, ""}, {"iptables-legacy", false, "/proc/self/net/ip_tables_names"},
	{"ip6tables-nft", true, ""}, {"ip6tables-legacy", true, "/proc/self/net/ip6_tables_names"},
}

// open returns nil for a backend that is not in use.
func (b backend) open() (*iptables.IPTables, error) {
	if names, _ := os.ReadFile(b.names); b.names != "" && !slices.Contains(strings.Fields(string(names)), "filter") {
		return nil, nil
	}
	if _, err := exec.LookPath(b.program); errors.Is(err, exec.ErrNotFound) {
		return nil, nil
	}
	const lockWait = 5 // seconds
	return iptables.New(iptables.Path(b.program), iptables.Timeout(lockWait))
}

// Forwarding gets pod traffic past an iptables FORWARD chain that drops by
// default, as Docker's does. It is not safe for concurrent use.
type Forwarding struct {
	// generation is that of the nftables ruleset when it was last found right.
	generation uint32
	subnets    []netip.Prefix
}

// Keep adds accepts for the gateway where they are needed, after everyone else's rules.
func (f *Forwarding) Keep(_ context.Context, subnets []netip.Prefix, out *keep.Outcome) error {
	generation := nft.Generation()
	unchanged := generation != 0 && generation == f.generation && slices.Equal(subnets, f.subnets)
	for _, b := range backends {
		if unchanged && b.names == "" || !slices.ContainsFunc(subnets, func(p netip.Prefix) bool { return p.Addr().Is6() == b.ipv6 }) {
			continue
		}
		if err := b.keep(out); err != nil {
			return fmt.Errorf("let pod traffic through the FORWARD chain of %s: %w", b.program, err)
		}
	}
	f.generation, f.subnets = generation, subnets
	return nil
}

func (b backend) keep(out *keep.Outcome) error {
	ipt, err := b.open()
	if ipt == nil {
		return err
	}
	missing, position, err := missingAccepts(ipt)
	for _, rule := range missing {
		if err := ipt.Insert("filter", "FORWARD", position, rule...); err != nil {
			return err
		}
		out.Changed("added %q to the FORWARD chain of %s", strings.Join(rule, " "), b.program)
	}
	return err
}

// missingAccepts returns the accepts that the chain lacks and needs, and where they belong.
func missingAccepts(ipt *iptables.IPTables) (missing [][]string, position int, err error) {
	// The policy comes first, so a rule's index is its number.
	rules, err := ipt.List("filter", "FORWARD")
	if err != nil {
		return nil, 0, err
	}
	position = slices.IndexFunc(rules, func(rule string) bool {
		return rule == "-A FORWARD -j DROP" || strings.HasPrefix(rule, "-A FORWARD -j REJECT")
	})
	if position < 0 {
		if position = len(rules); !slices.Contains(rules, "-P FORWARD DROP") {
			return nil, 0, nil
		}
	}
	for _, rule := range accepts {
		if !slices.Contains(rules[:position], "-A FORWARD "+strings.Join(rule, " ")) {
			missing = append(missing, rule)
		}
	}
	return missing, position, nil
}

func removeForwarding() (failures error) {
	for _, b := range backends {
		ipt, err := b.open()
		var rules []string
		if ipt != nil {
			rules, err = ipt.List("filter", "FORWARD")
		}
		for _, listed := range rules {
			for _, rule := range accepts {
				if listed == "-A FORWARD "+strings.Join(rule, " ") {
					err = errors.Join(err, ipt.Delete("filter", "FORWARD", rule...))
				}
			}
		}
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", b.program, err))
		}
	}
	return failures
}

// BlockedForwarding names the iptables backends whose FORWARD chain drops pod traffic.
func BlockedForwarding(ipv6 bool) (programs []string) {
	for _, b := range backends {
		if ipt, _ := b.open(); ipt != nil && b.ipv6 == ipv6 {
			if missing, _, _ := missingAccepts(ipt); len(missing) > 0 {
				programs = append(programs, b.program)
			}
		}
	}
	return programs
}
