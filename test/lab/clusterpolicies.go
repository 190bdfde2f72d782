package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/yaml"
)

const (
	// envPolicyAPI names the directory of the module policyModule, which the go command is otherwise asked for.
	envPolicyAPI = "PLAIT_LAB_POLICY_API"
	policyModule = "sigs.k8s.io/network-policy-api"
	// crdFile is the module's CRD with the experimental fields.
	crdFile = "config/crd/experimental/policy.networking.k8s.io_clusternetworkpolicies.yaml"

	crdName       = "clusternetworkpolicies." + v1beta1.GroupName
	policyVersion = v1beta1.GroupName + "/v1beta1"
	validSpec     = `{tier: Admin, priority: 0, subject: {namespaces: {}}}`

	// ClusterPolicyCRDPath is the path of the CRD.
	ClusterPolicyCRDPath = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/" + crdName
	// ClusterPoliciesPath is the path of the collection of ClusterNetworkPolicies.
	ClusterPoliciesPath = "/apis/" + policyVersion + "/clusternetworkpolicies"
)

// findPolicyAPI notes where the module is, while the go command still runs as the user.
func findPolicyAPI() error {
	if os.Getenv(envPolicyAPI) != "" {
		return nil
	}
	cmd := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", policyModule)
	cmd.Stderr = os.Stderr
	dir, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("%s: %w (outside the checkout, set %s)", cmd, err, envPolicyAPI)
	}
	return os.Setenv(envPolicyAPI, strings.TrimSpace(string(dir)))
}

// InstallClusterPolicyCRD installs the CRD of ClusterNetworkPolicy, and waits until it is served.
func (a *API) InstallClusterPolicyCRD() {
	a.lab.t.Helper()
	a.applyCRD(a.readCRD(), validSpec)
}

// InstallLooseClusterPolicyCRD installs a CRD that checks nothing and keeps unknown fields, or changes the installed
// one so. It stands for a CRD that is newer than the agent.
func (a *API) InstallLooseClusterPolicyCRD() {
	t := a.lab.t
	t.Helper()
	crd := a.readCRD()
	versions, _, err := unstructured.NestedSlice(crd, "spec", "versions")
	Must(t, err)
	anything := map[string]any{"type": "object", "x-kubernetes-preserve-unknown-fields": true}
	for _, version := range versions {
		Must(t, unstructured.SetNestedMap(version.(map[string]any), anything, "schema", "openAPIV3Schema"))
	}
	Must(t, unstructured.SetNestedSlice(crd, versions, "spec", "versions"))
	a.applyCRD(crd, `{unknown: true}`)
}

// InstallConvertingClusterPolicyCRD installs a CRD that stores policies in the older version, for BreakConversion.
func (a *API) InstallConvertingClusterPolicyCRD() {
	t := a.lab.t
	t.Helper()
	crd := a.readCRD()
	versions, _, err := unstructured.NestedSlice(crd, "spec", "versions")
	Must(t, err)
	for _, version := range versions {
		fields := version.(map[string]any)
		fields["storage"] = fields["name"] == "v1alpha2"
	}
	Must(t, unstructured.SetNestedSlice(crd, versions, "spec", "versions"))
	a.applyCRD(crd, validSpec)
}

// BreakConversion gives that CRD a webhook that nobody serves, and waits until the list of policies fails.
// There must be a policy.
func (a *API) BreakConversion() {
	a.lab.t.Helper()
	a.Patch(ClusterPolicyCRDPath, `{"spec": {"conversion": {"strategy": "Webhook",
		"webhook": {"conversionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:%d"}}}}}`, ClosedPort)
	Eventually(a.lab.t, "the list of ClusterNetworkPolicies fails", func() error {
		return Expect(a.Try(a.Client.Get().AbsPath(ClusterPoliciesPath), nil) != nil, "it works")
	})
}

// MendConversion undoes BreakConversion.
func (a *API) MendConversion() {
	a.lab.t.Helper()
	a.Patch(ClusterPolicyCRDPath, `{"spec": {"conversion": {"strategy": "None", "webhook": null}}}`)
	Eventually(a.lab.t, "the list of ClusterNetworkPolicies works", func() error {
		return a.Try(a.Client.Get().AbsPath(ClusterPoliciesPath), nil)
	})
}

func (a *API) readCRD() (crd map[string]any) {
	a.lab.t.Helper()
	text, err := os.ReadFile(filepath.Join(os.Getenv(envPolicyAPI), crdFile))
	Must(a.lab.t, err)
	Must(a.lab.t, yaml.Unmarshal(text, &crd))
	delete(crd, "status")
	return crd
}

// applyCRD returns once the server would store a policy with the sample spec.
func (a *API) applyCRD(crd map[string]any, sample string) {
	t := a.lab.t
	t.Helper()
	request := a.Client.Patch(types.ApplyPatchType).AbsPath(ClusterPolicyCRDPath).Param("fieldManager", "lab")
	Must(t, a.Try(request.Body([]byte(jsonText(crd))), nil))

	const object = "{apiVersion: %s, kind: ClusterNetworkPolicy, metadata: {name: sample}, spec: %s}"
	body := fmt.Appendf(nil, object, policyVersion, sample)
	Eventually(t, "ClusterNetworkPolicies are served", func() error {
		dryRun := a.Client.Patch(types.ApplyPatchType).AbsPath(ClusterPoliciesPath, "sample").Param("dryRun", "All")
		return a.Try(dryRun.Param("fieldManager", "lab").Body(body), nil)
	})
}

// RemoveClusterPolicyCRD deletes the CRD with all its policies, and waits until it is gone.
func (a *API) RemoveClusterPolicyCRD() {
	a.lab.t.Helper()
	a.Delete(ClusterPolicyCRDPath)
	for _, path := range []string{ClusterPolicyCRDPath, ClusterPoliciesPath} {
		Eventually(a.lab.t, path+" is gone", func() error {
			err := a.Try(a.Client.Get().AbsPath(path), nil)
			return Expect(apierrors.IsNotFound(err), "a request ends with %v", err)
		})
	}
}

// ClusterPolicy makes or replaces a ClusterNetworkPolicy. Its spec is YAML in braces, and "" deletes it.
func (a *API) ClusterPolicy(name, spec string) {
	a.lab.t.Helper()
	if spec == "" {
		a.Delete(ClusterPoliciesPath + "/" + name)
		return
	}
	// Apply would merge the new spec with the old one, and the server delays a POST while the CRD is new.
	value, err := yaml.YAMLToJSON([]byte(spec))
	Must(a.lab.t, err)
	patch := fmt.Appendf(nil, `[{"op": "replace", "path": "/spec", "value": %s}]`, value)
	request := a.Client.Patch(types.JSONPatchType).AbsPath(ClusterPoliciesPath, name).Param("fieldValidation", "Strict")
	err = a.Try(request.Body(patch), nil)
	if apierrors.IsNotFound(err) {
		fields := fmt.Sprintf("metadata: {name: %s}, spec: %s", name, value)
		err = a.Apply(ClusterPoliciesPath, name, policyVersion, "ClusterNetworkPolicy", fields)
	}
	Must(a.lab.t, err)
}
