package ovs

import (
	"slices"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/ovs/ovsdb"
)

type tableRow struct {
	Name     ovsdb.Set[string] `json:"name"`
	Prefixes members[string]   `json:"prefixes"`
}

// prefixes returns a table's prefix fields, sorted.
func (b Bridge) prefixes(table openflow.Table) ovsdb.Set[string] {
	return slices.Sorted(slices.Values(b.Prefixes[table]))
}

// hasTables reports whether a bridge's Flow_Table rows are as wanted.
func (d *Database) hasTables(have bridgeRow, want Bridge) bool {
	if len(have.Tables) != len(want.Tables) {
		return false
	}
	for number, name := range want.Tables {
		id := have.Tables[int(number)]
		row := d.tables[id]
		prefixes := slices.Sorted(slices.Values(row.Prefixes))
		if row.Name.One() != name || !slices.Equal(prefixes, want.prefixes(number)) {
			return false
		}
	}
	return true
}

// insertTables adds a row for each table, and returns the bridge's flow_tables column.
// The rows only describe the tables, so replacing them leaves the flows alone.
func insertTables(t *transaction, want Bridge) ovsdb.Map[int, ovsdb.Ref] {
	tables := ovsdb.Map[int, ovsdb.Ref]{}
	for number, name := range want.Tables {
		row := ovsdb.Row{"name": name, "prefixes": want.prefixes(number)}
		tables[int(number)] = t.insert(flowTableTable, row)
	}
	return tables
}
