// Package nearest finds the names that a mistyped one may have meant.
package nearest

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
)

// maxLength bounds the work on a name that is too long to be a typing mistake.
const maxLength = 320

type candidate struct {
	name     string
	distance int
}

func byDistance(a, b candidate) int {
	return cmp.Or(cmp.Compare(a.distance, b.distance), cmp.Compare(a.name, b.name))
}

// Names returns up to n of the known names, quoted and closest first.
func Names(name string, known []string, n int) string {
	if len(name) > maxLength {
		name = name[:maxLength]
	}
	name = strings.ToLower(name)

	candidates := make([]candidate, len(known))
	for i, knownName := range known {
		candidates[i] = candidate{name: knownName, distance: distance(name, knownName)}
	}
	slices.SortFunc(candidates, byDistance)
	closest := candidates[:min(n, len(candidates))]

	var quoted []string
	for _, c := range closest {
		quoted = append(quoted, strconv.Quote(c.name))
	}
	return strings.Join(quoted, ", ")
}

// distance counts the edits between two names. A host name with and without its domain counts as the same.
func distance(typed, known string) int {
	if strings.HasPrefix(known, typed+".") || strings.HasPrefix(typed, known+".") {
		return 0
	}
	return levenshtein.ComputeDistance(typed, strings.ToLower(known))
}
