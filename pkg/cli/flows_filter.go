package cli

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/inspect"
	"github.com/plait-net/plait/pkg/internal/nearest"
)

// resolveTable replaces a number in --table by the table's name, and refuses a name that the switch does not have.
func (f *flowsOptions) resolveTable(tables []string) error {
	if f.table == "" {
		return nil
	}
	if number, err := strconv.ParseUint(f.table, 10, 8); err == nil {
		name, known := flows.Tables()[openflow.Table(number)]
		if known && slices.Contains(tables, name) {
			f.table = name
		}
		return nil
	}
	for _, name := range tables {
		if strings.EqualFold(name, f.table) {
			return nil
		}
	}
	closest := nearest.Names(f.table, tables, maxSuggestions)
	return fmt.Errorf("no table is named %q; the closest names are %s", f.table, closest)
}

// checkOwners refuses an owner that has no flow.
func (f *flowsOptions) checkOwners(all []inspect.Flow) error {
	for _, wanted := range f.owners {
		if slices.ContainsFunc(all, wanted.owns) {
			continue
		}
		names := map[string]bool{}
		for _, flow := range all {
			for _, name := range ownerNames(flow, wanted.kind) {
				names[name] = true
			}
		}
		if len(names) == 0 {
			return fmt.Errorf("this switch has no flows of any %s", wanted.kind)
		}
		name := wanted.names[0]
		closest := nearest.Names(name, slices.Collect(maps.Keys(names)), maxSuggestions)
		return fmt.Errorf("this switch has no flows of the %s %q; the closest names are %s", wanted.kind, name, closest)
	}
	return nil
}

// filter returns the flows that the flags select. If they name several owners, any one of those will do.
func (f *flowsOptions) filter(all []inspect.Flow) []inspect.Flow {
	selected := make([]inspect.Flow, 0, len(all)) // JSON shows an empty list, not null
	for _, flow := range all {
		if f.table != "" && !strings.EqualFold(flow.Table, f.table) {
			continue
		}
		if f.hit && flow.Packets == 0 {
			continue
		}
		owned := slices.ContainsFunc(f.owners, func(o owner) bool { return o.owns(flow) })
		if len(f.owners) == 0 || owned {
			selected = append(selected, flow)
		}
	}
	return selected
}
