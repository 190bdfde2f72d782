package cli

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/inspect"
	"github.com/plait-net/plait/pkg/internal/nearest"
)

// owner is a pod, a peer, a policy or a Service whose flows the user asks for.
type owner struct {
	kind string
	name string
}

// wantedOwners returns the owners that the flags name.
func (f *flowsOptions) wantedOwners() []owner {
	owners := []owner{
		{kind: inspect.KindPod, name: f.pod},
		{kind: inspect.KindPeer, name: f.peer},
		{kind: inspect.KindPolicy, name: f.policy},
		{kind: inspect.KindService, name: f.service},
	}
	return slices.DeleteFunc(owners, func(o owner) bool { return o.name == "" })
}

// isAddress reports whether an owner is given by its address, as peers are while the agent is down.
func (o owner) isAddress() bool {
	_, err := netip.ParseAddr(o.name)
	return err == nil
}

func (o owner) owns(flow inspect.Flow) bool {
	return slices.Contains(ownerNames(flow, o.kind), o.name)
}

// ownerNames returns a flow's owners of one kind. Only policies share flows.
func ownerNames(flow inspect.Flow, kind string) []string {
	switch {
	case kind == inspect.KindPolicy:
		return flow.Policies
	case flow.Owner == "":
		return nil
	case kind == flow.Kind, kind == inspect.KindService && flow.Kind == inspect.KindLearned:
		return []string{flow.Owner}
	}
	return nil
}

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
	for _, wanted := range f.wantedOwners() {
		names := map[string]bool{}
		for _, flow := range all {
			for _, name := range ownerNames(flow, wanted.kind) {
				names[name] = true
			}
		}
		if len(names) == 0 {
			return fmt.Errorf("this switch has no flows of any %s", wanted.kind)
		}
		if !names[wanted.name] {
			closest := nearest.Names(wanted.name, slices.Collect(maps.Keys(names)), maxSuggestions)
			return fmt.Errorf("this switch has no flows of the %s %q; the closest names are %s",
				wanted.kind, wanted.name, closest)
		}
	}
	return nil
}

// filter returns the flows that the flags select. If they name several owners, any one of those will do.
func (f *flowsOptions) filter(all []inspect.Flow) []inspect.Flow {
	owners := f.wantedOwners()
	selected := []inspect.Flow{} // JSON shows an empty list, not null
	for _, flow := range all {
		if f.table != "" && !strings.EqualFold(flow.Table, f.table) {
			continue
		}
		if f.hit && flow.Packets == 0 {
			continue
		}
		owned := slices.ContainsFunc(owners, func(o owner) bool { return o.owns(flow) })
		if len(owners) == 0 || owned {
			selected = append(selected, flow)
		}
	}
	return selected
}
