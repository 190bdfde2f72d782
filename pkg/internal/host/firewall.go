package host

import (
	"errors"

	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
)

const tableName = "plait"

// Firewall keeps Plait's nftables table. It is not safe for concurrent use.
type Firewall struct {
	*nft.Keeper
	// hasUntranslated is true while connections may exist that began without the table.
	hasUntranslated bool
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
	ReportTable(tableName, f.Touched(), result, out)
	if result == nft.Restored {
		f.hasUntranslated = true
	}
	if !f.hasUntranslated {
		return nil
	}
	if err := forgetUntranslated(want); err != nil {
		return err
	}
	f.hasUntranslated = false
	return nil
}

// ReportTable tells what a write of a table amounts to. part is the chain or set that another program has touched, or "".
// It leaves changes of elements out of the log, since each node, pod or endpoint that comes or goes makes one.
func ReportTable(name, part string, result nft.Result, out *keep.Outcome) {
	switch {
	case result == nft.Restored && part != "":
		out.Changed("wrote nftables table inet %s, after a change to %s", name, part)
	case result == nft.Restored || result == nft.Replaced:
		out.Changed("wrote nftables table inet %s", name)
	}
	out.Expected = result != nft.Restored
}

// RemoveFirewall deletes Plait's tables, and its rules in iptables.
func RemoveFirewall() error {
	tablesErr := removeTables()
	forwardingErr := removeForwarding()
	return errors.Join(tablesErr, forwardingErr)
}

func removeTables() error {
	conn, err := nft.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	var errs []error
	for _, name := range []string{tableName, policyTable} {
		keeper := conn.Keeper(name, func() {})
		_, err := keeper.Remove()
		errs = append(errs, err)
	}
	for _, name := range []string{DirectTable, WireGuardTable} {
		errs = append(errs, NewWireKeeper(conn, name, func() {}).Remove(new(keep.Outcome)))
	}
	return errors.Join(errs...)
}

// HasRules returns an error unless Plait's table is there, with rules in each chain.
func HasRules() error { return nft.Verify(tableName) }

// Dropped returns how many packets Plait's table has dropped, by reason.
func Dropped() map[string]uint64 {
	counts, _ := nft.Counts(tableName) // a missing table has none
	dropped := map[string]uint64{}
	for _, cause := range firewallCauses {
		dropped[cause.Reason] = counts[cause.Reason]
	}
	return dropped
}

// DescribeTables lists the chains, rules and counters of Plait's tables.
func DescribeTables() (string, error) {
	main, mainErr := nft.Summary(tableName)
	policy, policyErr := nft.Summary(policyTable)
	return main + policy, errors.Join(mainErr, policyErr)
}
