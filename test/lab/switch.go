package lab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

const (
	ovsRunDir = "/run/openvswitch"
	// DatabaseFile is the switch's database, inside the node.
	DatabaseFile = ovsRunDir + "/conf.db"
)

// StartDatabase starts ovsdb-server, on a new database if there is none.
func (n *Node) StartDatabase() {
	n.t.Helper()
	if _, err := os.Stat(n.Outside(DatabaseFile)); err != nil {
		_, err = n.Try("ovsdb-tool", "create", DatabaseFile)
		Must(n.t, err)
	}
	n.Database = n.Start("ovsdb-server", DatabaseFile, "--remote=punix:"+ovsRunDir+"/db.sock", "--pidfile", "-vsyslog:off")
	Eventually(n.t, "ovsdb-server listens", func() error {
		Must(n.t, n.Database.Running())
		conn, err := net.Dial("unix", n.Outside(ovsRunDir+"/db.sock"))
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// StartVswitchd starts ovs-vswitchd, which initialises an empty database.
func (n *Node) StartVswitchd() {
	n.t.Helper()
	n.Vsctl("--no-wait init")
	n.Vswitchd = n.Start("ovs-vswitchd", "--pidfile", "-vsyslog:off")
}

// Vsctl runs ovs-vsctl.
func (n *Node) Vsctl(format string, args ...any) string {
	n.t.Helper()
	return n.Run("ovs-vsctl "+format, args...)
}

// Ofctl runs an ovs-ofctl command on Plait's bridge.
func (n *Node) Ofctl(command string, args ...string) string {
	n.t.Helper()
	words := slices.Concat([]string{"-O", "OpenFlow13"}, strings.Fields(command), []string{api.Bridge}, args)
	out, err := n.Try("ovs-ofctl", words...)
	Must(n.t, err)
	return out
}

// Bridge puts a link on a userspace bridge, and returns the link that takes its place.
func (n *Node) Bridge(link string) string {
	n.t.Helper()
	name := "br-" + link
	mac := fmt.Sprintf("02:00:00:00:%02x:%02x", n.index, link[len(link)-1])
	n.Vsctl("add-br %[1]s -- set bridge %[1]s datapath_type=netdev other_config:hwaddr=%s -- add-port %[1]s %[3]s",
		name, mac, link)
	// The kernel hears the link too, and would answer everything twice.
	const deafen = `table netdev lab { chain %[1]s { type filter hook ingress device "%[1]s" priority 0; policy drop; }; }`
	_, err := n.Feed(fmt.Sprintf(deafen, link), "nft", "-f", "-")
	Must(n.t, err)
	return name
}

// OpenFlow connects to a bridge.
func (n *Node) OpenFlow(bridge string) (*openflow.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience())
	defer cancel()
	return ovs.DialBridge(ctx, n.Outside(ovsRunDir), bridge)
}

// Entries returns what Plait's bridge holds.
func (n *Node) Entries() (entries []openflow.Entry) {
	n.t.Helper()
	Eventually(n.t, "the bridge on "+n.Name+" answers", func() error {
		conn, err := n.OpenFlow(api.Bridge)
		if err != nil {
			return err
		}
		defer conn.Close()
		ctx, cancel := context.WithTimeout(context.Background(), Patience())
		defer cancel()
		entries, err = conn.Dump(ctx, 0, 0)
		return err
	})
	return entries
}

// AllFlows returns the flows of Plait's bridge as OVS's own tool prints them, sorted.
func (n *Node) AllFlows() []string {
	n.t.Helper()
	lines := strings.Split(strings.TrimSpace(n.Ofctl("--no-stats --no-names dump-flows")), "\n")
	for i := range lines {
		lines[i] = strings.TrimSpace(lines[i])
	}
	slices.Sort(lines)
	return lines
}

// Flows is AllFlows without those of noisy senders.
func (n *Node) Flows() []string {
	n.t.Helper()
	return slices.DeleteFunc(n.AllFlows(), ofNoisySender)
}

// ofNoisySender reports whether a flow's text is that of one which comes and goes with a sender's rate of copies.
func ofNoisySender(flow string) bool {
	var cookie openflow.Cookie
	_, _ = fmt.Sscanf(strings.TrimSpace(flow), "cookie=%v", &cookie) // a flow without one is not
	meter := openflow.MeterID(cookie)
	topic, ofCopies := flows.TopicOf(meter)
	return flows.KindOf(cookie) == flows.KindCopy && ofCopies && slices.Contains(topic.OwnMeters(), meter)
}

// Peers returns the far end that the switch has for each subnet.
func (n *Node) Peers() map[string]string {
	n.t.Helper()
	peers := map[string]string{}
	for _, e := range n.Entries() {
		if peer, ok := flows.PeerOf(e.Flow); ok {
			peers[peer.Subnet.String()] = peer.Address.String()
		}
	}
	return peers
}

// Dropped returns how many packets the switch has dropped for a reason.
func (n *Node) Dropped(reason string) (packets uint64) {
	n.t.Helper()
	for _, e := range n.Entries() {
		if drop, ok := flows.DropOf(e.Cookie); ok && drop.String() == reason {
			packets += e.Packets
		}
	}
	return packets
}

// WaitDropped waits until the switch has dropped at least so many packets for a reason.
func (n *Node) WaitDropped(reason string, least uint64) {
	n.t.Helper()
	Eventually(n.t, n.Name+" counts drops as "+reason, func() error {
		packets := n.Dropped(reason)
		return Expect(packets >= least, "it has counted %d of %d", packets, least)
	})
}

// Settle waits until the datapath's cached flows agree with the flow table.
func (n *Node) Settle() {
	n.t.Helper()
	n.Run("ovs-appctl revalidator/wait; ovs-appctl revalidator/wait")
}

// CachedFlows opens so many connections between two pods, and counts the flows
// that the first one's datapath then has for them.
func CachedFlows(from, to *Pod, connections int) int {
	from.t.Helper()
	from.WaitPing(to.Addresses[0])
	for range connections {
		conn, err := from.Dial("tcp", 0, Echo(to.Addresses[0]))
		Must(from.t, err)
		_, err = Exchange(conn, 1)
		Must(from.t, errors.Join(err, conn.Close()))
	}
	return strings.Count(from.Node.Run("ovs-appctl dpctl/dump-flows"), "eth_type(0x0800)")
}
