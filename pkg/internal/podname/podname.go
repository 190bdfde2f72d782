// Package podname gives a Pod the name that it has on its node.
package podname

import (
	"crypto/sha256"
	"fmt"
)

const (
	// maxLength leaves room in a link's alias for the pod's MTU and addresses.
	maxLength = 170
	// hashBytes is how much of a hash stands for the rest of a longer name.
	hashBytes = 8
)

// Of returns namespace/name, ending in a hash if it is too long for a link's alias.
func Of(namespace, name string) string {
	if name == "" {
		return ""
	}
	full := namespace + "/" + name
	if len(full) <= maxLength {
		return full
	}
	sum := sha256.Sum256([]byte(full))
	suffix := fmt.Sprintf("~%x", sum[:hashBytes])
	return full[:maxLength-len(suffix)] + suffix
}
