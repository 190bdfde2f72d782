package vswitchd

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/internal/conntrack"
)

// ConntrackTables returns the tables that pods' connections are in on a datapath. The first is the switch's own.
// The kernel's is always among them, since the host tracks what it forwards.
func (c Control) ConntrackTables(datapath ovs.Datapath) []conntrack.Table {
	if datapath == ovs.Userspace {
		return []conntrack.Table{userspaceTable{c}, conntrack.Kernel{}}
	}
	return []conntrack.Table{conntrack.Kernel{}}
}

// userspaceTable is the conntrack table of the userspace datapath.
type userspaceTable struct {
	control Control
}

func (userspaceTable) Name() string { return conntrack.UserspaceName }

func (t userspaceTable) Each(ctx context.Context, visit func(conntrack.Entry)) error {
	return t.control.dumpConnections(ctx, visit)
}

func (t userspaceTable) Fill(ctx context.Context) (conntrack.Fill, error) {
	entries, err := t.number(ctx, "dpctl/ct-get-nconns", userspaceDatapath)
	if err != nil {
		return conntrack.Fill{}, err
	}
	limit, err := t.number(ctx, "dpctl/ct-get-maxconns", userspaceDatapath)
	if err != nil {
		return conntrack.Fill{}, err
	}
	refused, err := t.number(ctx, "coverage/read-counter", "conntrack_full")
	if err != nil {
		return conntrack.Fill{}, err
	}
	return conntrack.Fill{Entries: int(entries), Limit: int(limit), Refused: refused}, nil
}

// number runs a command whose output is one.
func (t userspaceTable) number(ctx context.Context, command, argument string) (int64, error) {
	output, err := t.control.Run(ctx, command, argument)
	if err != nil {
		return 0, err
	}
	number, err := strconv.ParseInt(strings.TrimSpace(output), 10, 64)
	if err != nil {
		return 0, fmt.Errorf("ovs-vswitchd command %s: %w", command, err)
	}
	return number, nil
}
