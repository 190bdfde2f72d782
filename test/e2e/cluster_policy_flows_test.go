package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// westPods are shop/db and shop/cache, as a subject.
const westPods = `{pods: {podSelector: {matchExpressions: [{key: app, operator: In, values: [db, cache]}]}}}`

func TestFlowsOfClusterPolicies(t *testing.T) {
	s := openShop(t)
	s.API.InstallClusterPolicyCRD()
	s.west.RestartAgent(syscall.SIGTERM, withoutCopies)
	plain, east := s.west.Flows(), s.east.Status()
	s.clusterPolicyFlowsGrowWithTheSum()
	s.clusterPolicyIsInsertedBetweenOthers()
	s.clusterPolicyChangesAtOnce()
	s.clusterPolicyIsRepaired()

	s.API.Delete(lab.ClusterPoliciesPath)
	s.Unregister("far")
	waitFlowsAre(t, s.west, "nothing of them is left", plain)
	if held := linesLike(flowOfATier, s.east.Flows()); len(held) > 0 || s.east.WaitPeers(2).Flows != east.Flows {
		t.Errorf("a node without subjects holds %q", held)
	}
}

// flowChange is what a change has done to a switch.
type flowChange struct {
	added, removed []string
	// sent counts the flows in the bundle.
	sent int
}

// inOneBundle makes a change that alters the flows of west, and checks that it takes one bundle.
func (s shop) inOneBundle(what string, change func()) flowChange {
	s.t.Helper()
	before, old := s.west.Status().Counters, s.west.Flows()
	change()
	s.west.WaitStatus("commits "+what, func(now api.Status) error {
		return lab.Expect(now.Counters.Bundles > before.Bundles, "not yet")
	})
	ctl(s.t, s.west.Host, "flows --diff", 0)
	after, held := s.west.Status().Counters, s.west.Flows()
	if after.Bundles != before.Bundles+1 {
		s.t.Errorf("%s took %d bundles", what, after.Bundles-before.Bundles)
	}
	without := func(all, some []string) []string {
		return slices.DeleteFunc(slices.Clone(all), func(flow string) bool { return slices.Contains(some, flow) })
	}
	return flowChange{added: without(held, old), removed: without(old, held), sent: after.FlowChanges - before.FlowChanges}
}

func (s shop) clusterPolicyFlowsGrowWithTheSum() {
	const peers, addresses, ports = 100, 4, 10
	s.Register(member("far", "192.0.2.50", "10.244.50.0/24", "fd00:244:0:50::/64"))
	for i := range peers {
		name := fmt.Sprint("shop/client-", i)
		lab.Must(s.t, s.API.PodObject(name, "far", app("client")))
		lab.Must(s.t, s.API.PodStatus(name, netip.AddrFrom4([4]byte{10, 244, 50, byte(2 + 2*i)})))
	}
	spec := func(ports int) string {
		var protocols []string
		for i := range ports {
			protocols = append(protocols, fmt.Sprintf("{tcp: {destinationPort: {number: %d}}}", 1+2*i))
		}
		return `{tier: Admin, priority: 500, subject: ` + westPods + `, ingress: [{action: Accept,
  from: [{pods: {podSelector: {matchLabels: {app: client}}}}], protocols: [` + strings.Join(protocols, ", ") + `]}]}`
	}
	before := s.west.WaitPeers(4).Flows
	s.API.ClusterPolicy("clients", spec(ports))
	added := s.west.WaitStatus("has the peers", func(now api.Status) error {
		return lab.Expect(now.Flows >= before+peers, "it has %d more flows", now.Flows-before)
	}).Flows - before
	s.t.Logf("%d peers, %d local addresses and %d ports take %d flows", peers, addresses, ports, added)
	if added > 2*(peers+addresses+ports) {
		s.t.Error("that is more than twice their sum")
	}

	if c := s.inOneBundle("one more port", func() { s.API.ClusterPolicy("clients", spec(ports+1)) }); c.sent > 2 {
		s.t.Errorf("one more port takes more than a flow for each family: %+v", c)
	}
	if c := s.inOneBundle("one peer's label", func() {
		lab.Must(s.t, s.API.PodObject("shop/client-7", "far", nil))
	}); c.sent > 2 {
		s.t.Errorf("one peer's label changes more than its own flow: %+v", c)
	}
}

