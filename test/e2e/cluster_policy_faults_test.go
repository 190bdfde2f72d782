package e2e

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

func TestPodUnderAClusterPolicyIsNeverOpen(t *testing.T) {
	s := openShop(t)
	s.API.InstallClusterPolicyCRD()
	s.API.ClusterPolicy("no-ops", `{tier: Admin, priority: 1, subject: `+shopPods+`,
  ingress: [{action: Deny, from: [`+opsPods+`]}], egress: [{action: Deny, to: [`+opsPods+`]}]}`)
	s.API.ClusterPolicy("stay-inside", `{tier: Baseline, priority: 1, subject: {pods: {
  namespaceSelector: {matchExpressions: [{key: team, operator: DoesNotExist}]},
  podSelector: {matchExpressions: [{key: exempt, operator: DoesNotExist}]}}},
  egress: [{action: Deny, to: [{networks: [198.51.100.0/24]}]}]}`)
	outside := lab.Echo(s.Underlay.Addresses[0])
	whole := []call{
		allowed(s.web.Host, to(s.db, 0)), allowed(s.db.Host, to(s.web, 0)),
		denied(s.probe.Host, to(s.db, 0)), denied(s.db.Host, outside), denied(s.db.Host, to(s.twin, 0)),
	}
	expect(t, "the policies are in force", whole...)
	nextInWest, nextInEast := lab.Echo(s.twin.Addresses[0].Next()), lab.Echo(s.probe.Addresses[0].Next())
	defer intrude(t, s.probe.Host, to(s.db, 0), nextInWest)()
	defer intrude(t, s.db.Host, outside, to(s.twin, 0), nextInEast)()

	t.Log("a new subject is closed from its first moment, and waits for its labels")
	fresh := s.west.Sandbox("shop/fresh")
	fresh.Serve()
	mustHaveCode(t, fresh.Add(), 11, "shop/fresh")
	lab.Must(t, s.API.PodObject("shop/fresh", "west", nil))
	lab.Must(t, fresh.Add())
	lab.Must(t, attempt([]string{"udp"}, []call{denied(fresh.Host, outside), denied(fresh.Host, to(s.probe, 0))}))
	lab.Must(t, s.API.PodStatus("shop/fresh", fresh.Addresses...))
	expect(t, "it has the address that the intruder calls", allowed(s.web.Host, nextInWest))

	t.Log("a new peer on another node is denied before its address is reported")
	lab.Must(t, errors.Join(s.API.PodObject("ops/spy", "east", nil), s.API.PodObject("shop/friend", "east", nil)))
	spy, friend := s.east.Pod("ops/spy"), s.east.Pod("shop/friend")
	lab.Must(t, lab.Expect(to(spy, 0) == nextInEast, "%s has another address than the intruder calls", spy))
	defer intrude(t, spy.Host, to(s.db, 0), to(s.db, 1))()
	lab.Must(t, attempt([]string{"tcp", "udp"}, []call{
		denied(spy.Host, to(s.db, 0)), denied(s.db.Host, to(spy, 1)), denied(friend.Host, to(s.db, 0)),
	}))
	lab.Must(t, errors.Join(s.API.PodStatus("ops/spy", spy.Addresses...), s.API.PodStatus("shop/friend", friend.Addresses...)))
	expect(t, "only the report tells the two apart", allowed(friend.Host, to(s.db, 0)), denied(spy.Host, to(s.db, 0)))

	t.Log("restarts and outages, alone and together")
	s.west.RestartAgent(syscall.SIGKILL)
	s.API.Stop()
	s.west.WaitStatus("has noticed", func(s api.Status) error { return lab.Expect(len(s.Warnings) > 0, "not yet") })
	restartSwitch(s.west)
	expect(t, "the agent puts back the policies that it knows", whole...)
	s.west.Agent.Stop(syscall.SIGKILL)
	s.west.StartAgent()
	s.west.WaitStatus("has read the switch", func(s api.Status) error { return lab.Expect(s.Peers > 0, "not yet") })
	restartSwitch(s.west)
	expect(t, "the next puts back the rules that it read", whole...)
	s.west.Agent.Stop(syscall.SIGKILL)
	restartSwitch(s.west)
	s.west.StartAgent()
	expect(t, "with nothing to read, subjects are closed and others are not",
		allowed(s.west.Host, to(s.db, 0)), allowed(s.twin.Host, outside),
		denied(s.twin.Host, to(s.db, 0)), denied(s.cache.Host, outside))
	s.API.Start()
	expect(t, "all is as before", whole...)
}

