package lab

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
)

// auditFlags make the API server log each request of the agents as it arrives, even one that it refuses.
func (a *API) auditFlags() []string {
	const policy = `
apiVersion: audit.k8s.io/v1
kind: Policy
rules: [{level: Metadata, users: [agent], omitStages: [ResponseStarted, ResponseComplete]}]`
	path := filepath.Join(a.dir, "audit.yaml")
	Must(a.lab.t, os.WriteFile(path, []byte(policy), 0o600))
	return []string{"--audit-policy-file=" + path, "--audit-log-path=" + a.auditLog()}
}

func (a *API) auditLog() string { return filepath.Join(a.dir, "audit.log") }

// AgentRequests returns the verb and URI of each request that the agents have made. It needs RecordRequests.
func (a *API) AgentRequests() (requests []string) {
	a.lab.t.Helper()
	text, err := os.ReadFile(a.auditLog())
	Must(a.lab.t, err)
	for line := range strings.Lines(string(text)) {
		if !strings.HasSuffix(line, "\n") {
			break // it is being written
		}
		var event struct{ Verb, RequestURI string }
		Must(a.lab.t, json.Unmarshal([]byte(line), &event))
		requests = append(requests, event.Verb+" "+event.RequestURI)
	}
	return requests
}
