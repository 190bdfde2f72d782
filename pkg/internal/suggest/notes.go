package suggest

import (
	"fmt"
	"maps"
	"slices"
)

// maxCases is how many cases a note lists.
const maxCases = 20

// topic is the heading of a note.
type topic string

const (
	topicGap         topic = "The nodes have not reported everything"
	topicFailure     topic = "Not all could be read from Kubernetes"
	topicUnconfirmed topic = "No rule, since the destination's node has not said that it let these calls in"
	topicMaybeProbe  topic = "No rule, since these open calls may be probes; if they came by a node port, add one"
	topicUnknownPod  topic = "No rule, since a pod could not be named, or was gone before its labels were read"
	topicNoLabels    topic = "No rule, since these have no stable label to select them by; give their pods one"
	topicProtocol    topic = "No rule, since a NetworkPolicy can name only the ports of TCP, UDP and SCTP"
	topicNoEndpoint  topic = "No rule, since the Service led to no endpoint"
	topicTooMany     topic = "Some calls have no rule, since a policy would be too large; write a wider one by hand"

	topicAdminDenied topic = "No rule, since a ClusterNetworkPolicy of the Admin tier denies these; no NetworkPolicy overrides it"

	topicDropped   topic = "These calls were dropped, and have no rule"
	topicIdle      topic = "No call needs a rule for these, so they get nothing but DNS"
	topicOverlap   topic = "These selectors also match other pods, which get the same rights"
	topicPodLabels topic = "These selectors are a pod's own labels; take out any that will change"
	topicNodes     topic = "These nodes are allowed by address; after a pod has moved, it may need others"
	topicHighPort  topic = "These ports are in the range that clients pick from, and may be others next time"
	topicDNS       topic = "DNS may stop working"
	topicExisting  topic = "Policies add up, so whatever these existing ones allow stays allowed"
	topicReplaced  topic = "Applying this replaces these existing policies"
)

var (
	missedTopics = []topic{
		topicGap, topicFailure, topicUnconfirmed, topicMaybeProbe, topicUnknownPod,
		topicNoLabels, topicProtocol, topicNoEndpoint, topicTooMany,
	}
	remarkTopics = []topic{
		topicDNS, topicAdminDenied, topicDropped, topicIdle, topicOverlap, topicPodLabels,
		topicNodes, topicHighPort, topicExisting, topicReplaced,
	}
)

// notes has the set of cases for each topic.
type notes map[topic]map[string]bool

func (n notes) add(t topic, text string) {
	if n[t] == nil {
		n[t] = map[string]bool{}
	}
	n[t][text] = true
}

func (n notes) addAll(t topic, texts []string) {
	for _, text := range texts {
		n.add(t, text)
	}
}

// on returns a note for each of the topics that has a case.
func (n notes) on(topics []topic) []Note {
	var list []Note
	for _, t := range topics {
		cases := slices.Sorted(maps.Keys(n[t]))
		if more := len(cases) - maxCases; more > 0 {
			cases = append(cases[:maxCases], fmt.Sprintf("and %d more", more))
		}
		if len(cases) > 0 {
			list = append(list, Note{Heading: string(t), Cases: cases})
		}
	}
	return list
}
