package e2e

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// counted waits until a series of the agent's metrics is above zero.
func counted(t *testing.T, n *lab.Node, series string) {
	t.Helper()
	lab.Eventually(t, series+" rises", func() error {
		served := metrics(n)
		return errors.Join(lab.Holds(served, series+" "), lab.Expect(!strings.Contains(served, series+" 0\n"), "it is 0"))
	})
}

// All pods are isolated in both directions, and allowed nothing. The agent may not read Services,
// so the host's table judges what goes outside, and the switch the rest.
//
//	shop/web, shop/db, bank/vault ── east ── outside
func TestAuditedNamespaceOnlyCountsWhileTheOthersAreEnforced(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, ServicesForbidden: true, Flags: []string{"--config", settingsFile}})
	east := l.AddNode("east")
	gate, outside := east.Gate(), lab.Echo(l.Underlay.Addresses[0])
	l.Register(east.Member)
	configure(east, "")
	east.StartAgent()
	east.WaitReady()
	for _, namespace := range []string{"shop", "bank"} {
		l.API.Namespace(namespace, nil)
		l.API.Policy(namespace+"/closed", `{podSelector: {}, policyTypes: [Ingress, Egress]}`)
	}
	web, db, vault := east.Schedule("shop/web", nil), east.Schedule("shop/db", nil), east.Schedule("bank/vault", nil)
	bankIsClosed := []call{denied(web.Host, to(vault, 0)), denied(vault.Host, to(db, 0)), denied(vault.Host, outside)}
	audited := append([]call{allowed(web.Host, to(db, 0)), allowed(web.Host, outside)}, bankIsClosed...)
	enforced := append([]call{denied(web.Host, to(db, 0)), denied(web.Host, outside)}, bankIsClosed...)
	expect(t, "all is enforced", enforced...)
	lab.Must(t, lab.Holds(metrics(east), "plait_policy_audit 0\n"))

	configure(east, "auditNamespaces: [shop]")
	expect(t, "shop alone is audited", audited...)
	counted(t, east, `plait_audited_packets_total{reason="ingress_policy"}`)
	counted(t, east, `plait_dropped_packets_total{reason="ingress_policy"}`)
	lab.Must(t, lab.Holds(metrics(east), "plait_policy_audit 1\n"))
	awaitEvent(t, east, api.VerdictAudited, "egress_policy", web.Addresses[0], outside)
	drop := awaitEvent(t, east, api.VerdictDropped, "egress_policy", vault.Addresses[0], outside)
	lab.Must(t, lab.Holds(strings.Join(drop.Policies, " "), "bank/closed"))
	const mode, note = "audit mode: policies drop nothing, and only count, in shop", "namespace is in auditNamespaces"
	ctl(t, east.Host, "status", 0, mode)
	doctor, _ := east.Plaitctl("doctor")
	lab.Must(t, lab.Holds(doctor, mode, "out of auditNamespaces"))
	ctl(t, east.Host, "trace shop/web shop/db", 0, note)
	ctl(t, east.Host, "trace shop/web "+outside.Addr().String(), 0, note)
	ctl(t, east.Host, "trace shop/web bank/vault", 1, note, "bank/closed")
	ctl(t, east.Host, "trace bank/vault "+outside.Addr().String(), 1, "bank/closed")

	t.Log("the next agent has no API server, and the switch and the host have lost all")
	gate.Cut()
	east.Agent.Stop(syscall.SIGKILL)
	east.Ofctl("del-flows")
	east.Run("nft flush ruleset inet")
	east.StartAgent()
	expect(t, "shop alone is audited", audited...)

	t.Log("the audit ends while the API server is down")
	gate.Mend()
	east.WaitReady()
	lab.Eventually(t, "the host judges again", func() error { return lab.Holds(east.Run("nft list tables"), "plait-policy") })
	gate.Cut()
	east.Agent.Stop(syscall.SIGKILL)
	east.StartAgent()
	expect(t, "shop alone is audited", audited...)
	configure(east, "")
	expect(t, "all is enforced", enforced...)
}
