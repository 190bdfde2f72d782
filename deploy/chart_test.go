package deploy

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

// everything turns on each object of the chart.
const everything = `
health: {host: 0.0.0.0}
hooks: {inTemplate: true}
monitoring: {podMonitor: {enabled: true}, prometheusRule: {enabled: true}, dashboard: {enabled: true}}
`

// helm returns what Helm prints, or its error. Each of the values is a file's text.
func helm(t *testing.T, args []string, values ...string) (out, refusal string) {
	t.Helper()
	for _, text := range values {
		path := filepath.Join(t.TempDir(), "values.yaml")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		args = append(args, "--values", path)
	}
	var stderr bytes.Buffer
	cmd := exec.Command(tool("helm"), args...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		return "", err.Error() + ": " + stderr.String()
	}
	return string(stdout), ""
}

func templateArgs(chart string) []string {
	return []string{"template", "plait", chart, "--namespace", "network", "--kube-version", "1.34.0"}
}

// manifest has the fields of any kind of object that the tests look at.
type manifest struct {
	Kind     string
	Metadata metav1.ObjectMeta
	Data     map[string]string
	text     []byte
}

// manifests holds objects by names such as DaemonSet/plait.
type manifests map[string]manifest

func template(t *testing.T, chart string, values ...string) manifests {
	t.Helper()
	out, refusal := helm(t, templateArgs(chart), values...)
	if refusal != "" {
		t.Fatalf("with %s: %s", values, refusal)
	}
	all := manifests{}
	for document := range strings.SplitSeq(out, "\n---\n") {
		text, err := yaml.YAMLToJSONStrict([]byte(document))
		m := manifest{text: text}
		if err == nil {
			err = yaml.Unmarshal(text, &m)
		}
		if err != nil {
			t.Fatalf("%v in:\n%s", err, document)
		}
		all[m.Kind+"/"+m.Metadata.Name] = m
	}
	return all
}

func decode[T any](t *testing.T, m manifest) (object T) {
	t.Helper()
	if err := yaml.Unmarshal(m.text, &object); err != nil || m.Kind == "" {
		t.Fatalf("the object is missing or wrong: %v\n%s", err, m.text)
	}
	return object
}

// pods returns each pod, whether it stands alone or is a template.
func (all manifests) pods(t *testing.T) map[string]corev1.PodTemplateSpec {
	t.Helper()
	pods := map[string]corev1.PodTemplateSpec{}
	for name, m := range all {
		switch m.Kind {
		case "Pod":
			pods[name] = decode[corev1.PodTemplateSpec](t, m)
		case "DaemonSet", "Job":
			pods[name] = decode[appsv1.DaemonSet](t, m).Spec.Template
		}
	}
	return pods
}

func mustRefuse(t *testing.T, values, message string) {
	t.Helper()
	if _, refusal := helm(t, templateArgs("chart"), values); !strings.Contains(refusal, message) {
		t.Errorf("%s gives %q, which lacks %q", values, refusal, message)
	}
}

// misspell adds a key to each mapping in a value, unless its keys are the user's own. It returns those keys.
func misspell(value any, path string) (added []string) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			added = append(added, misspell(item, path)...)
		}
	case object:
		if regexp.MustCompile(`([lL]abels|[aA]nnotations|nodeSelector)_$`).MatchString(path) {
			return nil
		}
		for key, child := range value {
			added = append(added, misspell(child, path+key+"_")...)
		}
		value[path+"typo"] = "1"
		added = append(added, path+"typo")
	}
	return added
}

func TestAMisspeltKeyIsRefusedAtAnyDepth(t *testing.T) {
	t.Parallel()
	values := read[object](t, "chart/values.yaml")
	values["settings"] = object{"profiles": []any{object{"name": "edge", "nodeSelector": object{"site": "edge"}}}}
	values["image"].(object)["pullSecrets"] = []any{object{"name": "registry"}}
	values["agent"].(object)["updateStrategy"] = object{"rollingUpdate": object{}}
	typos := misspell(values, "_")
	_, refusal := helm(t, append(templateArgs("chart"), "--values", write(t, values)))
	for _, typo := range typos {
		if !regexp.MustCompile(`\b` + typo).MatchString(refusal) {
			t.Errorf("%s is not refused", typo)
		}
	}
	if !slices.Contains(typos, "_settings_profiles_typo") || !slices.Contains(typos, "_ovs_resources_requests_typo") {
		t.Errorf("only these were tried: %v", typos)
	}
}

