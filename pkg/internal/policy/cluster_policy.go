package policy

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	strictjson "sigs.k8s.io/json"

	"github.com/plait-net/plait/flows"
)

// ClusterPolicy is one version of a ClusterNetworkPolicy. It is never changed.
type ClusterPolicy struct {
	name, version string
	level
	subject podSelector
	// rules has those for ingress, and then those for egress.
	rules []*clusterRule
	// refusal says why no node takes its rules as they are written.
	refusal error
}

// level is a policy's place in the order of all. The policies of one level share flows, and others do not.
type level struct {
	tier     flows.Tier
	priority uint16
}

func (l level) compare(other level) int {
	return cmp.Or(cmp.Compare(l.tier, other.tier), cmp.Compare(l.priority, other.priority))
}

// The types named written… have the fields of policy.networking.k8s.io/v1beta1 that Plait knows. They are
// not the API module's own, so that a field which a later version of that adds still fails closed.
type writtenSpec struct {
	Tier     string            `json:"tier"`
	Priority int               `json:"priority"`
	Subject  json.RawMessage   `json:"subject"`
	Ingress  []json.RawMessage `json:"ingress"`
	Egress   []json.RawMessage `json:"egress"`
}

// writtenPods is a subject, or a peer that selects pods.
type writtenPods struct {
	Namespaces *metav1.LabelSelector `json:"namespaces"`
	Pods       *struct {
		NamespaceSelector metav1.LabelSelector `json:"namespaceSelector"`
		PodSelector       metav1.LabelSelector `json:"podSelector"`
	} `json:"pods"`
}

// decodeStrictly fills in all that it can. unknown names the first field that the value has no place for.
func decodeStrictly[T any](encoded []byte, value *T) (unknown, err error) {
	fields, err := strictjson.UnmarshalStrict(encoded, value, strictjson.DisallowUnknownFields)
	if len(fields) > 0 {
		unknown = fmt.Errorf("%.200s", fields[0].Error())
	}
	return unknown, err
}

// DecodeCluster takes the JSON of a ClusterNetworkPolicy's spec. It never fails: what cannot be read fails closed.
func DecodeCluster(name, version string, encoded []byte) *ClusterPolicy {
	p := &ClusterPolicy{name: name, version: version}
	var spec writtenSpec
	unknown, err := decodeStrictly(encoded, &spec)
	if err != nil {
		p.refusal = fmt.Errorf("its spec cannot be read: %.200s", err.Error())
		p.subject = podSelector{namespaces: everything, pods: everything}
		p.rules = []*clusterRule{unreadRules(flows.Ingress), unreadRules(flows.Egress)}
		return p
	}
	p.refusal = cmp.Or(
		unknown,
		p.readLevel(spec),
		p.readSubject(spec.Subject),
		p.readRules(flows.Ingress, spec.Ingress),
		p.readRules(flows.Egress, spec.Egress),
	)
	return p
}

// readLevel takes what it cannot read to come first.
func (p *ClusterPolicy) readLevel(spec writtenSpec) error {
	switch spec.Tier {
	case flows.Admin.String():
		p.tier = flows.Admin
	case flows.Baseline.String():
		p.tier = flows.Baseline
	default:
		return fmt.Errorf("%.40q is no tier that Plait knows", spec.Tier)
	}
	if spec.Priority < 0 || spec.Priority > flows.LastTierPriority {
		return fmt.Errorf("its priority %d is not from 0 to %d", spec.Priority, flows.LastTierPriority)
	}
	p.priority = uint16(spec.Priority)
	return nil
}

// readSubject takes a selector that it cannot read to select everything.
func (p *ClusterPolicy) readSubject(encoded []byte) error {
	var written writtenPods
	unknown, undecodable := decodeStrictly(encoded, &written)
	var unparsable error
	p.subject, unparsable = written.parse()
	if err := cmp.Or(unknown, undecodable, unparsable); err != nil {
		return fmt.Errorf("its subject: %w", err)
	}
	return nil
}

func (p *ClusterPolicy) readRules(d flows.Direction, rules []json.RawMessage) error {
	if len(rules) > flows.MostTierRules {
		p.rules = append(p.rules, unreadRules(d))
		return fmt.Errorf("it has %d %s rules, and the limit is %d", len(rules), d, flows.MostTierRules)
	}
	for i, encoded := range rules {
		p.rules = append(p.rules, parseClusterRule(d, i+1, encoded))
	}
	return nil
}

// unreadRules stands for all rules of one direction in a policy that is refused.
func unreadRules(d flows.Direction) *clusterRule {
	return &clusterRule{direction: d, number: 1, action: flows.Deny, text: "what cannot be read"}
}

// podSelector selects pods by their own labels and their namespace's.
type podSelector struct {
	namespaces, pods selector
}

var errUnknownKind = errors.New("it is of no kind that Plait knows")

// parse returns, with an error, a selector for all pods that might be meant.
func (w writtenPods) parse() (podSelector, error) {
	s := podSelector{namespaces: everything, pods: everything}
	read := func(written *metav1.LabelSelector, into *selector) error {
		parsed, err := parseSelector(written)
		if err == nil {
			*into = parsed
		}
		return err
	}
	var err error
	switch {
	case w.Namespaces != nil && w.Pods == nil:
		err = read(w.Namespaces, &s.namespaces)
	case w.Pods != nil && w.Namespaces == nil:
		err = cmp.Or(read(&w.Pods.NamespaceSelector, &s.namespaces), read(&w.Pods.PodSelector, &s.pods))
	default:
		err = errUnknownKind
	}
	return s, err
}

func (s podSelector) isEmpty() bool { return s.namespaces.Empty() && s.pods.Empty() }

// selects reports whether it selects a pod. mightSelect is true as well if that hangs on labels which are unknown.
func (s podSelector) selects(namespace, pod Labels) (selects, mightSelect bool) {
	byNamespace, byPod := s.namespaces.selects(namespace), s.pods.selects(pod)
	return byNamespace && byPod, (byNamespace || !namespace.known()) && (byPod || !pod.known())
}

func (s podSelector) String() string {
	return s.pods.describe("pods") + " in " + s.namespaces.describe("namespaces")
}
