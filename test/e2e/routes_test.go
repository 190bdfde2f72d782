package e2e

import (
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// waitOurRoutes waits until Plait's IPv4 routes in the main table are the given ones.
func waitOurRoutes(t *testing.T, n *lab.Node, want ...string) {
	t.Helper()
	lab.Eventually(t, "the routes are "+strings.Join(want, " "), func() error {
		routes := strings.Fields(n.Run("ip route show proto 112 | cut -d' ' -f1"))
		return lab.Expect(slices.Equal(routes, want), "they are %s", routes)
	})
}

func TestClusterCIDRThatHoldsTheAPIServerOrANodeIsRoutedAround(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	east := l.AddNode("east")
	l.Register(east.Member, member("far", "172.16.0.9", "172.16.8.0/24"))
	// The agent calls the API server at one address behind the default route, and the server advertises another.
	l.API.Stop()
	l.API.Start("--advertise-address=203.0.113.7")
	kubeconfig, err := os.ReadFile(east.Kubeconfig)
	lab.Must(t, err)
	east.Kubeconfig = "/etc/kubeconfig"
	east.WriteFile(east.Kubeconfig, strings.Replace(string(kubeconfig),
		`server: "https://192.0.2.1`, `tls-server-name: 192.0.2.1, server: "https://198.51.100.1`, 1))
	const cidrs = "--cluster-cidr=10.244.0.0/16,172.16.0.0/16,198.51.100.0/24,203.0.113.0/24"
	east.StartAgent(cidrs)
	east.WaitPeers(1)
	waitOurRoutes(t, east, "10.244.0.0/16", "172.16.8.0/24")

	l.Register(member("thief", "192.0.2.30", "203.0.113.0/24"))
	east.WaitLog(`node "thief"`, "API server")

	t.Log("an earlier agent has left a route that takes the API server into the switch")
	east.Agent.Stop(syscall.SIGTERM)
	east.Run("ip route add 198.51.100.0/24 via 169.254.1.1 dev plait-tun0 onlink proto 112")
	east.StartAgent(cidrs)
	east.WaitPeers(1)
	waitOurRoutes(t, east, "10.244.0.0/16", "172.16.8.0/24")
}

func TestRoutesAreNotMergedIntoOrPastAForeignOne(t *testing.T) {
	t.Parallel()
	for _, foreign := range []string{"10.244.0.0/22", "10.244.2.0/23"} {
		t.Run(foreign, func(t *testing.T) {
			l, east := single(t, lab.Spec{})
			east.Run("ip route add %s via 192.0.2.99", foreign)
			l.Register(member("b", "192.0.2.22", "10.244.2.0/24"))
			waitOurRoutes(t, east, "10.244.1.0/24", "10.244.2.0/24")
			l.Register(member("a", "192.0.2.20", "10.244.0.0/24"), member("c", "192.0.2.23", "10.244.3.0/24"))
			lab.Eventually(t, "each subnet leads into the switch", func() error {
				elsewhere := east.Run("for i in 0 1 2 3; do ip -o route get 10.244.$i.9; done | grep -v plait-tun0 || true")
				return lab.Expect(elsewhere == "", "%s", elsewhere)
			})
			lab.Must(t, lab.Holds(east.Run("ip route"), foreign+" via 192.0.2.99"))
			if warnings := east.WaitPeers(3).Warnings; len(warnings) > 0 {
				t.Errorf("the agent warns of a route that takes nothing away: %s", warnings)
			}
		})
	}
}

func TestForeignRouteThatComesAfterAMergeTakesNoSubnet(t *testing.T) {
	l, east := single(t, lab.Spec{})
	l.Register(
		member("b", "192.0.2.22", "10.244.4.0/23"),
		member("c", "192.0.2.23", "10.244.6.0/24"),
		member("d", "192.0.2.24", "10.244.7.0/24"))
	waitOurRoutes(t, east, "10.244.1.0/24", "10.244.4.0/22")
	east.Run("ip route add 10.244.6.0/23 via 192.0.2.99")
	waitOurRoutes(t, east, "10.244.1.0/24", "10.244.4.0/22", "10.244.6.0/24", "10.244.7.0/24")
	east.Run("ip route del 10.244.6.0/23")
	waitOurRoutes(t, east, "10.244.1.0/24", "10.244.4.0/22")
}

func TestTrafficBetweenANodeAndPodsPassesItsSourceRoutingRules(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Families: lab.DualStack})
	east := l.Nodes[0]
	east.Serve()
	const rules = "ip rule; ip -6 rule"
	plain := east.Run(rules)
	ctl(t, east.Host, "pause 1h", 0)
	// Tunnel packets come from the node's address too, and the lab's router forwards nothing.
	east.Run("ip route add $(ip route show 192.0.2.0/24 | cut -d' ' -f1-3) table 101")
	for family, ip := range []string{"ip", "ip -6"} {
		east.Run("%s route add default via %s table 101", ip, routers[family])
		east.Run("%s rule add from %s lookup 101", ip, east.Addresses[family])
	}
	theirs := east.Run(rules)
	ctl(t, east.Host, "doctor", 1, "the host routes from its address 192.0.2.11 to its pods through")
	ctl(t, east.Host, "pause 0", 0)

	atDB := openInbox(t, db.Host)
	web.MustReach(slices.Concat(east.Addresses, db.Addresses)...)
	for family, addr := range db.Addresses {
		sendAs(t, east.Host, east.Addresses[family], netip.AddrPortFrom(addr, inboxPort), "from the node's address")
		atDB.mustGetNext("from the node's address")
	}
	lab.Must(t, lab.Holds(east.Run("ip route get %s from %s", l.Underlay.Addresses[0], east.Addresses[0]), "table 101"))

	t.Log("Plait's rule and table go with the need for them")
	east.Run("ip rule del lookup 101; ip -6 rule del lookup 101")
	lab.Eventually(t, "they are gone", func() error {
		left := east.Run(rules + "; ip route show table all | grep 'table 28780' || true")
		return lab.Expect(left == plain, "%s", left)
	})
	east.Run("ip rule add from %s lookup 101; ip -6 rule add from %s lookup 101", east.Addresses[0], east.Addresses[1])
	web.MustReach(east.Addresses...)
	east.Agent.Stop(syscall.SIGTERM)
	east.Run("env -u KUBECONFIG %s uninstall", lab.Program("plaitd"))
	if left := east.Run(rules); left != theirs {
		t.Errorf("after uninstall, the rules are:\n%s", left)
	}
}

