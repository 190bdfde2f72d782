package netpol

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
	"github.com/plait-net/plait/pkg/internal/pods"
	"github.com/plait-net/plait/pkg/internal/policy"
)

func (r rig) audit(namespaces ...string) {
	r.Do(r.others, func(in *engine.Inputs, _ *engine.Wants) {
		in.Settings.AuditNamespaces = namespaces
		in.SettingsVersion++
	})
}

// mustJudge checks the kind of the flow that isolates a pod.
func (r rig) mustJudge(want flows.Kind, d flows.Direction, pod pods.Pod) {
	r.t.Helper()
	flow := r.Switch.Model().Flows[flows.Policies{}.IsolationFlow(d, pod.Addresses[0]).Key()]
	if flows.KindOf(flow.Cookie) != want {
		r.t.Errorf("%s is isolated by %q, which should be of the kind %d", pod, flow, want)
	}
}

func TestOnlyPodsOfAuditedNamespacesAreAuditedAndTheyWaitForNothing(t *testing.T) {
	runLoaded(t, func(r rig) {
		r.audit("shop")
		r.policy("shop", fromPods)
		r.policy("bank", fromPods)
		shop, bank := r.addPod("shop", 2), r.addPod("bank", 3)
		r.mustJudge(flows.KindAudit, flows.Ingress, shop)
		r.mustJudge(flows.KindDrop, flows.Ingress, bank)
		r.mustStart(true, shop)
		r.mustStart(false, bank)
		for namespace, want := range map[string]bool{"shop": true, "bank": false} {
			ctx, cancel := context.WithTimeout(r.t.Context(), time.Second)
			err := r.netpol.Admit(ctx, api.AddRequest{Namespace: namespace, Name: "unheard-of"})
			cancel()
			if (err == nil) != want {
				r.t.Errorf("a pod of %s without labels should be admitted: %t; the answer is %v", namespace, want, err)
			}
		}

		r.audit("bank")
		r.mustJudge(flows.KindDrop, flows.Ingress, shop)
		r.mustJudge(flows.KindAudit, flows.Ingress, bank)
		if status := r.State().Status(); fmt.Sprint(status.AuditAll, status.AuditNamespaces) != "false [bank]" {
			r.t.Errorf("the status is %+v", status)
		}
	})
}

func TestEnforcedPodThatInheritsAnAuditedAddressStartsOnlyWhenTheHostEnforcesIt(t *testing.T) {
	const denyEgress = `{podSelector: {}, policyTypes: [Egress]}`
	runLoaded(t, func(r rig) {
		r.setServiceMode(api.ServicesLeft)
		r.audit("shop")
		r.policy("shop", denyEgress)
		r.policy("bank", denyEgress)
		heir := r.addPod("shop", 2)
		heir.Name = "bank/pod"
		r.api.store.OwnPods().Put(&policy.Pod{Namespace: "bank", Name: heir.Name, Labels: policy.MakeLabels(nil)})
		synctest.Wait()

		r.table.broken.Store(true)
		r.Do(r.others, func(in *engine.Inputs, _ *engine.Wants) {
			in.Pods = []pods.Pod{heir}
			in.PodsVersion++
		})
		r.mustJudge(flows.KindDrop, flows.Egress, heir)
		r.mustStart(false, heir)
		r.table.broken.Store(false)
		r.after(time.Minute)
		r.mustStart(true, heir)
		if r.table.held.Load().Audits(heir.Addresses[0]) {
			r.t.Error("the host still audits the address")
		}
	})
}

// The host reads its rules from the store, which may be ahead of the scope that it was given.
func TestHostWithNewRulesAndAnOldAuditScopeIsBehind(t *testing.T) {
	needed := hostVersion{judges: true, version: 2, audit: auditScope{version: 2}}
	written := hostVersion{judges: true, version: 3, audit: auditScope{version: 1}}
	if written.includes(needed) {
		t.Error("a pod would start while its address is still audited")
	}
}

func TestAuditScopeIsFollowedBeforeThePoliciesAreKnown(t *testing.T) {
	// The bridge remembers only the first pod. Of the second, the switch has an auditing flow.
	found := flows.Policies{Audit: true}.IsolationFlow(flows.Ingress, netip.MustParseAddr("10.244.1.3"))
	prepare := func(m *enginetest.Model) {
		m.Flows[found.Key()] = found
		m.Config.Labels = map[string]string{labelIngress: "10.244.1.2"}
	}
	run(t, prepare, func(r rig) {
		r.api.store.OwnPods().Replace(nil)
		r.audit("shop")
		local := []pods.Pod{r.addPod("shop", 2), r.addPod("bank", 3)}
		r.mustJudge(flows.KindAudit, flows.Ingress, local[0])
		r.mustJudge(flows.KindDrop, flows.Ingress, local[1])

		r.Do(r.others, func(in *engine.Inputs, _ *engine.Wants) {
			in.Pods = slices.Clone(local)
			in.Pods[0].Name = ""
			in.PodsVersion++
		})
		r.mustJudge(flows.KindDrop, flows.Ingress, local[0])
	})
}
