package config

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// hostServices names the UDP ports that a host cannot do without. Other low ports, such as 443, serve to pass firewalls.
var hostServices = map[int]string{53: "DNS", 67: "DHCP", 68: "DHCP", 123: "NTP", 546: "DHCPv6", 547: "DHCPv6"}

// systemPortFault explains why a tunnel should not have the port of such a service, if a layer gives it one.
func systemPortFault(l layer, setting string) (port int, fault yamlfile.Fault, found bool) {
	port, _ = strconv.Atoi(l["tunnelPort"])
	service, found := hostServices[port]
	if !found {
		return 0, yamlfile.Fault{}, false
	}
	return port, yamlfile.Fault{
		Problem: fmt.Sprintf("%s %d is the port of a well-known service, %s, "+
			"and the tunnel would take that service's packets on every node", setting, port, service),
		Hint: fmt.Sprintf("use another port, or insist on it in the settings file with "+
			"tunnelPort: %d and confirm: [tunnelPort=%[1]d]", port),
	}, true
}

// PortFault returns what is wrong with --tunnel-port, and whether that is tolerated since the node has the port already.
func (f *Flags) PortFault() (tolerated bool, err error) {
	port, fault, found := systemPortFault(f.settings, "--tunnel-port")
	if !found {
		return false, nil
	}
	return f.hasPort(port), fault
}

// portFaults returns what is wrong with the file's tunnelPort. If the node has that port already, it is tolerated instead.
func (f *Flags) portFaults(parsed *file) yamlfile.Faults {
	port, fault, found := systemPortFault(parsed.settings, "tunnelPort")
	if !found || slices.Contains(parsed.confirmed, fmt.Sprint("tunnelPort=", port)) {
		return nil
	}
	fault.Line = parsed.lines["tunnelPort"]
	if f.hasPort(port) {
		parsed.tolerated = append(parsed.tolerated, fault)
		return nil
	}
	return yamlfile.Faults{fault}
}

// hasPort reports whether the node's tunnel has a port already. The first release took any.
func (f *Flags) hasPort(port int) bool {
	if f.BridgeHasPort == nil {
		return false
	}
	stored, _, _ := readSaved(f.SavedFile())
	return stored.Fixed["tunnelPort"] == strconv.Itoa(port) || f.BridgeHasPort(port)
}