func TestTrafficOfTheReservedRangeIsUnicast(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{})
	east, west := l.AddNode("east"), l.AddNode("west")
	west.Member.Subnets = []netip.Prefix{netip.MustParsePrefix("240.0.2.0/24")}
	l.Register(east.Member, west.Member, member("last", "192.0.2.30", "255.255.255.0/24"))
	east.StartAgent()
	west.StartAgent()
	east.WaitPeers(1)
	west.WaitPeers(1)
	east.WaitLog(`node "last"`, "covers broadcast addresses")
	l.Underlay.Run("ip address add 250.0.0.1/32 dev lo")
	web, db := east.Pod("web"), west.Pod("db")
	web.MustReach(db.Addresses[0], netip.MustParseAddr("250.0.0.1"))
	db.MustReach(web.Addresses[0], l.Underlay.Addresses[0])
	for _, group := range []string{"255.255.255.255", "239.0.0.1"} {
		ctl(t, east.Host, "trace web "+group, 1, "multicast and broadcast are not forwarded")
	}
}

// An external cloud provider's controller gives Nodes their addresses, and may itself need the pod network.
func TestNodeWithoutAnAddressUsesThatOfItsDefaultRouteMeanwhile(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	east, west := l.AddNode("east"), l.AddNode("west")
	l.Register(lab.Member{Name: "east", Subnets: east.Member.Subnets}, west.Member)
	east.StartAgent()
	west.StartAgent()
	east.WaitPeers(1)
	west.WaitPeers(1)
	web, db := east.Pod("web"), west.Pod("db")
	web.MustReach(db.Addresses...)

	l.Register(east.Member)
	lab.Eventually(t, "the Node's own address takes over", func() error {
		announced := l.API.Node("east").Annotations[api.AnnotationUnderlay]
		return lab.Expect(announced == "", "it still announces %s", announced)
	})
	east.WaitReady()
	web.MustReach(db.Addresses...)
}

func TestWindowsNodeIsLeftOutWithoutAWarning(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	l.API.Create("/api/v1/nodes", `{metadata: {name: win, labels: {kubernetes.io/os: windows}}, spec: {podCIDR: 10.244.9.0/24},
  status: {addresses: [{type: InternalIP, address: 192.0.2.30}]}}`)
	warningOfIt := regexp.MustCompile(`\twarn\t.*\bwin\b`)
	for range 2 { // from the watch, and then from the list
		status := barrier(t, l, east)
		far, isPeer := east.Peers()["10.244.9.0/24"]
		if isPeer || len(status.Warnings) > 0 || warningOfIt.MatchString(east.Agent.Log()) {
			t.Errorf("its subnet leads to %q, and the agent warns of %q:\n%s", far, status.Warnings, east.Agent.Log())
		}
		east.RestartAgent(syscall.SIGTERM)
	}
}
