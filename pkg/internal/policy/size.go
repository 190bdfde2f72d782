package policy

import (
	"errors"
	"fmt"
	"iter"

	"google.golang.org/protobuf/encoding/protowire"
)

// measure is one way in which a policy can be large.
type measure int

const (
	measureRules measure = iota
	measureRanges
	measurePorts
	measureSelectors
	measures
)

// size is how much a policy has of each measure, as it is written.
type size [measures]int

// limits are stated in docs/limits.md. A node's hold for all policies that select its pods together.
var limits = [measures]struct {
	what         string
	policy, node int
}{
	measureRules:     {"rules", 2_000, mostRules},
	measureRanges:    {"address ranges", 50_000, 250_000},
	measurePorts:     {"ports", 10_000, 50_000},
	measureSelectors: {"selectors", 5_000, 50_000},
}

// The limits of a node on what policies come to there.
const (
	// mostRules counts a rule with a named port once for each of that port's numbers.
	mostRules = 50_000
	// mostMatches counts each rule's local pod addresses, address ranges and ports, and a range of ports as 30.
	mostMatches = 2_000_000
	// mostPeers counts each rule's peers that are single addresses.
	mostPeers = 5_000_000
	// mostComparisons counts how often a selector is compared with labels in one Compile.
	mostComparisons = 5_000_000
	// mostHostRules counts each egress rule's ports, for each group of pods that needs a chain of its own in nftables.
	mostHostRules = 50_000
	// mostNumbers is how many numbers of one port name count in a namespace. Others' egress rules pay for each.
	mostNumbers = 256
)

// selectorUnit is how many bytes of a long selector count as one more.
const selectorUnit = 100

func selectorsIn(encoded []byte) int { return 1 + len(encoded)/selectorUnit }

// check returns the limit of a single policy that the size is past.
func (s size) check() error {
	for m, limit := range limits {
		if s[m] > limit.policy {
			return fmt.Errorf("it has %d %s, and the limit is %d", s[m], limit.what, limit.policy)
		}
	}
	return nil
}

// Field numbers in generated.proto of k8s.io/api/networking/v1, which never change.
const (
	specPodSelector = 1
	specIngress     = 2
	specEgress      = 3
	specPolicyTypes = 4

	rulePorts = 1
	rulePeers = 2

	peerPodSelector       = 1
	peerNamespaceSelector = 2
	peerIPBlock           = 3
)

var errMalformed = errors.New("its protobuf is malformed")

// outline is what can be learned of a policy's spec without decoding its rules.
type outline struct {
	size        size
	podSelector []byte
	types       []string
	hasEgress   bool
	err         error
}

// outlineOf allocates nothing for the rules, however many there are.
func outlineOf(spec []byte) *outline {
	o := &outline{}
	for number, value := range o.fields(spec) {
		switch number {
		case specPodSelector:
			o.podSelector = value
			o.size[measureSelectors] += selectorsIn(value)
		case specIngress:
			o.countRule(value)
		case specEgress:
			o.hasEgress = true
			o.countRule(value)
		case specPolicyTypes:
			o.types = append(o.types, string(value))
		}
	}
	return o
}

func (o *outline) countRule(rule []byte) {
	o.size[measureRules]++
	for number, value := range o.fields(rule) {
		switch number {
		case rulePorts:
			o.size[measurePorts]++
		case rulePeers:
			o.countPeer(value)
		}
	}
}

func (o *outline) countPeer(peer []byte) {
	for number, value := range o.fields(peer) {
		switch number {
		case peerPodSelector, peerNamespaceSelector:
			o.size[measureSelectors] += selectorsIn(value)
		case peerIPBlock:
			// Each field of a block is its CIDR or an exception.
			for range o.fields(value) {
				o.size[measureRanges]++
			}
		}
	}
}

// fields yields those of a message that have a length.
func (o *outline) fields(message []byte) iter.Seq2[protowire.Number, []byte] {
	return func(yield func(protowire.Number, []byte) bool) {
		for len(message) > 0 {
			number, kind, length := protowire.ConsumeField(message)
			if length < 0 {
				o.err = errMalformed
				return
			}
			_, _, tagLength := protowire.ConsumeTag(message)
			value, _ := protowire.ConsumeBytes(message[tagLength:])
			message = message[length:]
			if kind == protowire.BytesType && !yield(number, value) {
				return
			}
		}
	}
}
