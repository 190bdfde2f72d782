package lab

import (
	"errors"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// Grant is a rule that the agents' role has gained since the first release.
type Grant string

// The chart's role has all of these.
const (
	GrantServices        Grant = `{apiGroups: ["*"], resources: [services, endpointslices], verbs: [list, watch]}`
	GrantClusterPolicies Grant = `{apiGroups: ["*"], resources: [clusternetworkpolicies], verbs: [list, watch]}`
	GrantCRD             Grant = `{apiGroups: ["*"], resources: [customresourcedefinitions], verbs: [list, watch],
		resourceNames: [` + crdName + `]}`
)

// SetRole sets the agents' role to the first release's, with the given grants. It counts only with ServicesForbidden.
// A watch that is open stays so.
func (a *API) SetRole(grants ...Grant) {
	a.lab.t.Helper()
	const group = "rbac.authorization.k8s.io"
	rules := []string{
		`{apiGroups: ["*"], resources: [nodes, namespaces, pods, networkpolicies], verbs: [list, watch]}`,
		`{apiGroups: [""], resources: [nodes/status, events], verbs: [patch, create]}`,
	}
	for _, grant := range grants {
		rules = append(rules, string(grant))
	}
	Must(a.lab.t, errors.Join(
		a.Apply("/apis/"+group+"/v1/clusterroles", "plait", group+"/v1", "ClusterRole",
			`metadata: {name: plait}, rules: [`+strings.Join(rules, ", ")+`]`),
		a.Apply("/apis/"+group+"/v1/clusterrolebindings", "plait", group+"/v1", "ClusterRoleBinding", `metadata: {name: plait},
			roleRef: {apiGroup: `+group+`, kind: ClusterRole, name: plait}, subjects: [{kind: User, name: agent}]`)))
}

// WaitListForbidden waits until the server no longer lets the agents list a resource.
func (a *API) WaitListForbidden(path string) {
	a.lab.t.Helper()
	Eventually(a.lab.t, "the agents may not list "+path, func() error {
		err := a.Try(a.Client.Get().AbsPath(path).SetHeader("Impersonate-User", "agent"), nil)
		return Expect(apierrors.IsForbidden(err), "a request ends with %v", err)
	})
}

// AllowServices sets the agents' role to the chart's, or to the first release's, which lacks Services.
func (a *API) AllowServices(allow bool) {
	a.lab.t.Helper()
	if allow {
		a.SetRole(GrantServices, GrantClusterPolicies, GrantCRD)
	} else {
		a.SetRole()
	}
}
