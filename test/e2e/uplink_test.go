package e2e

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

func TestUserspaceUplinkCarriesPodsAndTheNodeDoesNotDependOnIt(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		tunnel string
		ipv6   bool
	}{{"vxlan", false}, {"gre", false}, {"geneve", true}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Spec{IPv6Underlay: c.ipv6, Flags: []string{"--userspace-uplink", "--tunnel", c.tunnel}})
			east, west := l.AddBareNode("east"), l.AddBareNode("west")
			l.Register(east.Member, west.Member)
			for _, n := range l.Nodes {
				n.Address()
				n.Serve()
				n.StartDatabase()
				n.StartVswitchd()
				n.StartAgent()
			}
			east.WaitPeers(1)
			west.WaitPeers(1)
			web, db := east.Pod("web"), west.Pod("db")
			web.MustReach(db.Addresses[0], west.Addresses[0], l.Underlay.Addresses[0])
			l.Underlay.MustReach(east.Addresses...)

			east.Vswitchd.Stop(syscall.SIGKILL)
			l.Underlay.MustReach(east.Addresses...)
			east.StartVswitchd()
			db.MustReach(web.Addresses...)

			east.Agent.Stop(syscall.SIGTERM)
			east.Run("env -u KUBECONFIG %s uninstall; ! ip link | grep plait", lab.Program("plaitd"))
			l.Underlay.MustReach(east.Addresses...)
		})
	}
}
