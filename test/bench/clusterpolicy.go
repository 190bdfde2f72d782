package main

import (
	"fmt"

	"github.com/plait-net/plait/test/lab"
)

// There are 100 cluster policies, and no two of a tier have the same priority. Every team has one that isolates it and one
// that denies by default, with rules about all pods. The other 80 are for one app of one team, and 10 of those select no pod.
const (
	appPolicies, idleAppPolicies = 80, 10

	isolateTeam = `{tier: Admin, priority: %d, subject: %s,
  ingress: [{action: Accept, from: [%s], protocols: [{tcp: {destinationPort: {number: %d}}}]},
    {action: Pass, from: [%[2]s]}, {action: Deny, from: [{namespaces: {}}]}],
  egress: [{action: Deny, to: [{networks: [203.0.113.0/24]}]},
    {action: Pass, to: [%[2]s]}, {action: Deny, to: [{namespaces: {}}]}]}`

	denyByDefault = `{tier: Baseline, priority: %d, subject: %s,
  ingress: [{action: Deny, from: [{namespaces: {}}]}],
  egress: [{action: Accept, to: [%s], protocols: [{udp: {destinationPort: {number: 53}}}]},
    {action: Deny, to: [{networks: [0.0.0.0/0, "::/0"]}]}]}`

	guardApp = `{tier: %s, priority: %d, subject: %s,
  ingress: [{action: Accept, from: [%s], protocols: [{destinationNamedPort: http}, {tcp: {destinationPort: {number: 9090}}}]},
    {action: Deny, from: [{namespaces: {matchLabels: {kubernetes.io/metadata.name: %s}}}],
      protocols: [{tcp: {destinationPort: {range: {start: 8000, end: 8999}}}}]}],
  egress: [{action: Accept, to: [%s], protocols: [{tcp: {destinationPort: {number: 5432}}}]},
    {action: Deny, to: [{networks: [198.51.100.%d/32]}]}]}`

	// guardAll is one more, which exists only while its change is measured.
	guardAll = `{tier: Admin, priority: 20, subject: {namespaces: {}},
  ingress: [{action: Accept, from: [%s]}], egress: [{action: Deny, to: [{networks: [192.0.2.0/24]}]}]}`
)

// teamPods selects a tenth of all pods, and appPods a hundredth.
func teamPods(team int) string {
	return fmt.Sprintf("{namespaces: {matchLabels: {team: team-%d}}}", team)
}

func appPods(team, app int) string {
	const selector = "{pods: {namespaceSelector: {matchLabels: {team: team-%d}}, podSelector: {matchLabels: {app: app-%d}}}}"
	return fmt.Sprintf(selector, team%teams, app)
}

func teamPolicy(team, metricsPort int) string {
	return fmt.Sprintf(isolateTeam, 500+team, teamPods(team), appPods(0, 0), metricsPort)
}

// appPolicy returns the i-th policy for an app, which admits another app of the next team.
func appPolicy(i, admitted int) string {
	tier, team, app := "Admin", i%teams, i/teams
	if i%4 == 3 {
		tier = "Baseline"
	}
	subject := appPods(team, app)
	if i >= appPolicies-idleAppPolicies {
		subject = appPods(team, apps)
	}
	return fmt.Sprintf(guardApp, tier, 100+i, subject, appPods(team+1, admitted), namespaceOf(i+5), appPods(team+2, app), i)
}

// clusterPolicies measures with the cluster policies added, and takes them away again.
func (b *bench) clusterPolicies(l *lab.Lab, pods int) {
	// Their rules need to know which addresses might be pods, so the remote pods' Nodes exist meanwhile.
	var far []lab.Member
	for i := 1; i*localPods < pods; i++ {
		far = append(far, farNode(i))
	}
	l.Register(far...)
	l.API.InstallClusterPolicyCRD()
	for team := range teams {
		l.API.ClusterPolicy(fmt.Sprint("isolate-", team), teamPolicy(team, 9100))
		l.API.ClusterPolicy(fmt.Sprint("default-", team), fmt.Sprintf(denyByDefault, 500+team, teamPods(team), appPods(0, 1)))
	}
	for i := range appPolicies {
		l.API.ClusterPolicy(fmt.Sprint("app-", i), appPolicy(i, i/teams))
	}

	// Each change is made and undone.
	changes := []struct {
		what, policy, changed, usual string
		took                         samples
	}{
		{what: "a team's policy, another port", policy: "isolate-3", changed: teamPolicy(3, 9101), usual: teamPolicy(3, 9100)},
		{what: "a team's policy, deleted or made", policy: "isolate-3", usual: teamPolicy(3, 9100)},
		{what: "an app's policy, other peers", policy: "app-42", changed: appPolicy(42, 9), usual: appPolicy(42, 4)},
		{what: "an app's policy, deleted or made", policy: "app-42", usual: appPolicy(42, 4)},
		{what: "a policy for all pods, made or deleted", policy: "all", changed: fmt.Sprintf(guardAll, appPods(0, 0))},
	}
	const name = "cluster policies"
	mixed := b.enforce(l, name, pods, b.rounds, func() {
		for i, c := range changes {
			for _, spec := range []string{c.changed, c.usual} {
				took := b.policyChange(l.Nodes[0], func() { l.API.ClusterPolicy(c.policy, spec) })
				changes[i].took = append(changes[i].took, took)
			}
		}
	})
	b.report.atMost("with 100 cluster policies, peak memory, MiB", mixed.peak, 100)
	b.report.ratioAtMost("with them, a remote pod's label, ms, over a one-peer bundle", mixed.remote, mixed.floor, 10)
	b.report.ratioAtMost("with them, a local pod's label, ms, over a one-peer bundle", mixed.local, mixed.floor, 10)
	for _, c := range changes {
		b.report.ratioAtMost(c.what+", ms, over a one-peer bundle", show(name+": "+c.what, "ms", c.took), mixed.floor, 10)
	}

	l.API.RemoveClusterPolicyCRD()
	for _, m := range far {
		l.Unregister(m.Name)
	}
}
