package inspect

import (
	"fmt"
	"strings"

	"github.com/plait-net/plait/pkg/api"
)

// AnnouncedTunnel returns a node's tunnel in the form of api.AnnotationTunnel.
func AnnouncedTunnel(status api.Status) string {
	return fmt.Sprintf("%s:%d", status.Tunnel, status.TunnelPort)
}

// AsksForEncryption reports whether the settings in force do. It says nothing of what is encrypted.
func AsksForEncryption(status api.Status) bool { return status.Settings["encryption"] == "wireguard" }

// DescribePath names an api.Path.Via in a sentence. It takes "" for a tunnel of which no more is known.
func DescribePath(via string) string {
	switch via {
	case api.PathDirect:
		return "direct routing"
	case api.PathWireGuard:
		return "WireGuard"
	case api.PathFlannel:
		return "flannel's tunnel"
	case "":
		return "the tunnel"
	}
	return "the tunnel " + strings.TrimSuffix(via, ":0") // GRE has no port
}

// IsOwnTunnel reports whether an api.Path.Via is one of Plait's tunnels.
func IsOwnTunnel(via string) bool {
	return via != api.PathDirect && via != api.PathWireGuard && via != api.PathFlannel
}
