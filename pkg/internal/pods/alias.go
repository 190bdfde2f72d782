package pods

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/pkg/api"
)

// maxAliasLength is the kernel's limit.
const maxAliasLength = 255

// alias returns the record that the pod's link carries, such as "mtu=1450 addrs=10.244.1.2 pod=shop/web".
// Other releases read it, and skip the words that they do not know.
func (p Pod) alias() string {
	addrs := make([]string, len(p.Addresses))
	for i, addr := range p.Addresses {
		addrs[i] = addr.String()
	}
	alias := fmt.Sprintf("mtu=%d addrs=%s pod=%s", p.MTU, strings.Join(addrs, ","), p.Name)
	hasLimits := p.Bandwidth != (api.Bandwidth{})
	if hasLimits && !p.limitsInQdiscs {
		alias += " kbps=" + formatBandwidth(p.Bandwidth)
	}
	return alias
}

// checkAlias fails if the kernel would refuse the alias. One without limits always fits.
func (p Pod) checkAlias() error {
	excess := len(p.alias()) - maxAliasLength
	if excess > 0 {
		return fmt.Errorf("pod %s: %w; its link's alias would be %d bytes over the limit", p.Name, ErrNameTooLong, excess)
	}
	return nil
}

// FromAlias returns the pod that a link's alias describes, if it describes one.
func FromAlias(link, alias string) (Pod, bool) {
	pod := Pod{
		Link:   link,
		holder: api.Attachment{ContainerID: link, IfName: restoredIfName},
	}
	for word := range strings.FieldsSeq(alias) {
		key, value, _ := strings.Cut(word, "=")
		switch key {
		case "mtu":
			pod.MTU, _ = strconv.Atoi(value)
		case "pod":
			pod.Name = value
		case "kbps":
			pod.Bandwidth = parseBandwidth(value)
		case "addrs":
			addrs, ok := parseAddresses(value)
			if !ok {
				return Pod{}, false
			}
			pod.Addresses = append(pod.Addresses, addrs...)
		}
	}
	slices.SortFunc(pod.Addresses, netip.Addr.Compare)
	complete := pod.MTU > 0 && onePerFamily(pod.Addresses)
	return pod, complete && IsLink(link)
}

func parseAddresses(list string) ([]netip.Addr, bool) {
	var addrs []netip.Addr
	for text := range strings.SplitSeq(list, ",") {
		addr, err := netip.ParseAddr(text)
		if err != nil || addr.Zone() != "" || addr.Is4In6() {
			return nil, false
		}
		addrs = append(addrs, addr)
	}
	return addrs, true
}

// onePerFamily reports whether sorted addresses can be those of one pod.
func onePerFamily(addrs []netip.Addr) bool {
	switch len(addrs) {
	case 1:
		return true
	case 2:
		return addrs[0].Is4() && addrs[1].Is6()
	}
	return false
}
