package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// pathRows returns the rows of a status that say how the node reaches its peers.
func pathRows(s api.Status) [][]string {
	rows := [][]string{
		{"Tunnel", describeTunnels(s)},
		{"Encryption", describeEncryption(s)},
	}
	if s.MAC != "" {
		rows = append(rows, []string{"Direct routing", "with the MAC " + s.MAC})
	}
	return append(rows, []string{"Peers", describePeers(s)})
}

func describeTunnels(s api.Status) string {
	own := inspect.AnnouncedTunnel(s)
	text := fmt.Sprintf("%s from %s", pathName(own), s.Address)
	var others []string
	for _, tunnel := range s.Tunnels {
		if tunnel != own {
			others = append(others, pathName(tunnel))
		}
	}
	if len(others) > 0 {
		text += "; also open: " + strings.Join(others, ", ")
	}
	return text
}

// describeEncryption goes by the paths that are in use, since the setting alone protects nothing.
func describeEncryption(s api.Status) string {
	if s.PublicKey == "" && s.UnencryptedPeers > 0 {
		return "none, although the settings ask for it"
	}
	if s.PublicKey == "" {
		return "none"
	}
	var state string
	switch encrypted := s.PeersByPath[api.PathWireGuard]; {
	case !inspect.AsksForEncryption(s):
		state = "being turned off"
	case s.Peers == 0:
		state = "WireGuard, with no peer yet"
	case s.UnencryptedPeers > 0 || encrypted == 0:
		protected := min(encrypted, s.Peers-s.UnencryptedPeers)
		state = fmt.Sprintf("incomplete: WireGuard protects %d of %d subnets of peers", protected, s.Peers)
	default:
		state = "WireGuard to all peers"
	}
	return state + "; public key " + s.PublicKey
}

func describePeers(s api.Status) string {
	text := fmt.Sprintf("%d subnets", s.Peers)
	if len(s.PeersByPath) > 0 {
		text += ": " + countsByPath(s.PeersByPath)
	}
	return text
}

// countsByPath returns text such as "5 direct, 2 vxlan:4789", with the largest count first.
func countsByPath(counts map[string]int) string {
	paths := slices.SortedFunc(maps.Keys(counts), func(a, b string) int {
		return cmp.Or(cmp.Compare(counts[b], counts[a]), cmp.Compare(a, b))
	})
	var parts []string
	for _, via := range paths {
		parts = append(parts, fmt.Sprintf("%d %s", counts[via], pathName(via)))
	}
	return strings.Join(parts, ", ")
}

// pathName returns an api.Path.Via for people. GRE has no port.
func pathName(via string) string { return strings.TrimSuffix(via, ":0") }
