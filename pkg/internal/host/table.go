package host

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"os/exec"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
	"sigs.k8s.io/knftables"

	"github.com/plait-net/plait/pkg/internal/keep"
)

// keptTable is an nftables table that is replaced whole, in one transaction, when it differs.
type keptTable struct {
	nft knftables.Interface
	// sent is a hash of the last content, and listed of what nft showed after it.
	sent, listed [sha256.Size]byte
	// generation is that of the ruleset when the table was last found right.
	generation uint32
}

func (k *keptTable) open(name string) (err error) {
	if k.nft == nil {
		if k.nft, err = knftables.New(knftables.InetFamily, name); err != nil {
			return fmt.Errorf("the nft program, 1.0.1 or later, is needed: %w", err)
		}
	}
	return nil
}

// emptied starts a transaction that deletes the table if it exists.
func (k *keptTable) emptied() *knftables.Transaction {
	tx := k.nft.NewTransaction()
	tx.Add(&knftables.Table{})
	tx.Delete(&knftables.Table{})
	return tx
}

// keep gives the table the content that write makes, after that of prepare, which
// is not compared. It reports whether anything in nftables may have changed.
func (k *keptTable) keep(ctx context.Context, name string, write, prepare func(table), out *keep.Outcome) (looked bool, err error) {
	if err := k.open(name); err != nil {
		return false, err
	}
	content := k.nft.NewTransaction()
	write(table{content})
	wanted, generation := sha256.Sum256([]byte(content.String())), rulesetGeneration()
	if wanted == k.sent && generation != 0 && generation == k.generation {
		return false, nil
	}
	var before []byte
	if wanted == k.sent || k.sent == [sha256.Size]byte{} {
		before, _ = listTable(ctx, name)
	}
	if wanted != k.sent || sha256.Sum256(before) != k.listed {
		tx := table{k.emptied()}
		tx.Add(&knftables.Table{Comment: knftables.PtrTo("kept by plaitd")})
		if prepare != nil {
			prepare(tx)
		}
		write(tx)
		if err := k.nft.Run(ctx, tx.Transaction); err != nil {
			return false, fmt.Errorf("write nftables table inet %s: %w", name, err)
		}
		after, err := listTable(ctx, name)
		if err != nil {
			return false, fmt.Errorf("read nftables table inet %s: %w", name, err)
		}
		if k.sent, k.listed = wanted, sha256.Sum256(after); !slices.Equal(before, after) {
			out.Changed("wrote nftables table inet %s", name)
		}
	}
	k.generation = generation
	return true, nil
}

func (k *keptTable) remove(ctx context.Context, name string, out *keep.Outcome) error {
	if k.sent = [sha256.Size]byte{}; !hasTable(name) {
		return nil
	}
	if err := k.open(name); err != nil {
		return err
	}
	out.Changed("removed nftables table inet %s", name)
	return k.nft.Run(ctx, k.emptied())
}

func listTable(ctx context.Context, name string) ([]byte, error) {
	return exec.CommandContext(ctx, "nft", "--stateless", "list", "table", "inet", name).Output()
}

// askKernel returns the attributes of one answer from nftables. It saves running nft while nothing changes.
func askKernel(request uint16, attributes ...netlink.Attribute) ([]netlink.Attribute, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	header := []byte{unix.NFPROTO_INET, 0, 0, 0}
	body, _ := netlink.MarshalAttributes(attributes)
	replies, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | request), Flags: netlink.Request}, Data: append(header, body...),
	})
	if err != nil || len(replies) == 0 || len(replies[0].Data) < len(header) {
		return nil, err
	}
	return netlink.UnmarshalAttributes(replies[0].Data[len(header):])
}

// hasTable is false only if the kernel says that there is none.
func hasTable(name string) bool {
	_, err := askKernel(unix.NFT_MSG_GETTABLE, netlink.Attribute{Type: unix.NFTA_TABLE_NAME, Data: append([]byte(name), 0)})
	return !errors.Is(err, unix.ENOENT)
}

// rulesetGeneration returns a number that every change to nftables raises, or 0 if it is unknown.
func rulesetGeneration() uint32 {
	attributes, _ := askKernel(unix.NFT_MSG_GETGEN)
	for _, a := range attributes {
		if a.Type == unix.NFTA_GEN_ID && len(a.Data) == 4 {
			return binary.BigEndian.Uint32(a.Data)
		}
	}
	return 0
}
