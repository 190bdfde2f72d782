package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func inet(name string) *nftables.Table {
	return &nftables.Table{Name: name, Family: nftables.TableFamilyINet}
}

// describe names a table as nft does.
func describe(table *nftables.Table) string {
	if table.Family == nftables.TableFamilyNetdev {
		return "netdev " + table.Name
	}
	return "inet " + table.Name
}

// Exists is false only if the kernel says that there is no such table.
func Exists(table string) bool { return exists(inet(table)) }

func exists(table *nftables.Table) bool {
	_, err := new(nftables.Conn).ListTableOfFamily(table.Name, table.Family)
	return !errors.Is(err, unix.ENOENT)
}

// Counts returns the packets of each counter of a table.
func Counts(table string) (map[string]uint64, error) {
	objects, err := new(nftables.Conn).GetObjects(inet(table))
	counts := map[string]uint64{}
	for _, object := range objects {
		if counter, ok := object.(*nftables.CounterObj); ok {
			counts[counter.Name] = counter.Packets
		}
	}
	return counts, err
}

// MapKeys returns the addresses that the ChainMaps of a name have for keys, in both families.
// For the name "" it returns those of all maps.
func MapKeys(table, name string) (map[netip.Addr]bool, error) {
	conn := new(nftables.Conn)
	sets, err := conn.GetSets(inet(table))
	if err != nil {
		return nil, err
	}
	keys := map[netip.Addr]bool{}
	for _, set := range sets {
		isWanted := name == "" || set.Name == IPv4.setName(name) || set.Name == IPv6.setName(name)
		if !set.IsMap || !isWanted {
			continue
		}
		elements, err := conn.GetSetElements(set)
		if err != nil {
			return nil, err
		}
		for _, e := range elements {
			if addr, ok := netip.AddrFromSlice(e.Key); ok {
				keys[addr] = true
			}
		}
	}
	return keys, nil
}

// chainsOf returns the chains of a table.
func chainsOf(conn *nftables.Conn, table *nftables.Table) ([]*nftables.Chain, error) {
	chains, err := conn.ListChainsOfTableFamily(table.Family)
	inOtherTable := func(chain *nftables.Chain) bool { return chain.Table.Name != table.Name }
	return slices.DeleteFunc(chains, inOtherTable), err
}

// ruleComments returns the comment of each rule of a chain. It leaves their expressions
// alone, since the library fails on some, such as "ct original".
func ruleComments(chain *nftables.Chain) ([]string, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	replies, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: messageType(unix.NFT_MSG_GETRULE), Flags: netlink.Request | netlink.Dump},
		Data: slices.Concat(
			header(uint8(chain.Table.Family), 0),
			text(unix.NFTA_RULE_TABLE, chain.Table.Name),
			text(unix.NFTA_RULE_CHAIN, chain.Name),
		),
	})
	comments := make([]string, len(replies))
	for i, reply := range replies {
		comments[i], _ = userdata.GetString(findAttribute(reply.Data, unix.NFTA_RULE_USERDATA), userdata.TypeComment)
	}
	return comments, err
}

// Verify returns an error if a table is missing or dormant, or it or one of its chains is empty.
// That is all that can be said of a table without knowing what it should hold.
func Verify(table string) error { return verify(inet(table)) }

func verify(table *nftables.Table) error {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return err
	}
	defer func() { _ = conn.CloseLasting() }()
	found, err := conn.ListTableOfFamily(table.Name, table.Family)
	if errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("nftables table %s is missing", describe(table))
	}
	if err != nil {
		return fmt.Errorf("read nftables table %s: %w", describe(table), err)
	}
	if isDormant(found) {
		return fmt.Errorf("nftables table %s is dormant", describe(table))
	}
	return verifyChains(conn, found)
}

func verifyChains(conn *nftables.Conn, table *nftables.Table) error {
	chains, err := chainsOf(conn, table)
	if err != nil {
		return fmt.Errorf("read nftables table %s: %w", describe(table), err)
	}
	if len(chains) == 0 {
		return fmt.Errorf("nftables table %s has lost its chains", describe(table))
	}
	for _, chain := range chains {
		rules, err := ruleComments(chain)
		if err != nil {
			return fmt.Errorf("read nftables table %s: %w", describe(table), err)
		}
		if len(rules) == 0 {
			return fmt.Errorf("nftables table %s has lost the rules of chain %s", describe(table), chain.Name)
		}
	}
	return nil
}

func isDormant(table *nftables.Table) bool {
	return fromNetworkOrder(table.Flags)&unix.NFT_TABLE_F_DORMANT != 0
}

// fromNetworkOrder corrects a number that the library has read in the host's byte order.
func fromNetworkOrder(value uint32) uint32 { return binary.BigEndian.Uint32(hostOrder(value)) }

// Summary lists a table's chains with the comments of their rules, and its counters.
func Summary(table string) (string, error) {
	conn := new(nftables.Conn)
	chains, err := chainsOf(conn, inet(table))
	if err != nil {
		return "", err
	}
	var summary strings.Builder
	fmt.Fprintf(&summary, "table inet %s\n", table)
	for _, chain := range chains {
		rules, err := ruleComments(chain)
		if err != nil {
			return "", err
		}
		fmt.Fprintf(&summary, "  chain %s\n", chain.Name)
		for i, comment := range rules {
			fmt.Fprintf(&summary, "    rule %d %q\n", i+1, comment)
		}
	}
	counts, err := Counts(table)
	fmt.Fprintf(&summary, "  counters %v\n", counts)
	return summary.String(), err
}

// Generation returns a number that every change to nftables raises, or 0 if it is unknown.
func Generation() uint32 {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return 0
	}
	defer conn.Close()
	return generationOf(conn)
}

func generationOf(conn *netlink.Conn) uint32 {
	replies, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: messageType(unix.NFT_MSG_GETGEN), Flags: netlink.Request},
		Data:   header(unix.NFPROTO_UNSPEC, 0),
	})
	if err != nil || len(replies) == 0 {
		return 0
	}
	const idSize = 4
	id := findAttribute(replies[0].Data, unix.NFTA_GEN_ID)
	if len(id) != idSize {
		return 0
	}
	return binary.BigEndian.Uint32(id)
}
