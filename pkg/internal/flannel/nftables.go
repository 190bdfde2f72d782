package flannel

import (
	"fmt"

	"github.com/google/nftables"

	"github.com/plait-net/plait/pkg/internal/keep"
)

// tableNames has the tables of a flannel with EnableNFTables.
var tableNames = map[nftables.TableFamily]string{
	nftables.TableFamilyIPv4: "flannel-ipv4",
	nftables.TableFamilyIPv6: "flannel-ipv6",
}

func removeNFTables(out *keep.Outcome) error {
	conn := new(nftables.Conn)
	tables, err := conn.ListTables()
	if err != nil {
		return fmt.Errorf("list the nftables tables: %w", err)
	}
	for _, table := range tables {
		if table.Name != tableNames[table.Family] {
			continue
		}
		conn.DelTable(table)
		if err := conn.Flush(); err != nil {
			return fmt.Errorf("delete nftables table %s: %w", table.Name, err)
		}
		out.Changed("deleted flannel's nftables table %s", table.Name)
	}
	return nil
}
