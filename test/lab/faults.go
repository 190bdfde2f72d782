package lab

import (
	"regexp"
	"slices"
	"strings"
)

// Fault is a change that another program makes to what Plait keeps on a node.
type Fault struct {
	Name, Command string
	// Logged is part of what the agent says about its repair.
	Logged string
	// Polled is true if no event announces it.
	Polled bool
}

// Faults returns the outside changes that an agent must undo, on a dual-stack node with a pod and a peer.
func Faults(pod *Pod) []Fault {
	const ofctl = "ovs-ofctl -O OpenFlow13 "
	link := pod.Link()
	faults := []Fault{
		{"all flows deleted", ofctl + "del-flows plait0", "flows back into an empty switch", false},
		{"a peer's flows deleted", ofctl + "del-flows plait0 cookie=0x7003000000000000/0xffff000000000000",
			"put back cookie=0x7003", false},
		{"a flow changed", ofctl + "mod-flows plait0 table=50,actions=drop", "table=50", false},
		{"a flow added", ofctl + "add-flow plait0 priority=999,actions=normal", "removed cookie=0x0", false},
		{"the tunnel port deleted", "ovs-vsctl del-port plait-tunnel", "added port plait-tunnel", false},
		{"the tunnel's options changed", "ovs-vsctl set interface plait-tunnel options:key=7",
			"set options of port plait-tunnel", false},
		{"a pod's port deleted", "ovs-vsctl del-port " + link, "added port " + link, false},
		{"the gateway port deleted", "ovs-vsctl del-port plait-tun0", "added port plait-tun0", false},
		{"the fail mode changed", "ovs-vsctl set-fail-mode plait0 standalone", "set fail_mode", false},
		{"OpenFlow 1.3 turned off", "ovs-vsctl set bridge plait0 protocols=OpenFlow10", "set protocols", false},
		{"the bridge deleted", "ovs-vsctl del-br plait0", "created bridge plait0", false},
		{"the gateway set down", "ip link set plait-tun0 down", "set plait-tun0 up", false},
		{"the gateway's addresses flushed", "ip address flush plait-tun0 scope global", "added address", false},
		// OVS may be first to put the MAC back, but the change has cost the link its neighbours.
		{"the gateway's MAC changed", "ip link set plait-tun0 address 02:00:00:00:00:99", "pinned neighbour", false},
		{"the routes flushed", "ip route flush dev plait-tun0", "added the route", false},
		{"a route replaced", "ip route replace $(ip route show proto 112 | cut -d' ' -f1 | tail -1) via 192.0.2.1",
			"added the route", false},
		{"the IPv6 next hop deleted", "ip neighbour del fe80::1:1 dev plait-tun0", "pinned neighbour", false},
		{"a pod's link set down", "ip link set " + link + " down", "link state of pod", false},
		{"a pod's MTU changed", "ip link set " + link + " mtu 1300", "MTU of pod", false},
		{"the firewall table deleted", "nft delete table inet plait", "wrote nftables table", false},
		{"a firewall chain flushed", "nft flush chain inet plait postrouting", "wrote nftables table", false},
		{"a firewall set flushed", "nft flush set inet plait pods-ip", "wrote nftables table", false},
		{"forwarding turned off", "echo 0 >/proc/sys/net/ipv4/ip_forward", "net.ipv4.ip_forward", true},
		{"the CNI configuration removed", "rm -f " + ConfFile, "wrote " + ConfFile, true},
		{"a lease removed", "rm -f " + LeaseDir + "/" + pod.Addresses[0].String(), "lease file of pod", true},
	}
	if KernelDatapath() {
		return append(faults,
			Fault{"the tunnel's device set down", "ip link set vxlan_sys_4789 down", "set vxlan_sys_4789 up", false},
			Fault{"the tunnel's device deleted", "ip link delete vxlan_sys_4789", "port plait-tunnel", false})
	}
	return append(faults, Fault{"the gateway's device deleted", "ip link delete plait-tun0", "added port plait-tun0", false})
}

var (
	// portNumbers are OVS's to choose. Classify's flows tie them to pods, and pings show that the rest agree.
	portNumbers = regexp.MustCompile(`set_field:0x[0-9a-f]+->reg2`)
	linkDetails = regexp.MustCompile(`(?m)^\d+: (plait[^:@]+)\S* <[^>]*?(,UP)?(,LOWER_UP)?> (mtu \d+).*?` +
		`(link/ether 0e\S+|alias .*)?( brd \S+)?$`)
)

// State returns all that Plait keeps on the node as sorted lines, leaving out what
// may differ between two nodes that are both right.
func (n *Node) State() ([]string, error) {
	text, err := n.Try("sh", "-ec", `
		ovs-ofctl -O OpenFlow13 --names --no-stats dump-flows plait0
		ovs-vsctl --timeout=5 get bridge plait0 fail_mode datapath_type external_ids \
			-- get interface plait-tunnel type options -- list-ports plait0
		ip -o link | grep -E '^[0-9]+: plait(-tun0|[0-9a-f]{10})'
		ip -o address show dev plait-tun0 scope global | cut -d' ' -f2-
		ip route show dev plait-tun0; ip -6 route show dev plait-tun0 proto 112
		ip neighbour show dev plait-tun0 nud permanent
		nft --stateless list table inet plait
		cat /proc/sys/net/ipv4/ip_forward `+ConfFile+`
		ls `+LeaseDir+` | grep -v last_reserved || true`)
	text = linkDetails.ReplaceAllString(portNumbers.ReplaceAllString(text, "port"), "$1 $2 $4 $5")
	lines := slices.DeleteFunc(strings.Split(text, "\n"), ofNoisySender)
	slices.Sort(lines)
	return lines, err
}
