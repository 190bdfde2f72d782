package suggest

import (
	"fmt"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/plait-net/plait/pkg/api"
)

// firstClientPort begins the range from which Linux picks a client's port.
const firstClientPort = 32768

// noteUnstable notes what a call's rule names, and may be different next time.
func (p *plan) noteUnstable(from, to end, called port, text string) {
	for _, e := range []end{from, to} {
		if e.party.Kind == api.PartyNode {
			p.notes.add(topicNodes, e.String())
		}
	}
	if called.number >= firstClientPort {
		p.notes.add(topicHighPort, text)
	}
}

// noteCallsWithoutRule passes over a call if a like one has passed, such as that of another replica.
func (p *plan) noteCallsWithoutRule() {
	for text, t := range p.withoutRule {
		if !p.withRule[text] {
			p.notes.add(t, text)
		}
	}
}

func (p *plan) noteWorkloads() {
	named := map[*workload]bool{}
	for _, direction := range []map[*workload]grants{p.ingress, p.egress} {
		for w, all := range direction {
			named[w] = true
			for g := range all {
				named[g.peer.workload] = true
			}
		}
	}
	for _, w := range p.workloads {
		if named[w] {
			p.noteOverlaps(w)
			p.notePodLabels(w)
		} else if w.namespace == p.cluster.Namespace {
			p.notes.add(topicIdle, w.String())
		}
	}
}

func (p *plan) notePodLabels(w *workload) {
	if w.usesPodLabels {
		p.notes.add(topicPodLabels, fmt.Sprintf("%s, for %s", w.selectorText(), w))
	}
}

func (p *plan) noteOverlaps(w *workload) {
	matcher := w.matcher()
	for _, other := range p.workloads {
		for _, pod := range other.pods {
			isOwn := other == w && pod.Owner.Kind == w.pods[0].Owner.Kind && pod.Owner.Name == w.pods[0].Owner.Name
			if !isOwn && pod.Namespace == w.namespace && matcher.Matches(labels.Set(pod.Labels)) {
				p.notes.add(topicOverlap, fmt.Sprintf("%s, for %s, matches %s", w.selectorText(), w, workloadOf(pod)))
			}
		}
	}
}

func (p *plan) noteDNS() {
	if dns := p.cluster.DNS; dns.guessed {
		const text = "no Service %s/%s was found, so the servers are taken to be the pods there with %s"
		p.notes.add(topicDNS, fmt.Sprintf(text, DNSNamespace, dnsName, labels.Set(dns.selector)))
	}
}

func (p *plan) noteExisting(suggested []networkingv1.NetworkPolicy) {
	for _, name := range p.cluster.Policies {
		if slices.ContainsFunc(suggested, func(policy networkingv1.NetworkPolicy) bool { return policy.Name == name }) {
			p.notes.add(topicReplaced, name)
		} else {
			p.notes.add(topicExisting, name)
		}
	}
}