func TestValuesThatCannotWorkAreRefused(t *testing.T) {
	t.Parallel()
	for values, message := range map[string]string{
		"settings: {tunnel: vxlna}":                                            "tunnel",
		"settings: {masquerade: flase}":                                        "masquerade",
		"settings: {profiles: [{name: a, nodeSelector: {a: b}, tunnel: gre}]}": "tunnel",
		"settings: {profiles: [{name: edge, mtu: 1400}]}":                      "and a nodeSelector",
		"hostDropIns: flase":                                                   "hostDropIns",
		"agent: {updateStrategy: {rollingUpdate: {maxSurge: 1}}}":              "maxSurge",
		"podLabels: {app.kubernetes.io/component: mine}":                       "finds its pods by it",
		"monitoring: {podMonitor: {enabled: true}}":                            "needs health.host=0.0.0.0",
		"settings: {allocateSubnets: true}":                                    "needs settings.clusterCIDR",
	} {
		mustRefuse(t, values, message)
	}
}

// chartWith returns a copy of the chart that has other defaults, as "helm upgrade --reuse-values" gives it.
func chartWith(t *testing.T, defaults string) string {
	t.Helper()
	chart := filepath.Join(t.TempDir(), "chart")
	if out, err := exec.Command("cp", "-RL", "chart", chart).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	if err := os.WriteFile(filepath.Join(chart, "values.yaml"), []byte(defaults), 0o600); err != nil {
		t.Fatal(err)
	}
	return chart
}

// firstDefaults are all values of the first release's chart.
const firstDefaults = `
image: {repository: plait, tag: dev, pullPolicy: IfNotPresent, pullSecrets: []}
settings: {}
apiServer: ""
cni: {confDir: /etc/cni/net.d, binDir: /opt/cni/bin}
health: {host: 127.0.0.1, port: 9795}
hostDropIns: true
admissionPolicy: true
agent: {maxUnavailable: 10%, resources: {requests: {cpu: 20m, memory: 64Mi}}}
ovs: {enabled: true, runDir: /run/openvswitch, resources: {requests: {cpu: 50m, memory: 96Mi}}}
uninstall: false
`

func TestNewValuesHaveTheirDefaultsWhenOldOnesAreReused(t *testing.T) {
	t.Parallel()
	reused := chartWith(t, firstDefaults)
	for _, values := range []string{"", everything} {
		want, _ := helm(t, templateArgs("chart"), firstDefaults, values)
		have, refusal := helm(t, templateArgs(reused), values)
		if diff := cmp.Diff(want, have); diff != "" || refusal != "" {
			t.Errorf("with %q: %s\n%s", values, refusal, diff)
		}
	}
}

func TestLooseValuesOfTheFirstReleaseStillPass(t *testing.T) {
	t.Parallel()
	const loose = `
image: {tag: 7, pullPolicy: null, pullSecrets: null}
health: {port: "9000"}
hostDropIns: 0
admissionPolicy: "true"
agent: {maxUnavailable: 2, resources: {limits: {cpu: 1, example.com/card: 1}}}
ovs: {resources: null}
settings:
  tunnel: GRE
  mtu: "1400"
  masquerade: "no"
  clusterCIDR: 10.244.0.0/16
  masqueradeExempt: [10.0.0.0/8]
  underlay: null
  logLevel: DEBUG
  confirm: tunnel=gre
  profiles: [{name: 1, nodeSelector: {edge: true}, mtu: 1300}]
`
	all := template(t, "chart", loose)
	agent := all["DaemonSet/plait"]
	for _, part := range []string{`"plait:7"`, `"port":9000`, `"maxUnavailable":2`, `"example.com/card":1`} {
		if !bytes.Contains(agent.text, []byte(part)) {
			t.Errorf("the agent lacks %s", part)
		}
	}
	if bytes.Contains(agent.text, []byte("NetworkManager")) || all["ValidatingAdmissionPolicy/plait"].Kind == "" {
		t.Error("a switch has changed its meaning")
	}
	want := decode[object](t, manifest{Kind: "values", text: []byte(loose)})["settings"].(object)
	have := decode[object](t, manifest{Kind: "settings", text: []byte(all["ConfigMap/plait"].Data["settings.yaml"])})
	delete(want, "underlay") // Helm 4 drops null, and Helm 3 passes it on
	delete(have, "underlay")
	if diff := cmp.Diff(want, have); diff != "" {
		t.Error(diff)
	}
}

