package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// The values of sysctls.
const (
	sysctlOff = "0"
	sysctlOn  = "1"
	// acceptRAWhileForwarding makes a link accept router advertisements even though the host is a router.
	acceptRAWhileForwarding = "2"
)

const ipv6Forwarding = "ipv6/conf/all/forwarding"

// sysctl is a kernel setting as it should be.
type sysctl struct {
	// path is below /proc/sys/net.
	path  string
	value string
}

func (g Gateway) keepSysctls(out *keep.Outcome) error {
	wanted, err := g.wantedSysctls()
	if err != nil {
		return err
	}
	for _, s := range wanted {
		if g.readSysctl(s.path) == s.value {
			continue
		}
		name := "net." + strings.ReplaceAll(s.path, "/", ".")
		if err := os.WriteFile(g.sysctlFile(s.path), []byte(s.value), 0); err != nil {
			return fmt.Errorf("set %s to %s: %w", name, s.value, err)
		}
		out.Changed("set %s to %s", name, s.value)
	}
	return nil
}

// wantedSysctls returns the sysctls that let the host forward, in the order in which they must be set.
func (g Gateway) wantedSysctls() ([]sysctl, error) {
	var wanted []sysctl
	for _, subnet := range g.Subnets {
		if subnet.Addr().Is4() {
			wanted = append(wanted,
				sysctl{"ipv4/ip_forward", sysctlOn},
				sysctl{"ipv4/conf/" + api.Gateway + "/forwarding", sysctlOn})
			continue
		}
		if _, err := os.Stat(g.sysctlFile("ipv6")); errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("the node has the subnet %s, but IPv6 is turned off in its kernel", subnet)
		}
		wanted = append(wanted, g.acceptRASysctls()...)
		wanted = append(wanted,
			sysctl{ipv6Forwarding, sysctlOn},
			sysctl{"ipv6/conf/" + api.Gateway + "/disable_ipv6", sysctlOff})
	}
	return wanted, nil
}

// acceptRASysctls returns what must be set before IPv6 forwarding is turned on.
// A router ignores advertisements unless told otherwise, so the host would lose its default route.
func (g Gateway) acceptRASysctls() []sysctl {
	if g.readSysctl(ipv6Forwarding) == sysctlOn {
		return nil
	}
	var wanted []sysctl
	for _, name := range linksWithAdvertisedRoutes() {
		path := "ipv6/conf/" + name + "/accept_ra"
		if g.readSysctl(path) == sysctlOn {
			wanted = append(wanted, sysctl{path, acceptRAWhileForwarding})
		}
	}
	return wanted
}

// linksWithAdvertisedRoutes names the links that have a route from a router advertisement.
func linksWithAdvertisedRoutes() []string {
	filter := &netlink.Route{Protocol: unix.RTPROT_RA}
	routes, _ := netlink.RouteListFiltered(netlink.FAMILY_V6, filter, netlink.RT_FILTER_PROTOCOL)
	var names []string
	for _, route := range routes {
		if link, err := netlink.LinkByIndex(route.LinkIndex); err == nil {
			names = append(names, link.Attrs().Name)
		}
	}
	return names
}

func (g Gateway) sysctlFile(path string) string {
	return filepath.Join(g.Root, "proc/sys/net", path)
}

// readSysctl returns "" for one that cannot be read.
func (g Gateway) readSysctl(path string) string {
	text, _ := os.ReadFile(g.sysctlFile(path))
	return strings.TrimSpace(string(text))
}
