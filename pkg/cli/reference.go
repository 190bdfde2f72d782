package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// resource is a kind of Kubernetes object that a command line can name.
type resource struct {
	// title is the kind's name in a sentence.
	title string
	// These three are the words that a command line may have for it.
	short    string
	singular string
	plural   string
	// group is its API group, and version is "" for v1.
	group   string
	version string
	// clusterWide is true if its objects have no namespace. Their full name is then their name.
	clusterWide bool
}

var (
	podResource     = &resource{title: "pod", short: "po", singular: "pod", plural: "pods"}
	nodeResource    = &resource{title: "node", short: "no", singular: "node", plural: "nodes", clusterWide: true}
	serviceResource = &resource{title: "Service", short: "svc", singular: "service", plural: "services"}
	policyResource  = &resource{
		title: "NetworkPolicy", short: "netpol", singular: "networkpolicy", plural: "networkpolicies", group: "networking.k8s.io",
	}
	clusterPolicyResource = &resource{
		title: "ClusterNetworkPolicy", short: "cnp", singular: "clusternetworkpolicy", plural: "clusternetworkpolicies",
		group: "policy.networking.k8s.io", version: "v1beta1", clusterWide: true,
	}

	// workloadResources are those that have pods, and a label selector for them in spec.selector.
	workloadResources = []*resource{
		{title: "Deployment", short: "deploy", singular: "deployment", plural: "deployments", group: "apps"},
		{title: "StatefulSet", short: "sts", singular: "statefulset", plural: "statefulsets", group: "apps"},
		{title: "DaemonSet", short: "ds", singular: "daemonset", plural: "daemonsets", group: "apps"},
		{title: "ReplicaSet", short: "rs", singular: "replicaset", plural: "replicasets", group: "apps"},
		{title: "Job", short: "job", singular: "job", plural: "jobs", group: "batch"},
	}

	allResources = slices.Concat(
		[]*resource{podResource, nodeResource, serviceResource, policyResource, clusterPolicyResource},
		workloadResources,
	)
)

// resourceNamed returns nil for an unknown word. Like kubectl, it ignores case, and takes a group: deployments.apps.
func resourceNamed(word string) *resource {
	word, group, hasGroup := strings.Cut(strings.ToLower(word), ".")
	for _, r := range allResources {
		if word != r.short && word != r.singular && word != r.plural {
			continue
		}
		if !hasGroup || group == r.group || group == r.apiVersion()+"."+r.group {
			return r
		}
	}
	return nil
}

func (r *resource) apiVersion() string { return cmp.Or(r.version, "v1") }

// path returns where the API server lists the resource's objects in a namespace, or for "" in all.
func (r *resource) path(namespace string) string {
	path := "/api/v1/"
	if r.group != "" {
		path = "/apis/" + r.group + "/" + r.apiVersion() + "/"
	}
	if namespace != "" && !r.clusterWide {
		path += "namespaces/" + namespace + "/"
	}
	return path + r.plural
}

// objectPath returns where the API server has the object namespace/name.
func (r *resource) objectPath(fullName string) string {
	if r.clusterWide {
		return r.path("") + "/" + fullName
	}
	namespace, name, _ := strings.Cut(fullName, "/")
	return r.path(namespace) + "/" + name
}

// reference is a name from the command line: NAME, NAMESPACE/NAME, KIND/NAME or NAMESPACE/KIND/NAME.
type reference struct {
	text string
	// namespace is "" and resource is nil if the text does not give them.
	namespace string
	resource  *resource
	name      string
}

