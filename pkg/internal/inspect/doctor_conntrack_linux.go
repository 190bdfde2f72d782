package inspect

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/conntrack"
	"github.com/plait-net/plait/pkg/internal/vswitchd"
)

const (
	// dumpTimeout is how long a full table may take to read.
	dumpTimeout = 40 * time.Second
	// maxCountedClients bounds the memory for a table's clients. A dump is in no order, so a large one comes up early.
	maxCountedClients = 1 << 16
)

// raiseLimit says how each table gets more room.
var raiseLimit = map[string]string{
	conntrack.KernelName:    "the sysctl net.netfilter.nf_conntrack_max, which kube-proxy sets from its conntrack.maxPerCore",
	conntrack.UserspaceName: "ovs-appctl dpctl/ct-set-maxconns",
}

func (d *doctor) checkConntrack() {
	// This check depends on ovsCheck, which has opened the database.
	db, _ := d.database()
	control := vswitchd.Control{RunDir: d.paths().OVSRunDir}
	var fills []string
	for _, table := range control.ConntrackTables(db.Switch().Bridges[api.Bridge]) {
		fill, err := withTimeout(d.ctx, table.Fill)
		if err != nil {
			d.unknown("%v", err)
			continue
		}
		text := fmt.Sprintf("the %s table has %d of %d entries", table.Name(), fill.Entries, fill.Limit)
		fills = append(fills, text)
		if fill.NearlyFull() {
			d.fail("stop what opens them (see plaitctl connections), or raise the limit with "+raiseLimit[table.Name()],
				"%s, and no pod can connect while it is full; %s", text, d.describeHolders(table))
		}
	}
	d.pass("%s", strings.Join(fills, ", and "))
}

// describeHolders says who has opened the most of a table's entries, in all zones.
// If many clients call one pod, it names that too.
func (d *doctor) describeHolders(table conntrack.Table) string {
	podNames := d.podNamesByAddress()
	clients := map[netip.Addr]int{}
	servers := map[netip.Addr]int{}
	ctx, cancel := context.WithTimeout(d.ctx, dumpTimeout)
	defer cancel()
	err := table.Each(ctx, func(entry conntrack.Entry) {
		client := entry.Original.Source.Addr()
		if clients[client] > 0 || len(clients) < maxCountedClients {
			clients[client]++
		}
		if server := entry.Server().Addr(); podNames[server] != "" {
			servers[server]++
		}
	})
	if err != nil {
		return fmt.Sprintf("its entries cannot be read: %v", err)
	}

	client, opened := largest(clients)
	name := podNames[client]
	if name == "" {
		name = d.nameOfRemoteClient(ctx, client)
	}
	text := fmt.Sprintf("%s holds the most, %d", name, opened)
	if server, accepted := largest(servers); accepted > 2*opened {
		text += fmt.Sprintf(", but %d lead to %s", accepted, podNames[server])
	}
	return text
}

// podNamesByAddress describes this node's pods. It is empty if they cannot be listed, which leaves them as addresses.
func (d *doctor) podNamesByAddress() map[netip.Addr]string {
	pods, _ := d.pods()
	names := map[netip.Addr]string{}
	for _, pod := range pods {
		for _, address := range pod.Addresses {
			names[address] = fmt.Sprintf("pod %s (%s)", cmp.Or(pod.Name, pod.Link), address)
		}
	}
	return names
}

// nameOfRemoteClient asks the agent who has an address that is no pod's here. Without an answer, the address must do.
func (d *doctor) nameOfRemoteClient(ctx context.Context, address netip.Addr) string {
	connections, _ := d.agent.Connections(ctx, api.Filter{})
	for _, holder := range connections.Holders {
		if holder.Address == address && holder.Name != "" {
			return fmt.Sprintf("%s %s (%s)", holder.Kind, holder.Name, address)
		}
	}
	return address.String()
}

func largest(counts map[netip.Addr]int) (address netip.Addr, count int) {
	for candidate, n := range counts {
		if n > count {
			address = candidate
			count = n
		}
	}
	return address, count
}
