package policy

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"sync"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/plait-net/plait/flows"
)

var directions = []flows.Direction{flows.Ingress, flows.Egress}

// Policy is one version of a NetworkPolicy. It is never changed.
type Policy struct {
	// name is namespace/name.
	namespace, name string
	// version differs between two policies of one name that may differ.
	version string
	pods    selector
	// isolates is indexed by direction.
	isolates [2]bool
	size     size
	// refusal says why no node takes its rules. It isolates its pods all the same.
	refusal error
	// expand decodes its rules when a node first needs them.
	expand func() expansion
}

// expansion is a policy's rules.
type expansion struct {
	// grants has those for ingress, and then those for egress.
	grants    []*grant
	needsPods bool
	// flaw is the first part that could not be read, and so allows nothing.
	flaw error
}

// Decode takes the protobuf of a NetworkPolicy's spec, and keeps a copy. It never fails:
// a policy that cannot be read isolates all that it might select, and allows nothing.
func Decode(namespace, name, version string, spec []byte) *Policy {
	o := outlineOf(spec)
	p := &Policy{namespace: namespace, name: namespace + "/" + name, version: version, size: o.size}
	p.isolates[flows.Ingress] = len(o.types) == 0 || slices.Contains(o.types, string(networkingv1.PolicyTypeIngress))
	p.isolates[flows.Egress] = len(o.types) == 0 && o.hasEgress || slices.Contains(o.types, string(networkingv1.PolicyTypeEgress))

	var err error
	p.pods, err = decodeSelector(o.podSelector)
	if err != nil {
		p.pods = everything
		err = fmt.Errorf("its podSelector cannot be read, so it counts for the whole namespace: %w", err)
	}
	if o.err != nil {
		p.pods = everything
		p.isolates = [2]bool{true, true}
	}
	p.refusal = cmp.Or(o.err, err, o.size.check())
	if p.refusal == nil {
		kept := bytes.Clone(spec)
		p.expand = sync.OnceValue(func() expansion { return p.decodeRules(kept) })
	}
	return p
}

func decodeSelector(encoded []byte) (selector, error) {
	if count, limit := selectorsIn(encoded), limits[measureSelectors].policy; count > limit {
		return selector{}, fmt.Errorf("it is as long as %d selectors, and the limit is %d", count, limit)
	}
	var written metav1.LabelSelector
	if err := written.Unmarshal(encoded); err != nil {
		return selector{}, err
	}
	return parseSelector(&written)
}

func (p *Policy) decodeRules(encoded []byte) expansion {
	var spec networkingv1.NetworkPolicySpec
	if err := spec.Unmarshal(encoded); err != nil {
		return expansion{flaw: fmt.Errorf("its rules: %w", err)}
	}
	parser := &grantParser{policy: p, spareFlows: spareFlows}
	var e expansion
	if p.isolates[flows.Ingress] {
		for i, rule := range spec.Ingress {
			e.grants = append(e.grants, parser.parse(flows.Ingress, i+1, rule.From, rule.Ports))
		}
	}
	if p.isolates[flows.Egress] {
		for i, rule := range spec.Egress {
			e.grants = append(e.grants, parser.parse(flows.Egress, i+1, rule.To, rule.Ports))
		}
	}
	e.needsPods = slices.ContainsFunc(e.grants, (*grant).needsPods)
	e.flaw = parser.flaw
	return e
}

// byName gives every start the same order.
func byName(a, b *Policy) int {
	return cmp.Or(cmp.Compare(a.name, b.name), cmp.Compare(a.version, b.version))
}
