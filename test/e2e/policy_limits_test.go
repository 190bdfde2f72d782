package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// tenants is one node with a pod of each of two tenants, and a client that the first admits.
type tenants struct {
	*lab.Lab
	east              *lab.Node
	good, bad, client *lab.Pod
}

func openTenants(t *testing.T) tenants {
	l, east := single(t, lab.Spec{Kubernetes: true, Families: lab.DualStack})
	l.API.Namespace("good", nil)
	l.API.Namespace("bad", nil)
	n := tenants{Lab: l, east: east}
	n.good = east.Schedule("good/pod", nil)
	n.bad = east.Schedule("bad/pod", nil)
	n.client = east.Schedule("default/client", app("client"))
	const clients = `{namespaceSelector: {}, podSelector: {matchLabels: {app: client}}}`
	l.API.Policy("good/p", `{podSelector: {}, ingress: [{from: [`+clients+`]}]}`)
	expect(t, "the good tenant's policy is in force", n.usualCalls()...)
	return n
}

func (n tenants) usualCalls() []call {
	return []call{allowed(n.client.Host, to(n.good, 0)), denied(n.bad.Host, to(n.good, 0))}
}

func restartSwitch(n *lab.Node) {
	n.Vswitchd.Stop(syscall.SIGKILL)
	n.StartVswitchd()
}

func waitNoWarning(n *lab.Node) api.Status {
	return n.WaitStatus("is ready without a warning", func(s api.Status) error {
		return lab.Expect(s.Ready && len(s.Warnings) == 0, "%s %q", s.Reason, s.Warnings)
	})
}

func TestHugePoliciesHarmOnlyTheirOwner(t *testing.T) {
	n := openTenants(t)
	before := n.east.Status().Flows
	for i := range 3 {
		n.API.Policy(fmt.Sprint("bad/unused-", i), lab.HugeUnusedPolicy())
	}
	n.API.Policy("bad/huge", lab.EmptyRules(210_000))
	const problem = "NetworkPolicy bad/huge is refused, so it isolates its pods and allows nothing: it has 210000 rules"
	if s := n.east.WaitWarning(problem); !s.Ready || len(s.Warnings) != 1 || s.Flows != before+2 {
		t.Errorf("with %d flows before, the status is %+v", before, s)
	}
	n.API.WaitEvent("east", "PolicyRefused", problem)
	lab.Must(t, lab.Holds(first(n.east.Plaitctl("doctor")), problem))
	ctl(t, n.east.Host, "trace default/client bad/pod", 1, problem)

	t.Log("other pods' changes go on, and so does a restart of OVS")
	late := n.east.Schedule("default/late", app("client"))
	calls := append(n.usualCalls(), allowed(late.Host, to(n.good, 1)), denied(late.Host, to(n.bad, 0)))
	expect(t, "a new pod is admitted", calls...)
	restartSwitch(n.east)
	expect(t, "all is as before", calls...)

	t.Log("more rules share each match than one flow has room for")
	n.API.Policy("bad/huge", lab.EmptyRules(2_000))
	n.API.Policy("bad/second", lab.EmptyRules(2_000))
	n.API.Policy("bad/third", lab.EmptyRules(2_000))
	n.east.WaitStatus("has them all", func(s api.Status) error { return lab.Expect(s.Flows > 6_000, "it has %d flows", s.Flows) })
	waitNoWarning(n.east)
	expect(t, "they are in force", append(n.usualCalls(), allowed(late.Host, to(n.bad, 0)))...)
}

func first[A, B any](a A, _ B) A { return a }

func TestPolicyThatTheSwitchRejectsHarmsOnlyItsOwner(t *testing.T) {
	n := openTenants(t)
	n.east.Vsctl("set Flow_Table IngressPolicy flow_limit=100")
	var ports []string
	for port := range 100 {
		ports = append(ports, fmt.Sprintf("{port: %d}", lab.EchoPort+2*port))
	}
	defer intrude(t, n.bad.Host, to(n.good, 0))()
	waitSteady(t, n.Lab)
	ping := n.client.Flood(n.good.Addresses[0])
	n.API.Policy("bad/wide", `{podSelector: {}, ingress: [{ports: [`+strings.Join(ports, ", ")+`]}]}`)
	n.east.WaitWarning("NetworkPolicy bad/wide is refused", "the table is full")
	calls := append(n.usualCalls(), denied(n.client.Host, to(n.bad, 0)))
	expect(t, "it is closed, and the other policy holds", calls...)
	if loss := ping.Stop(); loss.Lost > 0 {
		t.Errorf("the other tenant lost packets: %+v", loss)
	}
	restartSwitch(n.east)
	expect(t, "all is as before", calls...)

	n.east.Vsctl("clear Flow_Table IngressPolicy flow_limit")
	restartSwitch(n.east)
	waitNoWarning(n.east)
	lab.Eventually(t, "it is in force once there is room", func() error {
		return allowed(n.client.Host, to(n.bad, 0)).try("tcp")
	})
}

func TestTrafficUnderABlockWithManyExceptions(t *testing.T) {
	n := openTenants(t)
	outside := lab.Echo(n.Underlay.Addresses[1])
	before := n.east.Status().Flows
	block := func(more ...netip.Addr) string { return lab.AllExcept(1000, more...) }
	n.API.Policy("bad/holes", fmt.Sprintf(`{podSelector: {}, ingress: [{from: [%s]}], egress: [{to: [%s]}]}`,
		block(n.good.Addresses[1]), block(n.client.Addresses[1], outside.Addr())))
	n.API.Policy("good/p", "")
	n.east.Serve()
	calls := []call{
		allowed(n.client.Host, to(n.bad, 1)), denied(n.good.Host, to(n.bad, 1)), denied(n.client.Host, to(n.bad, 0)),
		allowed(n.bad.Host, to(n.good, 1)), denied(n.bad.Host, to(n.client, 1)),
		allowed(n.bad.Host, lab.Echo(n.east.Addresses[1])), denied(n.bad.Host, outside),
	}
	expect(t, "each exception holds, in the switch and in the host", calls...)
	if added := n.east.Status().Flows - before; added > 2*1000+20 {
		t.Errorf("twice 1,000 exceptions take %d flows", added)
	}
	target := n.bad.Addresses[1].String()
	ctl(t, n.east.Host, "trace default/client "+target, 0, "allowed by ingress rule 1 of NetworkPolicy bad/holes")
	ctl(t, n.east.Host, "trace good/pod "+target, 1, "in IngressPolicy", "bad/holes isolates")
	ctl(t, n.east.Host, "flows --diff", 0)

	t.Log("an agent without the API server keeps them all")
	n.API.Stop()
	n.east.Agent.Stop(syscall.SIGKILL)
	n.east.StartAgent()
	n.east.WaitStatus("has read the switch", func(s api.Status) error { return lab.Expect(s.Flows > 2000, "not yet") })
	expect(t, "all is as before", calls...)
}