// parseReference reads KIND/NAME in place of NAMESPACE/NAME wherever the first word is a kind. See mayBeNamespaced.
func parseReference(text string) (reference, error) {
	parts := strings.Split(text, "/")
	if len(parts) > 3 || slices.ContainsFunc(parts, unfitForPath) {
		return reference{}, fmt.Errorf("%q is not a name such as web, shop/web, deploy/web or shop/deploy/web", text)
	}
	ref := reference{text: text, name: parts[len(parts)-1]}
	if len(parts) == 1 {
		return ref, nil
	}

	word := parts[len(parts)-2]
	ref.resource = resourceNamed(word)
	// No namespace has a dot, but a kind with its group does.
	mayBeNamespace := len(parts) == 2 && !strings.Contains(word, ".")
	switch {
	case ref.resource == nil && mayBeNamespace:
		ref.namespace = word
	case ref.resource == nil:
		return reference{}, fmt.Errorf("%q in %q is not one of the kinds %s", word, text, resourceWords())
	case len(parts) == 3 && ref.resource.clusterWide:
		return reference{}, fmt.Errorf("a %s has no namespace: write %s/%s", ref.resource.title, word, ref.name)
	case len(parts) == 3:
		ref.namespace = parts[0]
	}
	return ref, nil
}

// unfitForPath reports whether a word would change the meaning of a URL's path. Kubernetes allows no such name.
func unfitForPath(word string) bool {
	return word == "" || word == "." || word == ".." || strings.ContainsAny(word, "/%")
}

func resourceWords() string {
	var words []string
	for _, r := range allResources {
		words = append(words, r.short)
	}
	return strings.Join(words, ", ")
}

// mayBeNamespaced reports whether KIND/NAME can also be read as NAMESPACE/NAME, since svc and deploy are valid
// namespaces too. If an object of that namespace and name exists, it comes first.
func (r reference) mayBeNamespaced() bool {
	word, _, _ := strings.Cut(r.text, "/")
	return r.resource != nil && r.namespace == "" && word == strings.ToLower(word) && !strings.Contains(word, ".")
}

// is reports whether the reference gives that kind, or none.
func (r reference) is(kind *resource) bool {
	return r.resource == nil || r.resource == kind
}

// wrongKind is the error for a reference to something other than what is wanted, such as "a pod".
func (r reference) wrongKind(wanted string) error {
	return fmt.Errorf("%q names a %s, and %s is needed here", r.text, r.resource.title, wanted)
}

// namespaceOf returns a reference's own namespace, or else that of --namespace, or else that of the kubeconfig.
func (o *options) namespaceOf(ref reference) (string, error) {
	switch {
	case ref.namespace != "":
		return ref.namespace, nil
	case o.allNamespaces:
		return "", fmt.Errorf("a name is not looked for in all namespaces: leave out -A, or write NAMESPACE/%s", ref.text)
	case o.namespace != "":
		return o.namespace, nil
	}
	c, err := o.cluster()
	if errors.Is(err, errNoCluster) {
		return corev1.NamespaceDefault, nil
	}
	if err != nil {
		return "", fmt.Errorf("find the namespace of %q: %w", ref.text, err)
	}
	return c.namespace, nil
}

// fullNameOf returns namespace/name.
func (o *options) fullNameOf(ref reference) (string, error) {
	namespace, err := o.namespaceOf(ref)
	return namespace + "/" + ref.name, err
}

// readings returns the objects of one kind that a name may stand for, as namespace/name.
// There are two for a name such as svc/db, and the first that exists is meant.
func (o *options) readings(text string, kind *resource) ([]string, error) {
	ref, err := parseReference(text)
	if err != nil {
		return nil, err
	}
	var readings []string
	if ref.mayBeNamespaced() {
		readings = append(readings, text)
	}
	switch {
	case ref.is(kind):
		fullName, err := o.fullNameOf(ref)
		return append(readings, fullName), err
	case len(readings) == 0:
		return nil, ref.wrongKind("a " + kind.title)
	}
	return readings, nil
}

// parseNodeName takes NAME or node/NAME. It leaves "" as it is.
func parseNodeName(text string) (string, error) {
	if !strings.Contains(text, "/") {
		return text, nil
	}
	ref, err := parseReference(text)
	switch {
	case err != nil, ref.resource == nil:
		return "", fmt.Errorf("%q is not a node's name such as worker-1 or node/worker-1", text)
	case ref.resource != nodeResource:
		return "", ref.wrongKind("a node")
	}
	return ref.name, nil
}

// namespacePart returns the namespace of namespace/name.
func namespacePart(fullName string) string {
	namespace, _, _ := strings.Cut(fullName, "/")
	return namespace
}
