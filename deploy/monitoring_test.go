package deploy

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

func promtool(t *testing.T, args ...string) {
	t.Helper()
	if out, err := exec.Command(tool("promtool"), args...).CombinedOutput(); err != nil {
		t.Errorf("promtool %s: %v (\"make tools\" installs it)\n%s", args, err, out)
	}
}

func read[T any](t *testing.T, path string) (document T) {
	t.Helper()
	data, err := os.ReadFile(path)
	if err == nil {
		err = yaml.Unmarshal(data, &document)
	}
	if err != nil {
		t.Fatal(err)
	}
	return document
}

// write returns the path of a new file with a document in it.
func write(t *testing.T, document any) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "document.json")
	data, err := json.Marshal(document)
	if err == nil {
		err = os.WriteFile(path, data, 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
	return path
}

type object = map[string]any

const alertTests = "testdata/alerts_test.yaml"

func TestAlertsFireWhenTheyShould(t *testing.T) {
	promtool(t, "check", "rules", "monitoring/alerts.yaml")
	promtool(t, "test", "rules", alertTests)
}

func TestEachAlertIsTestedBothFiringAndSilent(t *testing.T) {
	type tests struct {
		Tests []struct {
			Cases []struct {
				Alert    string   `json:"alertname"`
				Expected []object `json:"exp_alerts"`
			} `json:"alert_rule_test"`
		}
	}
	fires, silent := map[string]bool{}, map[string]bool{}
	for _, test := range read[tests](t, alertTests).Tests {
		for _, c := range test.Cases {
			fires[c.Alert] = fires[c.Alert] || len(c.Expected) > 0
			silent[c.Alert] = silent[c.Alert] || len(c.Expected) == 0
		}
	}
	type rules struct {
		Groups []struct{ Rules []struct{ Alert string } }
	}
	docs, err := os.ReadFile("../docs/monitoring.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, rule := range read[rules](t, "monitoring/alerts.yaml").Groups[0].Rules {
		documented := strings.Contains(string(docs), "`"+rule.Alert+"`")
		if !fires[rule.Alert] || !silent[rule.Alert] || !documented {
			t.Errorf("%s: seen to fire: %t; seen silent: %t; in the docs: %t",
				rule.Alert, fires[rule.Alert], silent[rule.Alert], documented)
		}
	}
}

// panelQueries returns the query of each panel by title, as Grafana sends it for all instances.
func panelQueries(t *testing.T) map[string]string {
	type dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}
	variables := strings.NewReplacer("$instance", ".*", "$__rate_interval", "5m")
	queries := map[string]string{}
	for _, panel := range read[dashboard](t, "monitoring/dashboard.json").Panels {
		queries[panel.Title] = variables.Replace(panel.Targets[0].Expr)
	}
	return queries
}

func TestDashboardsQueriesAreValid(t *testing.T) {
	var rules []object
	for title, query := range panelQueries(t) {
		rules = append(rules, object{"record": "panel", "expr": query, "labels": object{"title": title}})
	}
	promtool(t, "check", "rules", write(t, object{"groups": []object{{"name": "panels", "rules": rules}}}))
}

func TestDashboardCountsDeadAgents(t *testing.T) {
	// The agents die one after another, a minute apart. The first one's target vanishes too.
	var series []object
	for instance, values := range map[string]struct{ up, ready, nodes string }{
		"east":  {"1 stale", "1 stale", "3 stale"},
		"west":  {"1 1 0 0", "1 1 stale", "3 3 stale"},
		"north": {"1 1 1 0", "1 1 1 stale", "3 3 3 stale"},
	} {
		labels := `{job="plait", instance="` + instance + `"}`
		series = append(series,
			object{"series": "up" + labels, "values": values.up},
			object{"series": "plait_ready" + labels, "values": values.ready},
			object{"series": "plait_nodes" + labels, "values": values.nodes})
	}
	// Once no agent is left to count the nodes, only targets can be counted.
	query := panelQueries(t)["Agents dead"]
	var cases []object
	for at, dead := range map[string]int{"0m": 0, "1m": 1, "2m": 2, "3m": 2} {
		cases = append(cases, object{"expr": query, "eval_time": at, "exp_samples": []object{{"labels": "{}", "value": dead}}})
	}
	test := object{"interval": "1m", "input_series": series, "promql_expr_test": cases}
	promtool(t, "test", "rules", write(t, object{"tests": []object{test}}))
}
