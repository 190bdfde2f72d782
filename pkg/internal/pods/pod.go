// Package pods knows the pods of this node. Leases and the kernel's links tell
// the whole truth about them, so it needs neither the API server nor OVS.
package pods

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/pkg/api"
)

// Pod is a veth with addresses.
type Pod struct {
	// Link is the name of the host's end.
	Link string
	// Index tells that link from an earlier one of the same name.
	Index int
	// Name is what podname makes of the Pod's, or "" if the runtime gave none.
	Name string
	// UID is the Pod's. It is not stored, so it is "" for a pod from before the agent's start.
	UID string
	// Addresses has one or two, IPv4 first.
	Addresses []netip.Addr
	MTU       int
	Bandwidth api.Bandwidth

	holder api.Attachment
	// shaped is true while the stock bandwidth plugin's qdiscs record Bandwidth, and the alias does not.
	shaped bool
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

// linkOf returns the link that a lease belongs to. A lease that was restored
// from a link's alias names that link in place of the container.
func linkOf(holder api.Attachment) string {
	if IsLink(holder.ContainerID) && holder.IfName == restored {
		return holder.ContainerID
	}
	return holder.Link()
}

const restored = "-"

// longestAlias is the kernel's limit.
const longestAlias = 255

// alias returns the record that the pod's link carries. Other releases read it, and skip the words that they do not know.
func (p Pod) alias() string {
	addrs := make([]string, len(p.Addresses))
	for i, addr := range p.Addresses {
		addrs[i] = addr.String()
	}
	alias := fmt.Sprintf("mtu=%d addrs=%s pod=%s", p.MTU, strings.Join(addrs, ","), p.Name)
	if p.Bandwidth != (api.Bandwidth{}) && !p.shaped {
		alias += " kbps=" + formatBandwidth(p.Bandwidth)
	}
	return alias
}

// checkAlias fails if the kernel would refuse the alias. One without limits always fits.
func (p Pod) checkAlias() error {
	excess := len(p.alias()) - longestAlias
	if excess > 0 {
		return fmt.Errorf("pod %s: %w; its link's alias would be %d bytes over the limit", p.Name, ErrNameTooLong, excess)
	}
	return nil
}

// FromAlias returns the pod that a link's alias describes, if it describes one.
func FromAlias(link, alias string) (Pod, bool) {
	p := Pod{Link: link, holder: api.Attachment{ContainerID: link, IfName: restored}}
	for word := range strings.FieldsSeq(alias) {
		switch key, value, _ := strings.Cut(word, "="); key {
		case "mtu":
			p.MTU, _ = strconv.Atoi(value)
		case "pod":
			p.Name = value
		case "kbps":
			p.Bandwidth = parseBandwidth(value)
		case "addrs":
			for text := range strings.SplitSeq(value, ",") {
				addr, err := netip.ParseAddr(text)
				if err != nil || addr.Zone() != "" || addr.Is4In6() {
					return Pod{}, false
				}
				p.Addresses = append(p.Addresses, addr)
			}
		}
	}
	slices.SortFunc(p.Addresses, netip.Addr.Compare)
	return p, IsLink(link) && p.MTU > 0 && onePerFamily(p.Addresses)
}

func onePerFamily(addrs []netip.Addr) bool {
	return len(addrs) == 1 || len(addrs) == 2 && addrs[0].Is4() && addrs[1].Is6()
}
