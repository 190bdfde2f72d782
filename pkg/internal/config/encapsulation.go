package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// Tunnel is a type of tunnel.
type Tunnel string

// The tunnels.
const (
	VXLAN  Tunnel = "vxlan"
	GRE    Tunnel = "gre"
	Geneve Tunnel = "geneve"
)

// The UDP ports that IANA has assigned.
const (
	vxlanPort  = 4789
	genevePort = 6081
)

// Encapsulation is a type of tunnel with its port. The zero value is none.
type Encapsulation struct {
	Tunnel Tunnel
	// Port is the UDP port, or 0 for GRE.
	Port uint16
}

// FlannelVXLAN is the tunnel that flannel uses by default.
var FlannelVXLAN = Encapsulation{Tunnel: VXLAN, Port: 8472}

// encapsulationOf takes a port of 0 for the tunnel's usual one.
func encapsulationOf(tunnel Tunnel, port uint16) Encapsulation {
	switch tunnel {
	case GRE:
		return Encapsulation{Tunnel: GRE}
	case Geneve:
		return Encapsulation{Tunnel: Geneve, Port: cmp.Or(port, genevePort)}
	}
	return Encapsulation{Tunnel: VXLAN, Port: cmp.Or(port, vxlanPort)}
}

// ParseEncapsulation reads what String writes, or a type alone, which stands for its usual port.
func ParseEncapsulation(text string) (Encapsulation, error) {
	name, portText, hasPort := strings.Cut(strings.ToLower(text), ":")
	tunnel := Tunnel(name)
	port, err := strconv.ParseUint(portText, 10, 16)
	known := tunnel == VXLAN || tunnel == Geneve || tunnel == GRE
	if !known || hasPort && err != nil || tunnel == GRE && port != 0 {
		return Encapsulation{}, fmt.Errorf("%.80q is not a tunnel such as vxlan, geneve:6081 or gre", text)
	}
	return encapsulationOf(tunnel, uint16(port)), nil
}

// Detour returns the same type on another port: its usual one, or else the next.
func (e Encapsulation) Detour() Encapsulation {
	detour := encapsulationOf(e.Tunnel, 0)
	if detour == e {
		detour.Port++
	}
	return detour
}

// Valid is false for the zero value.
func (e Encapsulation) Valid() bool { return e.Tunnel != "" }

func (e Encapsulation) String() string { return fmt.Sprintf("%s:%d", e.Tunnel, e.Port) }

// Compare orders by type, and then by port.
func (e Encapsulation) Compare(other Encapsulation) int {
	return cmp.Or(cmp.Compare(e.Tunnel, other.Tunnel), cmp.Compare(e.Port, other.Port))
}

// The sizes of headers, in bytes.
const (
	ethernetHeader = 14
	ipv4Header     = 20
	ipv6Header     = 40
	udpHeader      = 8
	// tunnelHeader is that of VXLAN, of Geneve without options, and of GRE with a key.
	tunnelHeader = 8
	// wireGuardHeader includes the authentication tag.
	wireGuardHeader = 32
)

// Overhead returns how many bytes the tunnel adds to a packet that it sends from addr.
func (e Encapsulation) Overhead(addr netip.Addr) int {
	overhead := ipHeader(addr) + tunnelHeader + ethernetHeader
	if e.Tunnel != GRE {
		overhead += udpHeader
	}
	return overhead
}

// WireGuardOverhead returns the same for WireGuard.
func WireGuardOverhead(addr netip.Addr) int { return ipHeader(addr) + udpHeader + wireGuardHeader }

func ipHeader(addr netip.Addr) int {
	if addr.Is4() {
		return ipv4Header
	}
	return ipv6Header
}
