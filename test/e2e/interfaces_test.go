package e2e

import (
	"errors"
	"net"
	"net/netip"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// mustCallFrom connects from each of an interface's addresses, and checks that the server sees that address.
func mustCallFrom(t *testing.T, client, server *lab.Pod) {
	t.Helper()
	for i, source := range client.Addresses {
		dialer := net.Dialer{Timeout: lab.Patience(), LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0))}
		var conn net.Conn
		lab.Must(t, client.Do(func() (err error) {
			conn, err = dialer.Dial("tcp", lab.Echo(server.Addresses[i]).String())
			return err
		}))
		answer, err := lab.Exchange(conn, 5000)
		lab.Must(t, errors.Join(err, conn.Close()))
		lab.Must(t, lab.Expect(answer.Client == source, "%s sees %s in place of %s", server, answer.Client, source))
	}
}

func TestTrafficUsesBothInterfacesOfAPodThatIsAddedTwice(t *testing.T) {
	l, eth0, db := pair(t, lab.Spec{Families: lab.DualStack})
	east := l.Nodes[0]
	neighbour := east.Pod("neighbour")
	eth0.Run("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")
	work := func(interfaces ...*lab.Pod) {
		t.Helper()
		for _, pod := range interfaces {
			lab.Must(t, pod.Check())
			for _, other := range []*lab.Pod{db, neighbour} {
				other.MustReach(pod.Addresses...)
				mustCallFrom(t, pod, other)
			}
		}
		// A socket that names no source uses the oldest interface.
		for i, addr := range db.Addresses {
			seen := eth0.Call(lab.Echo(addr)).Client
			lab.Must(t, lab.Expect(seen == interfaces[0].Addresses[i], "the pod calls from %s", seen))
		}
	}

	net1 := eth0.Interface("net1")
	lab.Must(t, net1.Add())
	work(eth0, net1)
	lab.Must(t, eth0.Del())
	work(net1)
	lab.Must(t, eth0.Add())
	work(net1, eth0)
	// Multus's default-route annotation takes the default route from the first interface.
	eth0.Run("ip route del default dev net1; ip -6 route del default dev net1")
	db.MustReach(net1.Addresses...)
	lab.Must(t, lab.Expect(east.Dropped("spoofed") == 0, "%d packets left by the wrong interface", east.Dropped("spoofed")))

	eth0.Run("ip -6 rule del from %s", eth0.Addresses[1])
	mustFail(t, eth0.Check(), "do not leave by eth0")
	lab.Must(t, eth0.Del())
	lab.Must(t, net1.Del())
	rules := eth0.Run("ip rule; ip -6 rule")
	lab.Must(t, lab.Expect(rules == neighbour.Run("ip rule; ip -6 rule"), "DEL left:\n%s", rules))
}

func TestPolicyIsolatesEveryInterfaceOfAPod(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true, Families: lab.DualStack})
	l.API.Namespace("shop", nil)
	web, eth0 := east.Schedule("shop/web", app("web")), east.Schedule("shop/db", app("db"))
	net1 := eth0.Interface("net1")
	lab.Must(t, net1.Add())
	web.MustReach(net1.Addresses...)
	l.API.Policy("shop/db", `{podSelector: {matchLabels: {app: db}}}`)
	expect(t, "both interfaces are closed",
		denied(web.Host, to(eth0, 0)), denied(web.Host, to(net1, 0)), denied(web.Host, to(net1, 1)),
		allowed(east.Host, to(net1, 0)))
}
