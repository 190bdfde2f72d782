package cli

import (
	"path"
	"slices"
	"strings"
	"testing"
)

func TestReferencesAreReadAsKubectlReadsThem(t *testing.T) {
	for _, c := range []struct {
		text, namespace, kind string
		mayBeNamespaced       bool
	}{
		{"web", "", "", false},
		{"shop/web", "shop", "", false},
		{"po/web", "", "pod", true},
		{"deploy/web", "", "Deployment", true},
		{"Deployment/web", "", "Deployment", false},
		{"deployments.apps/web", "", "Deployment", false},
		{"statefulsets.v1.apps/web", "", "StatefulSet", false},
		{"jobs.batch/web", "", "Job", false},
		{"networkpolicy.networking.k8s.io/web", "", "NetworkPolicy", false},
		{"cnp/web", "", "ClusterNetworkPolicy", true},
		{"clusternetworkpolicies.v1beta1.policy.networking.k8s.io/web", "", "ClusterNetworkPolicy", false},
		{"nodes/web", "", "node", true},
		{"shop/ds/web", "shop", "DaemonSet", false},
		{"svc/svc/web", "svc", "Service", false},
	} {
		ref, err := parseReference(c.text)
		kind := ""
		if ref.resource != nil {
			kind = ref.resource.title
		}
		if err != nil || ref.name != "web" || ref.namespace != c.namespace || kind != c.kind {
			t.Errorf("%s is read as %q, %q, %q, with the error %v", c.text, ref.namespace, kind, ref.name, err)
		}
		if ref.mayBeNamespaced() != c.mayBeNamespaced {
			t.Errorf("%s: mayBeNamespaced should be %t", c.text, c.mayBeNamespaced)
		}
	}
}

func TestBadReferencesAreRefusedWithTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"":                          "is not a name such as",
		"deploy/":                   "is not a name such as",
		"../web":                    "is not a name such as",
		"shop/deploy/web/1":         "is not a name such as",
		"shop/secret/web":           "is not one of the kinds po, no, svc",
		"shop/deployments.batch/db": "is not one of the kinds",
		"deployments.batch/db":      "is not one of the kinds",
		"shop/node/east":            "write node/east",
		"shop/cnp/tenants":          "a ClusterNetworkPolicy has no namespace: write cnp/tenants",
	} {
		if _, err := parseReference(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives the error %v, want %q", text, err, want)
		}
	}
}

func TestANamespaceThatLooksLikeAKindComesFirst(t *testing.T) {
	o := &options{namespace: "shop"}
	for text, want := range map[string][]string{
		"db":          {"shop/db"},
		"svc/db":      {"svc/db", "shop/db"},
		"deploy/db":   {"deploy/db"},
		"blog/svc/db": {"blog/db"},
	} {
		if got, err := o.readings(text, serviceResource); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s may mean %q with the error %v, want %q", text, got, err, want)
		}
	}
}

func FuzzReference(f *testing.F) {
	for _, text := range []string{"web", "shop/web", "deployments.v1.apps/web", "shop/svc/db", "a/../b", "po/%2e"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		ref, err := parseReference(text)
		if err != nil {
			return
		}
		fullName, err := (&options{namespace: "shop"}).fullNameOf(ref)
		objectPath := podResource.objectPath(fullName)
		const slashes = 6 // /api/v1/namespaces/NAMESPACE/pods/NAME
		if err != nil || path.Clean(objectPath) != objectPath || strings.Count(objectPath, "/") != slashes {
			t.Errorf("%q leads to %q, with the error %v", text, objectPath, err)
		}
	})
}
