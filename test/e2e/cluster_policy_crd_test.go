package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// closeDB is a cluster policy that keeps all pods from those with app=db.
const closeDB = `{tier: Admin, priority: 10, subject: {pods: {podSelector: {matchLabels: {app: db}}}},
  ingress: [{action: Deny, from: [{namespaces: {}}]}]}`

var (
	aboutClusterPolicies = regexp.MustCompile(`(?i)cluster.?(network)?.?polic|custom.?resource|\bcrd\b|policy\.networking`)
	flowOfATier          = regexp.MustCompile(`cookie=0x700b|table=[56][1-3],`)
)

func waitFlowsAre(t *testing.T, n *lab.Node, what string, want []string) {
	t.Helper()
	lab.Eventually(t, what, func() error {
		diff := cmp.Diff(want, n.Flows())
		return lab.Expect(diff == "", "-want +have:\n%.3000s", diff)
	})
}

func linesLike(pattern *regexp.Regexp, lines []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return !pattern.MatchString(line) })
}

func TestClusterPolicyCRDMayComeAndGo(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, ServicesForbidden: true, RecordRequests: true})
	east := l.AddNode("east")
	l.Register(east.Member)
	l.API.AllowServices(true)
	east.StartAgent()
	waitNoWarning(east)
	web, db := east.Schedule("default/web", app("web")), east.Schedule("default/db", app("db"))
	// This takes seconds, in which an agent that tried again and again would show.
	workAsBefore := func() {
		t.Helper()
		l.API.Policy("default/p", `{podSelector: {}}`)
		expect(t, "a NetworkPolicy is enforced", denied(web.Host, to(db, 0)))
		web.MustNotReach(to(db, 0))
		db.MustNotReach(to(web, 0))
		said := linesLike(aboutClusterPolicies, strings.Split(east.Agent.Log(), "\n"))
		if held := linesLike(flowOfATier, east.Flows()); len(said) > 0 || len(held) > 0 {
			t.Errorf("without the CRD, the agent logs %q, and the switch holds %q", said, held)
		}
		l.API.Policy("default/p", "")
		expect(t, "it is gone", allowed(web.Host, to(db, 0)))
		waitNoWarning(east)
	}
	t.Log("no CRD, and the chart's role")
	workAsBefore()
	asked := linesLike(aboutClusterPolicies, l.API.AgentRequests())
	// A watch that is to send the list too, which this server cannot; the list; and the watch.
	if len(asked) == 0 || len(asked) > 3 || !strings.HasPrefix(asked[len(asked)-1], "watch") {
		t.Errorf("the agent should ask once, and then watch, but has asked:\n%s", strings.Join(asked, "\n"))
	}
	plain := east.Flows()

	for round := range 2 {
		t.Log("the CRD is installed and removed under a running agent, round", round)
		l.API.InstallClusterPolicyCRD()
		l.API.ClusterPolicy("close-db", closeDB)
		expect(t, "the policy is enforced", denied(web.Host, to(db, 0)), allowed(db.Host, to(web, 0)))
		l.API.ClusterPolicy("close-db", strings.Replace(closeDB, "app: db", "app: elsewhere", 1))
		waitFlowsAre(t, east, "a policy that selects no pod here has no flow", plain)
		l.API.ClusterPolicy("close-db", closeDB)
		east.WaitStatus("enforces it again", func(s api.Status) error { return lab.Expect(s.Flows > len(plain), "not yet") })

		l.API.RemoveClusterPolicyCRD()
		waitFlowsAre(t, east, "nothing of it is left", plain)
		waitNoWarning(east)
		east.Schedule(fmt.Sprint("default/added-", round), nil).MustReach(db.Addresses...)
		plain = east.Flows()
	}

	t.Log("no CRD, and a role that knows nothing of it")
	east.Agent.Stop(syscall.SIGTERM)
	l.API.SetRole(lab.GrantServices)
	l.API.WaitListForbidden(lab.ClusterPoliciesPath)
	east.StartAgent()
	waitNoWarning(east)
	workAsBefore()

	t.Log("the CRD comes before the role does")
	l.API.InstallClusterPolicyCRD()
	l.API.ClusterPolicy("close-db", closeDB)
	east.WaitWarning("ClusterNetworkPolicies", "forbidden")
	l.API.AllowServices(true)
	waitNoWarning(east)
	expect(t, "the policy is enforced", denied(web.Host, to(db, 0)), allowed(db.Host, to(web, 0)))
}

