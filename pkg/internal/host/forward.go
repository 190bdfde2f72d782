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

const (
	filterTable  = "filter"
	forwardChain = "FORWARD"
	// lockWaitSeconds is how long iptables waits for another program's lock.
	lockWaitSeconds = 5
)

// iptablesRule is a rule's arguments, without its table and chain.
type iptablesRule []string

func (r iptablesRule) String() string { return strings.Join(r, " ") }

// listed returns the rule as "iptables -S" prints it.
func (r iptablesRule) listed() string { return "-A FORWARD " + r.String() }

// acceptRules let pod traffic through iptables' FORWARD chain.
var acceptRules = []iptablesRule{
	{"-i", api.Gateway, "-m", "comment", "--comment", "plait", "-j", "ACCEPT"},
	{"-o", api.Gateway, "-m", "comment", "--comment", "plait", "-j", "ACCEPT"},
}

// backend is one of the kernel's two implementations of iptables, for one family.
type backend struct {
	program string
	ipv6    bool
	// legacyTablesFile lists the tables of a legacy backend. It is "" for an nftables one.
	legacyTablesFile string
}

var backends = []backend{
	{program: "iptables-nft"},
	{program: "iptables-legacy", legacyTablesFile: "/proc/self/net/ip_tables_names"},
	{program: "ip6tables-nft", ipv6: true},
	{program: "ip6tables-legacy", ipv6: true, legacyTablesFile: "/proc/self/net/ip6_tables_names"},
}

func (b backend) isLegacy() bool { return b.legacyTablesFile != "" }

func (b backend) inUse() bool { return b.mayHave(filterTable) }

// mayHave does not run the program, since merely listing a legacy table would create it.
func (b backend) mayHave(table string) bool {
	if b.isLegacy() {
		tables, _ := os.ReadFile(b.legacyTablesFile)
		if !slices.Contains(strings.Fields(string(tables)), table) {
			return false
		}
	}
	_, err := exec.LookPath(b.program)
	return !errors.Is(err, exec.ErrNotFound)
}

// handlesAny reports whether any of the subnets is of the backend's family.
func (b backend) handlesAny(subnets []netip.Prefix) bool {
	return slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool {
		return subnet.Addr().Is6() == b.ipv6
	})
}

func (b backend) open() (*iptables.IPTables, error) {
	return iptables.New(iptables.Path(b.program), iptables.Timeout(lockWaitSeconds))
}

// IPTables is one backend of iptables, for one family.
type IPTables struct {
	*iptables.IPTables
	Program string
}

// OpenIPTables returns the backends of both families that may have a table. It goes on after an error.
func OpenIPTables(table string) ([]IPTables, error) {
	var opened []IPTables
	var errs []error
	for _, b := range backends {
		if !b.mayHave(table) {
			continue
		}
		ipt, err := b.open()
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", b.program, err))
			continue
		}
		opened = append(opened, IPTables{IPTables: ipt, Program: b.program})
	}
	return opened, errors.Join(errs...)
}

// Forwarding gets pod traffic past an iptables FORWARD chain that drops by
// default, as Docker's does. It is not safe for concurrent use.
type Forwarding struct {
	// generation and subnets are those of the last Keep that succeeded.
	generation uint32
	subnets    []netip.Prefix
}

// Keep adds accept rules for the gateway where they are needed, after everyone else's rules.
func (f *Forwarding) Keep(_ context.Context, subnets []netip.Prefix, out *keep.Outcome) error {
	generation := nft.Generation()
	sameRuleset := generation != 0 && generation == f.generation
	unchanged := sameRuleset && slices.Equal(subnets, f.subnets)
	for _, b := range backends {
		// The generation says nothing about the legacy backends.
		if unchanged && !b.isLegacy() {
			continue
		}
		if !b.handlesAny(subnets) || !b.inUse() {
			continue
		}
		if err := b.addAccepts(out); err != nil {
			return fmt.Errorf("let pod traffic through the FORWARD chain of %s: %w", b.program, err)
		}
	}
	f.generation = generation
	f.subnets = subnets
	return nil
}

func (b backend) addAccepts(out *keep.Outcome) error {
	ipt, err := b.open()
	if err != nil {
		return err
	}
	missing, position, err := missingAccepts(ipt)
	if err != nil {
		return err
	}
	for _, rule := range missing {
		if err := ipt.Insert(filterTable, forwardChain, position, rule...); err != nil {
			return err
		}
		out.Changed("added %q to the FORWARD chain of %s", rule, b.program)
	}
	return nil
}

// missingAccepts returns the accept rules that the chain lacks and needs, and where they belong.
func missingAccepts(ipt *iptables.IPTables) (missing []iptablesRule, position int, err error) {
	listing, err := ipt.List(filterTable, forwardChain)
	if err != nil {
		return nil, 0, err
	}
	position, drops := findFinalDrop(listing)
	if !drops {
		return nil, 0, nil
	}
	for _, rule := range acceptRules {
		if !slices.Contains(listing[:position], rule.listed()) {
			missing = append(missing, rule)
		}
	}
	return missing, position, nil
}

// findFinalDrop returns the number of the first rule that drops or rejects every packet. If the
// chain's policy does that, the number is the one after the last rule.
func findFinalDrop(listing []string) (position int, drops bool) {
	// The listing begins with the policy, so a rule's index is its number.
	for i, line := range listing {
		if line == "-A FORWARD -j DROP" || strings.HasPrefix(line, "-A FORWARD -j REJECT") {
			return i, true
		}
	}
	return len(listing), slices.Contains(listing, "-P FORWARD DROP")
}

func removeForwarding() error {
	var errs []error
	for _, b := range backends {
		if !b.inUse() {
			continue
		}
		if err := b.removeAccepts(); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", b.program, err))
		}
	}
	return errors.Join(errs...)
}

// removeAccepts deletes every copy of the accept rules.
func (b backend) removeAccepts() error {
	ipt, err := b.open()
	if err != nil {
		return err
	}
	listing, err := ipt.List(filterTable, forwardChain)
	if err != nil {
		return err
	}
	var errs []error
	for _, line := range listing {
		for _, rule := range acceptRules {
			if line == rule.listed() {
				errs = append(errs, ipt.Delete(filterTable, forwardChain, rule...))
			}
		}
	}
	return errors.Join(errs...)
}

// BlockedForwarding names the iptables backends whose FORWARD chain drops pod traffic.
func BlockedForwarding(ipv6 bool) []string {
	var programs []string
	for _, b := range backends {
		if b.ipv6 == ipv6 && b.inUse() && b.blocksPods() {
			programs = append(programs, b.program)
		}
	}
	return programs
}

// blocksPods is false if the chain cannot be read.
func (b backend) blocksPods() bool {
	ipt, err := b.open()
	if err != nil {
		return false
	}
	missing, _, _ := missingAccepts(ipt)
	return len(missing) > 0
}
