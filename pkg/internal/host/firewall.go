package host

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os/exec"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
	"sigs.k8s.io/knftables"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

const tableName = "plait"

// Firewall keeps Plait's nftables table. It is not safe for concurrent use.
type Firewall struct {
	nft knftables.Interface
	// sent is the last transaction, and listed what nft showed after it.
	sent   string
	listed []byte
	// generation is that of the ruleset when it was last found right.
	generation uint32
	warnings   []string
}

// Keep replaces the table, in one transaction, if want or the table has changed.
func (f *Firewall) Keep(ctx context.Context, want Rules, out *keep.Outcome) (err error) {
	if f.nft == nil {
		if f.nft, err = openTable(); err != nil {
			return err
		}
	}
	tx := emptied(f.nft)
	tx.Add(&knftables.Table{Comment: knftables.PtrTo("kept by plaitd")})
	want.write(table{tx})
	generation := rulesetGeneration()
	if tx.String() == f.sent && generation != 0 && generation == f.generation {
		out.Warnings = f.warnings
		return nil
	}
	if listed, _ := listTable(ctx, tableName); tx.String() != f.sent || !bytes.Equal(listed, f.listed) {
		if err := f.nft.Run(ctx, tx); err != nil {
			return fmt.Errorf("write nftables table inet %s: %w", tableName, err)
		}
		if f.listed, err = listTable(ctx, tableName); err != nil {
			return fmt.Errorf("read nftables table inet %s: %w", tableName, err)
		}
		if f.sent = tx.String(); !bytes.Equal(listed, f.listed) {
			out.Changed("wrote nftables table inet %s", tableName)
		}
	}
	f.generation, f.warnings = generation, FirewalldAdvice(ctx, want.Port)
	out.Warnings = f.warnings
	return nil
}

func openTable() (knftables.Interface, error) {
	nft, err := knftables.New(knftables.InetFamily, tableName)
	if err != nil {
		return nil, fmt.Errorf("the nft program, 1.0.1 or later, is needed: %w", err)
	}
	return nft, nil
}

// emptied starts a transaction that deletes the table if it exists.
func emptied(nft knftables.Interface) *knftables.Transaction {
	tx := nft.NewTransaction()
	tx.Add(&knftables.Table{})
	tx.Delete(&knftables.Table{})
	return tx
}

// RemoveFirewall deletes Plait's table, and its rules in iptables.
func RemoveFirewall(ctx context.Context) error {
	nft, err := openTable()
	if err == nil {
		err = nft.Run(ctx, emptied(nft))
	}
	return errors.Join(err, removeForwarding())
}

func listTable(ctx context.Context, name string) ([]byte, error) {
	return exec.CommandContext(ctx, "nft", "--stateless", "list", "table", "inet", name).Output()
}

// FirewalldAdvice says what to allow if firewalld runs and has not been told of Plait.
// An accept in another table cannot override its drops.
func FirewalldAdvice(ctx context.Context, port int) []string {
	rules, err := listTable(ctx, "firewalld")
	if err != nil || bytes.Contains(rules, []byte(`"`+api.Gateway+`"`)) {
		return nil
	}
	tunnel := fmt.Sprintf("--add-port=%d/udp", port)
	if port == 0 {
		tunnel = "--add-protocol=gre"
	}
	return []string{fmt.Sprintf("firewalld is running and may drop pod traffic; allow it with: "+
		"firewall-cmd --permanent --zone=trusted --add-interface=%s && firewall-cmd --permanent %s && firewall-cmd --reload", api.Gateway, tunnel)}
}

// rulesetGeneration returns a number that every change to nftables raises, or 0
// if it is unknown. It saves running nft while nothing changes.
func rulesetGeneration() uint32 {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return 0
	}
	defer conn.Close()
	header := make([]byte, 4)
	replies, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETGEN, Flags: netlink.Request}, Data: header,
	})
	if err != nil || len(replies) == 0 || len(replies[0].Data) < len(header) {
		return 0
	}
	attributes, _ := netlink.UnmarshalAttributes(replies[0].Data[len(header):])
	i := slices.IndexFunc(attributes, func(a netlink.Attribute) bool { return a.Type == unix.NFTA_GEN_ID && len(a.Data) == 4 })
	if i < 0 {
		return 0
	}
	return binary.BigEndian.Uint32(attributes[i].Data)
}

// HasRules returns an error unless Plait's table is there, with its masquerade rules.
func HasRules(ctx context.Context) error {
	if rules, _ := listTable(ctx, tableName); !bytes.Contains(rules, []byte("masquerade")) {
		return fmt.Errorf("nftables table inet %s is missing or has lost its rules", tableName)
	}
	return nil
}
