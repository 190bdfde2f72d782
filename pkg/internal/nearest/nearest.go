// Package nearest finds the names that a mistyped one may have meant.
package nearest

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
)

// longest bounds the work on a name that is no typing mistake anyway.
const longest = 320

// Names returns up to n of the known names, quoted and closest first.
func Names(name string, known []string, n int) string {
	type candidate struct {
		name     string
		distance int
	}
	name = strings.ToLower(name[:min(len(name), longest)])
	candidates := make([]candidate, 0, len(known))
	for _, k := range known {
		distance := levenshtein.ComputeDistance(name, strings.ToLower(k))
		if strings.HasPrefix(k, name+".") || strings.HasPrefix(name, k+".") {
			distance = 0 // a host name, with and without its domain
		}
		candidates = append(candidates, candidate{k, distance})
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(a.distance, b.distance), cmp.Compare(a.name, b.name))
	})
	var quoted []string
	for _, c := range candidates[:min(n, len(candidates))] {
		quoted = append(quoted, strconv.Quote(c.name))
	}
	return strings.Join(quoted, ", ")
}
