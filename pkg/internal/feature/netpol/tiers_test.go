package netpol

import (
	"testing"
	"testing/synctest"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// clusterPolicy makes one of the Admin tier for all pods, with the given egress rules.
func (r rig) clusterPolicy(rules string) {
	spec := "{tier: Admin, priority: 1, subject: {namespaces: {}}, egress: [" + rules + "]}"
	encoded, err := yaml.YAMLToJSON([]byte(spec))
	if err != nil {
		r.t.Fatal(err)
	}
	r.api.store.ClusterPolicies().Put(policy.DecodeCluster("p", encoded))
	synctest.Wait()
}

// runServed is runLoaded on a node that translates Services.
func runServed(t *testing.T, test func(rig)) {
	runLoaded(t, func(r rig) {
		r.setServiceMode(api.ServicesForPods)
		test(r)
	})
}

func (r rig) knowNodes() {
	r.Do(r.others, func(in *engine.Inputs, _ *engine.Wants) {
		in.Cluster = cluster.NewView("self", func() {})
		in.ClusterVersion = 1
	})
}

const (
	denyRange  = `{action: Deny, to: [{networks: [192.0.2.0/24]}]}`
	acceptPods = `{action: Accept, to: [{namespaces: {}}]}, {action: Deny, to: [{networks: [198.51.100.0/24]}]}`
	// denyEverything is in the flow of a first rule that fails closed.
	denyEverything = "table=52,priority=50000,ip actions=conjunction"
)

func TestClusterPoliciesStayAsTheyAreUntilTheirPeersAreKnown(t *testing.T) {
	runServed(t, func(r rig) {
		r.addPod("running", 2)
		r.clusterPolicy(denyRange)
		r.clusterPolicy(acceptPods)
		late := r.addPod("late", 3)
		mustWait := func() {
			r.t.Helper()
			r.mustHave(true, "ip_dst=192.0.2.0/24")
			r.mustHave(false, "ip_dst=198.51.100.0/24")
			r.mustStart(false, late)
		}
		mustWait()
		r.api.allPods.Replace([]*policy.Pod{remote})
		synctest.Wait()
		mustWait() // for the other nodes' subnets

		r.knowNodes()
		r.mustHave(false, "ip_dst=192.0.2.0/24")
		r.mustHave(true, "ip_dst=198.51.100.0/24")
		r.mustHave(true, "table=51,priority=332,ip,ip_dst=10.244.2.2 ")
		r.mustStart(true, late)
	})
}

func TestClusterPolicyWhoseListNeverComesFailsClosed(t *testing.T) {
	runServed(t, func(r rig) {
		r.addPod("running", 2)
		r.clusterPolicy(`{action: Deny, to: [{nodes: {}}]}`)
		r.after(waitTime - time.Second)
		r.mustHave(false, "table=52")
		r.after(2 * time.Second)
		r.mustWarn("ClusterNetworkPolicy p is refused")
		r.mustHave(true, denyEverything)
		r.mustStart(false, r.addPod("late", 3))
	})
}

func TestEgressRulesFailClosedWhereServicesCannotBeRead(t *testing.T) {
	runServed(t, func(r rig) {
		r.addPod("shop", 2)
		r.clusterPolicy(denyRange)
		r.setServiceMode(api.ServicesLeft)
		r.mustWarn("egress rule 1 denies everything: this agent may not read Services")
		r.mustHave(true, denyEverything)
	})
}

func TestClusterPoliciesLeaveNothingOnceTheyAreOff(t *testing.T) {
	runServed(t, func(r rig) {
		r.knowNodes()
		r.addPod("shop", 2)
		r.clusterPolicy(acceptPods)
		r.api.allPods.Replace([]*policy.Pod{remote})
		synctest.Wait()
		r.mustHave(true, "cookie=0x700b")
		r.Do(r.others, func(in *engine.Inputs, _ *engine.Wants) {
			in.Settings.NetworkPolicy = config.PolicyOff
			in.SettingsVersion++
		})
		r.mustHave(false, "cookie=0x700b")
		r.mustHave(false, "table=50,")
	})
}

func TestTenantThatFillsATableDoesNotKeepOutAClusterPolicy(t *testing.T) {
	runServed(t, func(r rig) {
		r.addPod("hog", 2)
		r.policy("hog", `{podSelector: {}, egress: [{ports: [{port: 1001, endPort: 65534}]}]}`)
		r.Change(func(m *enginetest.Model) {
			for _, flow := range m.Flows {
				if flows.OfPolicies(flow) && directionOf(flow) == flows.Egress {
					m.TableRoom++
				}
			}
		})
		r.clusterPolicy(denyRange)
		r.mustWarn("NetworkPolicy hog/p is refused")
		r.mustHave(true, "table=50,priority=510,ip,ip_src=10.244.1.2,")
		r.mustHave(true, "table=50,priority=550,")
	})
}

// Until the switch translates Services, one would be a way around a Deny.
func TestEgressRulesWaitForTheServices(t *testing.T) {
	runLoaded(t, func(r rig) {
		r.clusterPolicy(denyRange)
		pod := r.addPod("shop", 2)
		r.mustStart(false, pod)
		r.mustHave(false, "table=52")

		r.after(waitTime + time.Second)
		r.mustWarn("egress rule 1 denies everything: the Services have not arrived")
		r.mustStart(false, pod)

		r.setServiceMode(api.ServicesForPods)
		r.mustHave(true, "ip_dst=192.0.2.0/24")
		r.mustHave(false, denyEverything)
		r.mustStart(true, pod)
	})
}

func TestUpgradeFromTheFirstReleaseDeniesNothingTooSoon(t *testing.T) {
	prepare := func(m *enginetest.Model) {
		pass := flows.HostJudgesFlows()[0]
		m.Flows[pass.Key()] = pass
		m.Config.Labels = map[string]string{deniedLabels[flows.Egress]: "10.244.1.2"} // from before a rollback
	}
	run(t, prepare, func(r rig) {
		r.api.store.Namespaces().Replace(nil)
		r.api.store.OwnPods().Replace(nil)
		pod := r.addPod("shop", 2)
		r.clusterPolicy(denyRange)
		r.api.store.Policies().Replace(nil)
		r.after(2 * waitTime)
		r.mustHave(false, flows.ShutGateFlow(flows.Egress, pod.Addresses[0]).String())
		r.mustHave(false, "table=52")

		r.setServiceMode(api.ServicesForPods)
		r.mustHave(true, "ip_dst=192.0.2.0/24")
	})
}