// startUnderCloseDB starts a node behind a gate, with the chart's role and closeDB in force.
func startUnderCloseDB(t *testing.T, installCRD func(*lab.API)) (l *lab.Lab, gate *lab.Gate, web, db *lab.Pod) {
	t.Parallel()
	l = lab.New(t, lab.Spec{Kubernetes: true, ServicesForbidden: true})
	east := l.AddNode("east")
	gate = east.Gate()
	l.Register(east.Member)
	l.API.AllowServices(true)
	installCRD(l.API)
	l.API.ClusterPolicy("close-db", closeDB)
	east.StartAgent()
	east.WaitReady()
	web, db = east.Schedule("default/web", app("web")), east.Schedule("default/db", app("db"))
	expect(t, "the policy is in force", denied(web.Host, to(db, 0)), allowed(db.Host, to(web, 0)))
	return l, gate, web, db
}

// outlastUnreadablePolicies checks a running and then a starting agent that cannot list the policies, until mend is called.
func outlastUnreadablePolicies(t *testing.T, l *lab.Lab, web, db *lab.Pod, mend func()) {
	east := l.Nodes[0]
	held := linesLike(flowOfATier, east.Flows())
	mustKeepFlows := func() {
		t.Helper()
		if diff := cmp.Diff(held, linesLike(flowOfATier, east.Flows())); diff != "" || len(held) == 0 {
			t.Errorf("of %d flows, -before +after:\n%s", len(held), diff)
		}
		db.MustReach(web.Addresses...)
	}
	east.WaitStatus("warns", func(s api.Status) error {
		return lab.Expect(aboutClusterPolicies.MatchString(fmt.Sprint(s.Warnings)), "it says %q", s.Warnings)
	})
	l.API.WaitEvent("east", "PoliciesStale")
	lab.Must(t, l.API.PodObject("default/late", "east", app("db")))
	late := east.Sandbox("late")
	mustHaveCode(t, late.Add(), 11)
	mustKeepFlows()

	t.Log("the next agent starts without the list")
	east.Agent.Stop(syscall.SIGKILL)
	east.StartAgent()
	east.WaitStatus("is unready for that reason", func(s api.Status) error {
		return lab.Expect(!s.Ready && aboutClusterPolicies.MatchString(s.Reason), "it says %q", s.Reason)
	})
	web.MustNotReach(to(db, 0))
	mustKeepFlows()

	mend()
	waitNoWarning(east)
	lab.Must(t, late.Add())
	late.Serve()
	web.MustNotReach(to(late, 0))
}

func TestForbiddenListOfClusterPoliciesIsNotTakenForAnEmptyOne(t *testing.T) {
	l, gate, web, db := startUnderCloseDB(t, (*lab.API).InstallClusterPolicyCRD)
	defer intrude(t, web.Host, to(db, 0))()
	l.API.SetRole(lab.GrantServices, lab.GrantCRD)
	l.API.WaitListForbidden(lab.ClusterPoliciesPath)
	gate.Mend() // which ends the open watches
	outlastUnreadablePolicies(t, l, web, db, func() { l.API.AllowServices(true) })

	t.Log("a role that may not even see the CRD")
	l.API.SetRole(lab.GrantServices)
	l.API.WaitListForbidden(lab.ClusterPoliciesPath)
	east := l.Nodes[0]
	east.Agent.Stop(syscall.SIGKILL)
	east.StartAgent()
	east.WaitUnready("forbidden")
	web.MustNotReach(to(db, 0))

	t.Log("without Services, the agent cannot tell where a call leads, so egress rules fail closed")
	east.Agent.Stop(syscall.SIGKILL)
	l.API.SetRole(lab.GrantClusterPolicies, lab.GrantCRD)
	l.API.WaitListForbidden(lab.ServicesPath)
	l.API.ClusterPolicy("out", `{tier: Admin, priority: 1, subject: {pods: {podSelector: {matchLabels: {app: web}}}},
  egress: [{action: Deny, to: [{networks: [203.0.113.0/24]}]}]}`)
	east.StartAgent()
	east.WaitWarning("ClusterNetworkPolicy out")
	outside := lab.Echo(l.Underlay.Addresses[0])
	expect(t, "its subject is closed", denied(web.Host, outside), allowed(db.Host, outside))
}

func TestFailingListOfClusterPoliciesIsNotTakenForAnEmptyOne(t *testing.T) {
	l, gate, web, db := startUnderCloseDB(t, (*lab.API).InstallConvertingClusterPolicyCRD)
	defer intrude(t, web.Host, to(db, 0))()
	l.API.BreakConversion()
	gate.Mend() // which ends the open watches
	outlastUnreadablePolicies(t, l, web, db, l.API.MendConversion)
}
