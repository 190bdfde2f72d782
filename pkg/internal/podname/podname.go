// Package podname gives a Pod the name that it has on its node.
package podname

import (
	"crypto/sha256"
	"fmt"
)

// Of returns namespace/name, ending in a hash if it is too long for a link's alias.
func Of(namespace, name string) string {
	const longest = 170
	full := namespace + "/" + name
	switch {
	case name == "":
		return ""
	case len(full) <= longest:
		return full
	}
	sum := sha256.Sum256([]byte(full))
	return fmt.Sprintf("%s~%x", full[:longest-17], sum[:8])
}
