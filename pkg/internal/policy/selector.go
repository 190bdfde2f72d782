package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

type selector struct {
	labels.Selector
	// requires is one label, as "key=value", that all it selects have. It is "" if matchLabels has none.
	requires string
}

var everything = selector{Selector: labels.Everything()}

// parseSelector takes nil to select everything. With an error it returns one that selects nothing.
func parseSelector(written *metav1.LabelSelector) (selector, error) {
	if written == nil {
		return everything, nil
	}
	parsed, err := metav1.LabelSelectorAsSelector(written)
	if err != nil {
		return selector{Selector: labels.Nothing()}, fmt.Errorf("%.300s", err.Error())
	}
	s := selector{Selector: parsed}
	if len(written.MatchLabels) > 0 {
		key := slices.Min(slices.Collect(maps.Keys(written.MatchLabels)))
		s.requires = key + "=" + written.MatchLabels[key]
	}
	return s, nil
}

// selects takes labels that are unknown to fit nothing but the empty selector.
func (s selector) selects(l Labels) bool {
	if s.Empty() {
		return true
	}
	// The search for the required label is the quicker test, and rules out most.
	return l.known() && strings.Contains(l.text.Value(), s.requires) && s.Matches(l)
}

func (s selector) describe(what string) string {
	if s.Empty() {
		return "all " + what
	}
	return fmt.Sprintf("%s with %s", what, s.Selector)
}
