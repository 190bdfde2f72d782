package host

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
)

const tableName = "plait"

// Firewall keeps Plait's nftables table. It is not safe for concurrent use.
type Firewall struct {
	*nft.Keeper
	// leaking is true while connections may exist that began without the table.
	leaking bool
}

// NewFirewall returns a firewall that calls changed, which must not block, when another program has touched its table.
func NewFirewall(conn *nft.Conn, changed func()) *Firewall {
	return &Firewall{Keeper: conn.Keeper(tableName, changed)}
}

// Keep makes the table as it is wanted.
func (f *Firewall) Keep(want Rules, out *keep.Outcome) error {
	result, err := f.Sync(want.table())
	if err != nil {
		return err
	}
	reportTable(tableName, result, out)
	f.leaking = f.leaking || result == nft.Restored
	if !f.leaking {
		return nil
	}
	if err := forgetUntranslated(want); err != nil {
		return err
	}
	f.leaking = false
	return nil
}

// reportTable leaves changes of elements out of the log, since each node or pod that comes or goes makes one.
func reportTable(name string, result nft.Result, out *keep.Outcome) {
	if result == nft.Replaced || result == nft.Restored {
		out.Changed("wrote nftables table inet %s", name)
	}
	out.Expected = result != nft.Restored
}

// RemoveFirewall deletes Plait's tables, and its rules in iptables.
func RemoveFirewall() error {
	conn, err := nft.Dial()
	if err != nil {
		return errors.Join(err, removeForwarding())
	}
	defer conn.Close()
	for _, name := range []string{tableName, policyTable} {
		_, failure := conn.Keeper(name, func() {}).Remove()
		err = errors.Join(err, failure)
	}
	return errors.Join(err, removeForwarding())
}

// HasRules returns an error unless Plait's table is there, with rules in each chain.
func HasRules() error { return nft.Verify(tableName) }

// Dropped returns how many packets Plait's table has dropped, by reason.
func Dropped() map[string]uint64 {
	counts, _ := nft.Counts(tableName) // a missing table has none
	dropped := map[string]uint64{}
	for _, reason := range dropReasons {
		dropped[reason] = counts[reason]
	}
	return dropped
}

// DescribeTables lists the chains, rules and counters of Plait's tables.
func DescribeTables() (string, error) {
	main, mainErr := nft.Summary(tableName)
	policy, policyErr := nft.Summary(policyTable)
	return main + policy, errors.Join(mainErr, policyErr)
}

const firewalldTable = "firewalld"

// FirewalldAdvice says what to allow if firewalld runs and has not been told of the subnet's pods.
// An accept in another table cannot override its drops.
func FirewalldAdvice(subnet netip.Prefix, port int) []string {
	if !nft.Exists(firewalldTable) || nft.Mentions(firewalldTable, podOf(subnet)) {
		return nil
	}
	tunnel := fmt.Sprintf("--add-port=%d/udp", port)
	if port == 0 {
		tunnel = "--add-protocol=gre"
	}
	return []string{fmt.Sprintf("firewalld is running and may drop pod traffic; allow it with: "+
		"firewall-cmd --permanent --zone=trusted --add-interface=%s && firewall-cmd --permanent %s && firewall-cmd --reload",
		api.Gateway, tunnel)}
}

// DroppingChains returns the forward chains of other nftables tables that would drop what the subnet's pods send.
// It leaves out those of iptables and firewalld, which have checks of their own.
func DroppingChains(subnet netip.Prefix) (native []nft.ForwardChain, err error) {
	chains, err := nft.DroppingChains(podOf(subnet))
	for _, chain := range chains {
		ofIptables := chain.Family != "inet" && chain.Table == "filter" && chain.Name == "FORWARD"
		if !ofIptables && chain.Table != firewalldTable {
			native = append(native, chain)
		}
	}
	return native, err
}

// podOf describes the first pod of a subnet.
func podOf(subnet netip.Prefix) nft.Sender {
	return nft.Sender{Link: api.Gateway, Address: subnet.Addr().Next().Next()}
}