func TestTheTagIsKeptAsWritten(t *testing.T) {
	t.Parallel()
	for tag, want := range map[string]string{"20260101": "plait:20260101", "1.5": "plait:1.5", "0": "plait:0"} {
		pod := template(t, "chart", "image: {tag: "+tag+"}").pods(t)["DaemonSet/plait"]
		if image := pod.Spec.Containers[0].Image; image != want {
			t.Errorf("the tag %s gives %s", tag, image)
		}
	}
}

func TestThePackageWorksAsASubchart(t *testing.T) {
	t.Parallel()
	parent := t.TempDir()
	const metadata = "{apiVersion: v2, name: parent, version: 1.0.0, " +
		"dependencies: [{name: plait, version: 1.2.3, condition: plait.enabled}]}"
	if err := os.WriteFile(filepath.Join(parent, "Chart.yaml"), []byte(metadata), 0o600); err != nil {
		t.Fatal(err)
	}
	args := []string{"package", "chart", "--version=1.2.3", "--app-version=1.2.3", "-d", filepath.Join(parent, "charts")}
	if _, refusal := helm(t, args); refusal != "" {
		t.Fatal(refusal)
	}
	all := template(t, parent, "{global: {site: east}, plait: {enabled: true, monitoring: {prometheusRule: {enabled: true}}}}")
	if image := all.pods(t)["DaemonSet/plait"].Spec.Containers[0].Image; image != "plait:1.2.3" {
		t.Errorf("the image is %s", image)
	}
	if !bytes.Contains(all["PrometheusRule/plait"].text, []byte("PlaitNotReady")) {
		t.Error("the package lacks the alerts")
	}
}

func TestCommonValuesReachEveryObjectAndPod(t *testing.T) {
	t.Parallel()
	all := template(t, "chart", everything, `
image: {repository: registry.example/plait, pullSecrets: [{name: registry}]}
labels: {team: 1}
podLabels: {cost: true}
podAnnotations: {example.com/note: "a: b\nc"}
tolerations: [{key: dedicated, operator: Exists}]
agent: {resources: {limits: {memory: 1Gi}}}
ovs: {resources: {limits: {memory: 1Gi}}}
hooks: {resources: {limits: {memory: 1Gi}}}
`)
	for name, m := range all {
		if m.Metadata.Labels["team"] != "1" {
			t.Errorf("%s has the labels %v", name, m.Metadata.Labels)
		}
	}
	pods := all.pods(t)
	if len(pods) != 6 {
		t.Fatalf("found %d pods, and not the agent, OVS, and two for each hook", len(pods))
	}
	for name, pod := range pods {
		if pod.Labels["cost"] != "true" || pod.Annotations["example.com/note"] != "a: b\nc" {
			t.Errorf("the pod of %s has %v and %v", name, pod.Labels, pod.Annotations)
		}
		if !slices.Equal(pod.Spec.ImagePullSecrets, []corev1.LocalObjectReference{{Name: "registry"}}) {
			t.Errorf("the pod of %s has the pull secrets %v", name, pod.Spec.ImagePullSecrets)
		}
		for _, key := range []string{"dedicated", corev1.TaintNodeNotReady} {
			if !slices.Contains(pod.Spec.Tolerations, corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists}) {
				t.Errorf("the pod of %s does not tolerate %s", name, key)
			}
		}
		for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			if c.Image != "registry.example/plait:dev" || c.Resources.Limits.Memory().String() != "1Gi" {
				t.Errorf("container %s of %s has %s and %v", c.Name, name, c.Image, c.Resources)
			}
		}
	}
	for name, component := range map[string]string{"DaemonSet/plait": "agent", "DaemonSet/plait-ovs": "ovs"} {
		want := map[string]string{"app.kubernetes.io/name": "plait", "app.kubernetes.io/component": component}
		if diff := cmp.Diff(want, decode[appsv1.DaemonSet](t, all[name]).Spec.Selector.MatchLabels); diff != "" {
			t.Errorf("an upgrade cannot change the selector of %s:\n%s", name, diff)
		}
	}
}

