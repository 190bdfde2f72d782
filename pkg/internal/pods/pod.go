// Package pods knows the pods of this node. All that it knows comes from the lease
// files and the kernel's links, so it needs neither the API server nor OVS.
package pods

import (
	"fmt"
	"net/netip"
	"regexp"

	"github.com/plait-net/plait/pkg/api"
)

// Pod is a veth with addresses.
type Pod struct {
	// Link is the name of the host's end.
	Link string
	// Index distinguishes that link from an earlier one of the same name.
	Index int
	// Name is the Pod's namespace and name, as podname.Of gives them, or "" if the runtime gave none.
	Name string
	// UID is the Pod's. It is not stored, so it is "" for a pod from before the agent's start.
	UID string
	// Addresses has one or two, IPv4 first.
	Addresses []netip.Addr
	MTU       int
	Bandwidth api.Bandwidth

	// holder is what the lease files name.
	holder api.Attachment
	// limitsInQdiscs is true while the stock bandwidth plugin's qdiscs record Bandwidth, and the alias does not.
	limitsInQdiscs bool
}

func (p Pod) String() string {
	if p.Name == "" {
		return fmt.Sprintf("%s %v", p.Link, p.Addresses)
	}
	return fmt.Sprintf("%s %v", p.Name, p.Addresses)
}

var linkName = regexp.MustCompile(`^` + api.DevicePrefix + `[0-9a-f]{10}$`)

// IsLink reports whether a device is named like the host's end of a pod's veth.
func IsLink(name string) bool { return linkName.MatchString(name) }

// restoredIfName stands for the interface in a lease that was restored from a link's alias.
const restoredIfName = "-"

// linkOf returns the link that a lease belongs to. A lease that was restored
// from a link's alias names that link in place of the container.
func linkOf(holder api.Attachment) string {
	if IsLink(holder.ContainerID) && holder.IfName == restoredIfName {
		return holder.ContainerID
	}
	return holder.Link()
}
