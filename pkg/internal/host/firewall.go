package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

const tableName = "plait"

// Firewall keeps Plait's nftables table. It is not safe for concurrent use.
type Firewall struct {
	table    keptTable
	warnings []string
}

// Keep replaces the table if want or the table has changed.
func (f *Firewall) Keep(ctx context.Context, want Rules, out *keep.Outcome) error {
	looked, err := f.table.keep(ctx, tableName, want.write, nil, out)
	if looked {
		f.warnings = FirewalldAdvice(ctx, want.Port)
	}
	out.Warnings = f.warnings
	return err
}

// RemoveFirewall deletes Plait's tables, and its rules in iptables.
func RemoveFirewall(ctx context.Context) error {
	var out keep.Outcome
	return errors.Join(new(keptTable).remove(ctx, tableName, &out), new(keptTable).remove(ctx, policyTable, &out), removeForwarding())
}

// FirewalldAdvice says what to allow if firewalld runs and has not been told of Plait.
// An accept in another table cannot override its drops.
func FirewalldAdvice(ctx context.Context, port int) []string {
	if !hasTable("firewalld") {
		return nil
	}
	if rules, err := listTable(ctx, "firewalld"); err != nil || bytes.Contains(rules, []byte(`"`+api.Gateway+`"`)) {
		return nil
	}
	tunnel := fmt.Sprintf("--add-port=%d/udp", port)
	if port == 0 {
		tunnel = "--add-protocol=gre"
	}
	return []string{fmt.Sprintf("firewalld is running and may drop pod traffic; allow it with: "+
		"firewall-cmd --permanent --zone=trusted --add-interface=%s && firewall-cmd --permanent %s && firewall-cmd --reload", api.Gateway, tunnel)}
}

// HasRules returns an error unless Plait's table is there, with its masquerade rules.
func HasRules(ctx context.Context) error {
	if rules, _ := listTable(ctx, tableName); !bytes.Contains(rules, []byte("masquerade")) {
		return fmt.Errorf("nftables table inet %s is missing or has lost its rules", tableName)
	}
	return nil
}
