package policy

import (
	"maps"
	"slices"
)

// portIndex counts the pods that have each number under a port's name, by namespace.
type portIndex map[PortName]map[string]map[uint16]int

// count takes +1 for a pod that comes and -1 for one that goes. It reports whether a name has gained or lost a number.
func (x portIndex) count(pod *Pod, by int) (changed bool) {
	if len(pod.Addresses) == 0 {
		return false // no connection can go to it
	}
	for _, port := range pod.Ports {
		namespaces := x[port.PortName]
		if namespaces == nil {
			namespaces = map[string]map[uint16]int{}
			x[port.PortName] = namespaces
		}
		numbers := namespaces[pod.Namespace]
		if numbers == nil {
			numbers = map[uint16]int{}
			namespaces[pod.Namespace] = numbers
		}
		before := numbers[port.Number]
		numbers[port.Number] = before + by
		changed = changed || before == 0 || before+by == 0
		if before+by == 0 {
			delete(numbers, port.Number)
		}
		if len(numbers) == 0 {
			delete(namespaces, pod.Namespace)
		}
		if len(namespaces) == 0 {
			delete(x, port.PortName)
		}
	}
	return changed
}

// lookup returns a function for the sorted numbers of a name, in the index and in the local pods.
// Of each namespace it takes the lowest mostNumbers.
func (x portIndex) lookup(local []*localPod) func(PortName) []uint16 {
	here := portIndex{}
	for _, pod := range local {
		here.count(pod.Pod, +1)
	}
	known := map[PortName][]uint16{}
	return func(name PortName) []uint16 {
		if numbers, done := known[name]; done {
			return numbers
		}
		var all []uint16
		for _, index := range []portIndex{x, here} {
			for _, numbers := range index[name] {
				sorted := slices.Sorted(maps.Keys(numbers))
				all = append(all, sorted[:min(len(sorted), mostNumbers)]...)
			}
		}
		slices.Sort(all)
		known[name] = slices.Compact(all)
		return known[name]
	}
}