// guard returns a policy for db and cache whose rules have much in common with any other that it returns.
func guard(tier string, priority int, peers string) string {
	return fmt.Sprintf(`{tier: %s, priority: %d, subject: %s,
  ingress: [{action: Deny, from: [%s], protocols: [{udp: {destinationPort: {range: {start: 8000, end: 8100}}}}]},
    {action: Pass, from: [%s]}],
  egress: [{action: Deny, to: [{networks: [198.51.100.0/24]}, %[4]s]}]}`, tier, priority, westPods, peers, shopPods)
}

func (s shop) clusterPolicyIsInsertedBetweenOthers() {
	s.inOneBundle("an Admin policy", func() { s.API.ClusterPolicy("first", guard("Admin", 10, opsPods)) })
	s.inOneBundle("a Baseline policy", func() { s.API.ClusterPolicy("last", guard("Baseline", 12, opsPods)) })
	const probes = `{pods: {podSelector: {matchLabels: {app: probe}}}}`
	for _, spec := range []string{guard("Admin", 0, opsPods), guard("Admin", 11, probes), guard("Baseline", 11, probes)} {
		in := s.inOneBundle("an insertion", func() { s.API.ClusterPolicy("between", spec) })
		if len(in.removed) > 0 || in.sent != len(in.added) {
			s.t.Errorf("%s is not only added: %+v", spec, in)
		}
		out := s.inOneBundle("a deletion", func() { s.API.ClusterPolicy("between", "") })
		if len(out.added) > 0 || !slices.Equal(out.removed, in.added) || out.sent != in.sent {
			s.t.Errorf("%s came as %+v, and goes as %+v", spec, in, out)
		}
	}
	s.API.ClusterPolicy("last", "")
}

// Each version of the policy denies ops and lets the shop through, by other flows.
func (s shop) clusterPolicyChangesAtOnce() {
	const spec = `{tier: %s, priority: %d, subject: ` + westPods + `,
  ingress: [{action: %s, from: [%s]}, {action: %s, from: [{namespaces: {}}]}]}`
	versions := []string{
		fmt.Sprintf(spec, "Baseline", 7, "Accept", shopPods, "Deny"),
		fmt.Sprintf(spec, "Admin", 900, "Pass", shopPods, "Deny"),
		fmt.Sprintf(spec, "Admin", 2, "Deny", opsPods, "Accept"),
	}
	apply := func(i int) { s.API.ClusterPolicy("first", versions[i%len(versions)]) }
	apply(0)
	expect(s.t, "the first version alone is in force", denied(s.probe.Host, to(s.db, 0)), allowed(s.db.Host, to(s.probe, 0)))
	waitSteady(s.t, s.Lab)
	stop := intrude(s.t, s.probe.Host, to(s.db, 0), to(s.cache, 1))
	ping, stream := s.web.Flood(s.db.Addresses[0]), s.web.Stream(to(s.db, 1))
	for i := range 9 {
		s.inOneBundle("a new version", func() { apply(i + 1) })
	}
	mustLoseNothing(s.t, ping, stream)
	stop()
}

func (s shop) clusterPolicyIsRepaired() {
	s.inOneBundle("egress rules", func() { s.API.ClusterPolicy("last", guard("Admin", 12, opsPods)) })
	want := s.west.Flows()
	for _, lost := range []string{"table=52", "table=61", "table=63", "cookie=0x700b000000000000/0xffff000000000000"} {
		repairs := s.west.Status().Counters.Repairs
		s.west.Ofctl("del-flows", lost)
		s.west.WaitStatus("repairs "+lost, func(now api.Status) error {
			return lab.Expect(now.Counters.Repairs > repairs, "not yet")
		})
		waitFlowsAre(s.t, s.west, "the flows of "+lost+" are back", want)
	}
	expect(s.t, "the policies hold", denied(s.probe.Host, to(s.db, 0)), allowed(s.web.Host, to(s.db, 0)))
}
