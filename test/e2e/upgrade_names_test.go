//go:build upgrade

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// names is a set of things that a program could depend on.
type names map[string]bool

// addKeys adds the path and type of each value in a JSON or YAML document.
func (n names) addKeys(t *testing.T, source, text string) {
	t.Helper()
	var document any
	if err := yaml.Unmarshal([]byte(text), &document); err != nil || document == nil {
		t.Fatalf("%s is no document: %v\n%s", source, err, text)
	}
	var walk func(path string, value any)
	walk = func(path string, value any) {
		n[fmt.Sprintf("%s (%T)", path, value)] = true
		switch value := value.(type) {
		case map[string]any:
			for key, child := range value {
				walk(path+"."+key, child)
			}
		case []any:
			for _, child := range value {
				walk(path+"[]", child)
			}
		}
	}
	walk(source+": ", document)
}

// addMatches adds the first group of each match of a pattern, of which there must be one.
func (n names) addMatches(t *testing.T, source, text, pattern string) {
	t.Helper()
	matches := regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
	if len(matches) == 0 {
		t.Fatalf("%s has nothing like %s:\n%s", source, pattern, text)
	}
	for _, match := range matches {
		n[source+": "+match[1]] = true
	}
}

func (n names) mustHaveAllOf(t *testing.T, old names) {
	t.Helper()
	for _, name := range slices.Sorted(maps.Keys(old)) {
		if !n[name] {
			t.Errorf("this is gone: %s", name)
		}
	}
	t.Logf("%d names were compared", len(old))
}

// answers returns the names in all that a node's agent serves, directly and through one plaitctl.
func (s oldShop) answers(plaitctl string) names {
	t, n, found := s.t, s.east, names{}
	t.Helper()
	trace := "trace shop/web " + s.db.Addresses[0].String()
	for _, command := range []string{"status", "nodes", "pods", "flows", "doctor", trace} {
		found.addKeys(t, "plaitctl "+command, n.Run("KUBECONFIG=/dev/null %s %s -o json", plaitctl, command))
	}
	connection, err := json.Marshal(api.Connection{Protocol: "tcp", Source: s.web.Addresses[0], Destination: to(s.db, 0)})
	lab.Must(t, err)
	for route, options := range map[string]string{
		"/v1/status": "", "/v1/nodes": "", "/v1/pods": "", "/v1/pods/" + s.web.Link(): "", "/v1/flows": "", "/v1/policies": "",
		"/v1/egress-rule": "--data '" + string(connection) + "'", "/v1/pause?for=0s": "-X POST", "/healthz": "", "/readyz": "",
	} {
		found.addKeys(t, route, n.Run("curl -sSf %s --unix-socket %s 'http://plaitd%s'", options, api.DefaultSocket, route))
	}
	served := metrics(n)
	found.addMatches(t, "metric", served, `(?m)^# TYPE (plait_\w+ \w+)$`)
	found.addMatches(t, "drop reason", served, `(?m)^(plait_\w+\{reason="\w+"\})`)
	for _, line := range regexp.MustCompile(`(?m)^(plait_\w+)\{(.*)\}`).FindAllStringSubmatch(served, -1) {
		found.addMatches(t, "label of "+line[1], line[2], `(\w+)="`)
	}
	for key := range s.API.Node("east").Annotations {
		found["annotation: "+key] = true
	}
	return found
}

func TestUpgradeKeepsTheReleasesPluginCLIKeysAndMetricsWorking(t *testing.T) {
	forEachRelease(t, func(t *testing.T, r release) {
		s := openOldShop(t, r)
		old := s.answers(r.program("plaitctl"))
		s.switchAgent(s.east, "")
		// The release's doctor must not mind the flow that the switch learns for this.
		sticky := s.API.Service("sticky", "sessionAffinity: ClientIP")
		s.API.Endpoints("sticky", s.db.Endpoint())
		s.east.WaitEndpoints("sticky", s.db.Endpoint())
		s.web.Call(sticky[0])
		s.east.Run("%s flows --diff", r.program("plaitctl"))
		s.answers(r.program("plaitctl")).mustHaveAllOf(t, old)
		s.answers(lab.Program("plaitctl")).mustHaveAllOf(t, old)

		t.Log("the release's plugin talks to this agent")
		s.east.Run("cp %s %s/old-plait-cni", r.program("plait-cni"), lab.BinDir)
		pod := s.east.Sandbox("ops/late")
		pod.Conf = `{"cniVersion": "1.0.0", "name": "plait", "plugins": [{"type": "old-plait-cni"}]}`
		lab.Must(t, errors.Join(pod.Add(), pod.Check()))
		pod.MustReach(s.probe.Addresses...)
		lab.Must(t, pod.Del())
		lab.Eventually(t, "its lease is gone", func() error {
			return lab.Expect(!slices.Contains(s.east.Leases(), pod.Addresses[0].String()), "it is not")
		})
	})
}

// declared returns the flags, commands, JSON keys and chart values of a source tree and its programs.
func declared(t *testing.T, tree string, program func(string) string) names {
	t.Helper()
	found := names{}
	help := func(name string, args ...string) string {
		out, err := exec.Command(program(name), append(args, "--help")...).CombinedOutput()
		lab.Must(t, err)
		found.addMatches(t, fmt.Sprint("flag of ", name, args), string(out), `(?m)^ +((?:-\w, )?--[\w-]+)`)
		return string(out)
	}
	for _, name := range []string{"plaitd", "plaitctl"} {
		_, commands, _ := strings.Cut(help(name), "Available Commands:")
		commands, _, _ = strings.Cut(commands, "\n\n")
		for _, command := range regexp.MustCompile(`(?m)^  ([\w-]+)`).FindAllStringSubmatch(commands, -1) {
			help(name, command[1])
		}
	}
	// The source has the keys that only show in some states, too.
	sources, err := filepath.Glob(filepath.Join(tree, "pkg", "api", "*.go"))
	lab.Must(t, err)
	var code []byte
	for _, source := range sources {
		text, err := os.ReadFile(source)
		lab.Must(t, err)
		code = append(code, text...)
	}
	found.addMatches(t, "key in pkg/api", string(code), `json:"(\w+)`)
	values, err := os.ReadFile(filepath.Join(tree, "deploy", "chart", "values.yaml"))
	lab.Must(t, err)
	found.addKeys(t, "chart values", string(values))
	return found
}

func TestUpgradeKeepsTheReleasesFlagsAndChartValues(t *testing.T) {
	forEachRelease(t, func(t *testing.T, r release) {
		declared(t, "../..", lab.Program).mustHaveAllOf(t, declared(t, string(r), r.program))
	})
}