func TestUpdateStrategies(t *testing.T) {
	t.Parallel()
	const three = "updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 3}}"
	for _, c := range []struct{ values, agent, ovs string }{
		{"{agent: {" + three + "}, ovs: {" + three + "}}", "RollingUpdate 3", "RollingUpdate 3"},
		{"agent: {updateStrategy: {type: OnDelete}}", "OnDelete", "OnDelete"},
		{"agent: {updateOnDelete: true, " + three + "}", "OnDelete", "OnDelete"},
		{"{uninstall: true, agent: {updateStrategy: {type: OnDelete}}}", "RollingUpdate 100%", "OnDelete"},
		{"{uninstall: true, agent: {" + three + "}}", "RollingUpdate 100%", "OnDelete"},
	} {
		all := template(t, "chart", c.values)
		for name, want := range map[string]string{"DaemonSet/plait": c.agent, "DaemonSet/plait-ovs": c.ovs} {
			strategy := decode[appsv1.DaemonSet](t, all[name]).Spec.UpdateStrategy
			have := string(strategy.Type)
			if strategy.RollingUpdate != nil {
				have += " " + strategy.RollingUpdate.MaxUnavailable.String()
			}
			if have != want {
				t.Errorf("with %s, %s has %s", c.values, name, have)
			}
		}
	}
}

// kubectl would take a hook for an object like any other, and so uninstall Plait.
func TestHelmTemplatePrintsOnlyTheHooksThatAreAskedFor(t *testing.T) {
	t.Parallel()
	for values, want := range map[string]string{
		"":                          "",
		"hooks: {inTemplate: true}": "pre-delete test",
		"hooks: {inTemplate: true, uninstall: false}": "test",
	} {
		var events []string
		for _, m := range template(t, "chart", values) {
			events = append(events, strings.Fields(m.Metadata.Annotations["helm.sh/hook"])...)
		}
		slices.Sort(events)
		if have := strings.Join(slices.Compact(events), " "); have != want {
			t.Errorf("%q gives hooks for %q", values, have)
		}
	}
	if strings.Contains(render(t, "plait.yaml", "--set", "hooks.inTemplate=true"), "helm.sh/hook") {
		t.Error("a manifest has hooks")
	}
}

func TestMonitoringObjectsHoldTheFilesAndFindTheAgents(t *testing.T) {
	t.Parallel()
	all := template(t, "chart", everything, "monitoring: {podMonitor: {namespace: metrics, labels: {release: stack}}}")
	rules := decode[object](t, all["PrometheusRule/plait"])["spec"]
	if diff := cmp.Diff(read[any](t, "monitoring/alerts.yaml"), rules); diff != "" {
		t.Errorf("the rules differ from their file:\n%s", diff)
	}
	dashboard := all["ConfigMap/plait-dashboard"]
	file, err := os.ReadFile("monitoring/dashboard.json")
	if err != nil || dashboard.Data["plait.json"] != string(file) || dashboard.Metadata.Labels["grafana_dashboard"] != "1" {
		t.Errorf("the dashboard differs from its file, or lacks its label: %v", err)
	}

	monitor := all["PodMonitor/plait"]
	if monitor.Metadata.Namespace != "metrics" || monitor.Metadata.Labels["release"] != "stack" {
		t.Errorf("the PodMonitor has %v", monitor.Metadata)
	}
	spec := decode[struct {
		Spec struct {
			JobLabel            string
			Selector            metav1.LabelSelector
			NamespaceSelector   struct{ MatchNames []string }
			PodMetricsEndpoints []struct{ Port string }
		}
	}](t, monitor).Spec
	agent := decode[appsv1.DaemonSet](t, all["DaemonSet/plait"])
	if !cmp.Equal(&spec.Selector, agent.Spec.Selector) || !slices.Equal(spec.NamespaceSelector.MatchNames, []string{"network"}) {
		t.Errorf("the PodMonitor does not select the agents: %+v", spec)
	}
	if job := agent.Spec.Template.Labels[spec.JobLabel]; job != "plait" {
		t.Errorf("the job is %q", job)
	}
	want := []corev1.ContainerPort{{Name: spec.PodMetricsEndpoints[0].Port, ContainerPort: 9795}}
	if ports := agent.Spec.Template.Spec.Containers[0].Ports; !slices.Equal(ports, want) {
		t.Errorf("the agent has the ports %v", ports)
	}
}
