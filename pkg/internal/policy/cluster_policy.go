package policy

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	strictjson "sigs.k8s.io/json"

	"github.com/plait-net/plait/flows"
)

// ClusterPolicy is one version of a ClusterNetworkPolicy. It is never changed.
type ClusterPolicy struct {
	name string
	// version is a hash of the spec. Its generation would miss a change of the CRD, which may hide fields or bring them back.
	version [sha256.Size]byte
	level
	subject podSelector
	// rules has those for ingress, and then those for egress.
	rules []*clusterRule
	// refusal says why no node takes its rules as they are written.
	refusal error

	// needs has the lists that its rules hang on, and hasPodPeers says in which directions pods are among their peers.
	needs       lists
	hasPodPeers [2]bool
	// namesSubjectPorts is true if an ingress rule names a port.
	namesSubjectPorts bool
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
func DecodeCluster(name string, encoded []byte) *ClusterPolicy {
	p := &ClusterPolicy{name: name, version: sha256.Sum256(encoded)}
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
	for _, r := range p.rules {
		if p.refusal == nil && r.flaw == nil {
			p.noteNeedsOf(r)
		}
	}
	return p
}

func (p *ClusterPolicy) noteNeedsOf(r *clusterRule) {
	p.needs = p.needs.with(lists{pods: len(r.pods) > 0, nodes: len(r.nodes) > 0, services: r.direction == flows.Egress})
	if len(r.pods) > 0 {
		p.hasPodPeers[r.direction] = true
	}
	if r.direction == flows.Ingress && len(r.portNames) > 0 {
		p.namesSubjectPorts = true
	}
}

// appliesTo reports whether its rules can be applied to a pod as they are written.
// mightSelect is true as well if that hangs on labels or ports which are unknown.
func (p *ClusterPolicy) appliesTo(pod *Pod, namespace Labels) (applies, mightSelect bool) {
	byNamespace, byPod := p.subject.namespaces.selects(namespace), p.subject.pods.selects(pod.Labels)
	mightSelect = (byNamespace || !namespace.known()) && (byPod || !pod.Labels.known())
	return byNamespace && byPod && (!p.namesSubjectPorts || pod.isKnown()), mightSelect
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

func (s podSelector) String() string {
	return s.pods.describe("pods") + " in " + s.namespaces.describe("namespaces")
}
