// Package deploy holds the chart and the manifests that are rendered from it.
package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

// tool returns the path of a program that "make tools" installs.
func tool(name string) string {
	if path, err := exec.LookPath(name); err == nil {
		return path
	}
	cache, _ := os.UserCacheDir()
	return filepath.Join(cache, "plait", "bin", name)
}

func renderCommand(args ...string) *exec.Cmd {
	cmd := exec.Command("./render.sh", args...)
	cmd.Env = append(os.Environ(), "PATH="+os.Getenv("PATH")+":"+filepath.Dir(tool("helm")))
	return cmd
}

func render(t *testing.T, args ...string) string {
	t.Helper()
	cmd := renderCommand(args...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v (\"make tools\" installs Helm)\n%s", cmd, err, &stderr)
	}
	for document := range strings.SplitSeq(string(out), "\n---\n") {
		if _, err := yaml.YAMLToJSONStrict([]byte(document)); err != nil {
			t.Fatalf("%v in:\n%s", err, document)
		}
	}
	return string(out)
}

func TestManifestsAgreeWithTheChart(t *testing.T) {
	for _, name := range []string{"plait.yaml", "uninstall.yaml"} {
		stored, err := os.ReadFile(name)
		if diff := cmp.Diff(render(t, name), string(stored)); err != nil || diff != "" {
			t.Errorf("%s is out of date; run make manifests: %v\n%s", name, err, diff)
		}
	}
}

func TestEachValueTakesEffect(t *testing.T) {
	plain := render(t, "plait.yaml")
	for values, text := range map[string]string{
		"ovs.enabled=false":                "name: plait-ovs",
		"ovs.runDir=/var/run/ovs":          `"/var/run/ovs"`,
		"cni.binDir=/var/lib/rancher/bin":  `"/var/lib/rancher/bin"`,
		"cni.confDir=/var/lib/rancher/net": `"/var/lib/rancher/net"`,
		"apiServer=https://192.0.2.1:6443": "--api-server=https://192.0.2.1:6443",
		"health.host=0.0.0.0":              "{port: 9795, path: /readyz}",
		"health.host=::1,health.port=99":   "--health-address=[::1]:99",
		"hostDropIns=false":                "/etc/NetworkManager",
		"admissionPolicy=false":            "ValidatingAdmissionPolicy",
		"settings.auditNamespaces={shop}":  "    auditNamespaces:\n    - shop",
		"settings.tunnel=gre":              "    tunnel: gre",
		"agent.updateOnDelete=true":        "RollingUpdate",
		"agent.minReadySeconds=5":          "minReadySeconds: 5",
		"image.tag=7":                      `"plait:7"`,
	} {
		if strings.Contains(render(t, "plait.yaml", "--set", values), text) == strings.Contains(plain, text) {
			t.Errorf("%s makes no difference to %q", values, text)
		}
	}
}

func TestReplaceKubeProxyIsASettingBesideTheOthers(t *testing.T) {
	const needed = "apiServer=https://192.0.2.1:6443,settings.tunnel=gre"
	without := render(t, "plait.yaml", "--set", needed)
	// Nothing else differs, so no pod restarts.
	want := strings.Replace(without, "    tunnel: gre", "    replaceKubeProxy: true\n    tunnel: gre", 1)
	for _, values := range []string{
		"replaceKubeProxy=true",
		"settings.replaceKubeProxy=true",
		"replaceKubeProxy=true,settings.replaceKubeProxy=true",
	} {
		if diff := cmp.Diff(want, render(t, "plait.yaml", "--set", needed, "--set", values)); diff != "" {
			t.Errorf("with %s:\n%s", values, diff)
		}
	}
}

func TestReplaceKubeProxyIsRefusedWhereItCannotWork(t *testing.T) {
	for _, c := range []struct{ values, message string }{
		{"replaceKubeProxy=true", "needs apiServer"},
		{"settings.replaceKubeProxy=true", "needs apiServer"},
		{"settings.profiles[0].replaceKubeProxy=true", "needs apiServer"},
		{"replaceKubeProxy=true,settings.replaceKubeProxy=false,apiServer=https://192.0.2.1:6443", "remove the latter"},
	} {
		out, err := renderCommand("plait.yaml", "--set", c.values).CombinedOutput()
		if err == nil || !strings.Contains(string(out), c.message) {
			t.Errorf("%s gives %v: %.300s", c.values, err, out)
		}
	}
}

// podSpecs returns the pod of each DaemonSet in the manifests.
func podSpecs(t *testing.T, flags ...string) []corev1.PodSpec {
	t.Helper()
	var specs []corev1.PodSpec
	for _, name := range []string{"plait.yaml", "uninstall.yaml"} {
		for document := range strings.SplitSeq(render(t, append([]string{name}, flags...)...), "\n---\n") {
			if !strings.Contains(document, "\nkind: DaemonSet\n") {
				continue
			}
			var daemonSet struct {
				Spec struct{ Template corev1.PodTemplateSpec }
			}
			if err := yaml.Unmarshal([]byte(document), &daemonSet); err != nil {
				t.Fatal(err)
			}
			specs = append(specs, daemonSet.Spec.Template.Spec)
		}
	}
	if len(specs) != 3 {
		t.Fatalf("found %d DaemonSets, and not those of the agent, OVS and uninstall", len(specs))
	}
	return specs
}

func TestNodeSelectorNarrowsEachDaemonSet(t *testing.T) {
	// Helm reads true as a boolean, which a label may not be. null takes back an earlier value.
	want := map[string]string{"kubernetes.io/os": "linux", "network": "plait", "moved": "true"}
	for _, pod := range podSpecs(t, "--set", "nodeSelector.network=plait,nodeSelector.moved=true,nodeSelector.old=null") {
		if diff := cmp.Diff(want, pod.NodeSelector); diff != "" {
			t.Errorf("the pod of %v:\n%s", pod.Containers[0].Command, diff)
		}
	}
	if out := render(t, "plait.yaml", "--set", "nodeSelector.moved=true"); !strings.Contains(out, `moved: "true"`) {
		t.Error("the label's value is not a string")
	}
}

func TestPodsMayUseHostPathsWhereSELinuxEnforces(t *testing.T) {
	want := &corev1.SELinuxOptions{Type: "spc_t"}
	for _, pod := range podSpecs(t) {
		if pod.SecurityContext == nil || !cmp.Equal(pod.SecurityContext.SELinuxOptions, want) {
			t.Errorf("the pod of %v does not run as spc_t", pod.Containers[0].Command)
		}
	}
}

// Talos refuses a pod that asks for SYS_MODULE.
func TestNoPodAsksToLoadModules(t *testing.T) {
	for _, pod := range podSpecs(t) {
		for _, container := range pod.Containers {
			if slices.Contains(container.SecurityContext.Capabilities.Add, "SYS_MODULE") {
				t.Errorf("%v asks for SYS_MODULE", container.Command)
			}
		}
		for _, volume := range pod.Volumes {
			if volume.HostPath != nil && strings.HasSuffix(volume.HostPath.Path, "/lib/modules") {
				t.Errorf("the pod of %v mounts the kernel's modules", pod.Containers[0].Command)
			}
		}
	}
}