// Where a rule cannot be applied, Accept matches nothing, and Deny and Pass deny everything.
func TestClusterPolicyThatIsNotUnderstoodFailsClosed(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	l.API.InstallLooseClusterPolicyCRD()
	server, outside := east.Schedule("default/server", app("server")), lab.Echo(l.Underlay.Addresses[0])
	const (
		toServer   = `{pods: {podSelector: {matchLabels: {app: server}}}}`
		denyServer = `{action: Deny, to: [` + toServer + `]}`
		acceptAll  = `{action: Accept, to: [{networks: [0.0.0.0/0]}]}`
		domains    = `{domainNames: [example.com]}`
		nonsense   = `{namespaces: {matchExpressions: [{key: a, operator: Near}]}}`
		onePort    = `{tcp: {destinationPort: {number: 1}}}`
	)
	// Each case has a pod of its own as its subject. None of them reaches the server.
	cases := []struct {
		name, more, rules, named string
		reachesOutside           bool
	}{
		{"accept-domains", "", `{action: Accept, to: [` + toServer + `, ` + domains + `]}, ` + denyServer, "domainNames", true},
		{"accept-peer", "", `{action: Accept, to: [` + toServer + `, {moons: {}}]}, ` + denyServer, "moons", true},
		{"accept-field", "", `{action: Accept, to: [` + toServer + `], onlyAt: noon}, ` + denyServer, "onlyAt", true},
		{"deny-domains", "", `{action: Deny, to: [` + domains + `]}, ` + acceptAll, "domainNames", false},
		{"deny-protocol", "", `{action: Deny, to: [` + toServer + `], protocols: [{icmp: {}}]}, ` + acceptAll, "icmp", false},
		{"pass-peer", "", `{action: Pass, to: [{moons: {}}], protocols: [` + onePort + `]}`, "moons", false},
		{"pass-empty", "", `{action: Pass, to: [{}]}, ` + acceptAll, "", false},
		{"deny-selector", "", `{action: Deny, to: [` + nonsense + `]}`, "Near", false},
		{"action", "", `{action: Log, to: [` + toServer + `]}, ` + acceptAll, "Log", false},
		{"spec-field", "expires: soon,", acceptAll + `, ` + denyServer, "expires", false},
		{"too-long", "", strings.Repeat(acceptAll+", ", 25) + denyServer, "25", false},
	}
	const eventsAtOnce = 10 // the most that an agent sends of one reason
	var closed, open []call
	for i, c := range cases {
		pod := east.Schedule("default/"+c.name, app(c.name))
		l.API.ClusterPolicy(c.name, fmt.Sprintf(
			`{tier: Admin, priority: 1, %s subject: {pods: {podSelector: {matchLabels: {app: %s}}}}, egress: [%s]}`,
			c.more, c.name, c.rules))
		if i < eventsAtOnce {
			l.API.WaitEvent("east", "PolicyRefused", c.name, c.named)
		}
		closed = append(closed, denied(pod.Host, to(server, 0)), call{pod.Host, outside, c.reachesOutside})
		open = append(open, allowed(pod.Host, to(server, 0)), allowed(pod.Host, outside))
	}
	l.API.ClusterPolicy("ingress-peer", `{tier: Baseline, priority: 1, subject: {pods: {podSelector: {matchLabels: {app: db}}}},
  ingress: [{action: Pass, from: [{moons: {}}]}]}`)
	db := east.Schedule("default/db", app("db"))
	expect(t, "each fails closed, and harms no other pod", append(closed, denied(server.Host, to(db, 0)),
		allowed(east.Host, to(db, 0)), allowed(db.Host, to(server, 0)), allowed(server.Host, outside))...)

	east.WaitReady()
	doctor, _ := east.Plaitctl("doctor")
	for _, c := range cases {
		naming := regexp.MustCompile("ClusterNetworkPolicy " + c.name + "[ ,].*" + c.named)
		lab.Must(t, lab.Expect(naming.MatchString(doctor), "nothing fits %s in:\n%s", naming, doctor))
		l.API.ClusterPolicy(c.name, "")
	}
	l.API.ClusterPolicy("ingress-peer", "")
	waitNoWarning(east)
	expect(t, "nothing of them is left", open...)
}

func TestAuditModeCoversClusterPolicies(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	configure(east, "")
	east.RestartAgent(syscall.SIGTERM, "--config", settingsFile)
	l.API.Namespace("shop", nil)
	l.API.Namespace("bank", nil)
	web, db, vault := east.Schedule("shop/web", nil), east.Schedule("shop/db", nil), east.Schedule("bank/vault", nil)
	outside := lab.Echo(l.Underlay.Addresses[0])
	plain := east.Flows()
	l.API.InstallClusterPolicyCRD()
	l.API.ClusterPolicy("in", `{tier: Admin, priority: 1, subject: {namespaces: {}},
  ingress: [{action: Deny, from: [{namespaces: {}}]}]}`)
	l.API.ClusterPolicy("out", `{tier: Baseline, priority: 1, subject: {namespaces: {}},
  egress: [{action: Deny, to: [{networks: [198.51.100.0/24]}]}]}`)
	calls := func(shopIsOpen, bankIsOpen bool) []call {
		return []call{
			{web.Host, to(db, 0), shopIsOpen}, {vault.Host, to(db, 0), shopIsOpen}, {web.Host, outside, shopIsOpen},
			{web.Host, to(vault, 0), bankIsOpen}, {vault.Host, outside, bankIsOpen},
		}
	}
	expect(t, "all is enforced", calls(false, false)...)

	configure(east, "auditNamespaces: [shop]")
	expect(t, "the subject's namespace counts, and not the peer's", calls(true, false)...)
	for _, reason := range []string{"ingress_cluster_policy", "egress_cluster_policy"} {
		counted(t, east, `plait_audited_packets_total{reason="`+reason+`"}`)
		counted(t, east, `plait_dropped_packets_total{reason="`+reason+`"}`)
	}

	configure(east, "networkPolicy: audit")
	expect(t, "all passes", calls(true, true)...)
	awaitEvent(t, east, api.VerdictAudited, "egress_cluster_policy", vault.Addresses[0], outside)
	awaitEvent(t, east, api.VerdictAudited, "ingress_cluster_policy", web.Addresses[0], to(vault, 0))

	configure(east, "networkPolicy: off")
	waitFlowsAre(t, east, "nothing of the policies is left", plain)
	configure(east, "")
	expect(t, "all is enforced again", calls(false, false)...)
}
