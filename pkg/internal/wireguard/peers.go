package wireguard

import (
	"net"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
)

// sessionTime is how long WireGuard uses the keys of one handshake.
const sessionTime = 3 * time.Minute

// Peer is another node. WireGuard sends it what is for its subnets, and takes from it only what comes from those.
type Peer struct {
	Key     cluster.Key
	Address netip.Addr
	Subnets []netip.Prefix
}

// peerChanges returns what leads from the device's peers to the wanted ones. A key counts for the first
// that has it, which may be this node: a machine that is cloned with its state folder has another's key.
func peerChanges(have []wgtypes.Peer, want []Peer, own wgtypes.Key) (changes []wgtypes.PeerConfig) {
	existing := make(map[wgtypes.Key]*wgtypes.Peer, len(have))
	for i, peer := range have {
		existing[peer.PublicKey] = &have[i]
	}
	wanted := make(map[wgtypes.Key]bool, len(want))
	wanted[own] = true
	for _, peer := range want {
		key := wgtypes.Key(peer.Key)
		if !wanted[key] && !peer.matches(existing[key]) {
			changes = append(changes, peer.config())
		}
		wanted[key] = true
	}
	// These come last, so that a peer with a new key is never without its subnets.
	for _, peer := range have {
		if !wanted[peer.PublicKey] {
			changes = append(changes, wgtypes.PeerConfig{PublicKey: peer.PublicKey, Remove: true})
		}
	}
	return changes
}

func (p Peer) matches(have *wgtypes.Peer) bool {
	if have == nil || have.PresharedKey != (wgtypes.Key{}) || len(have.AllowedIPs) != len(p.Subnets) {
		return false
	}
	// WireGuard moves the endpoint to wherever the peer's packets come from, which the peer's routes decide.
	inUse := time.Since(have.LastHandshakeTime) < sessionTime
	if !inUse && have.Endpoint.String() != p.endpoint().String() {
		return false
	}
	for _, allowed := range have.AllowedIPs {
		subnet, _ := netipx.FromStdIPNet(&allowed)
		if !slices.Contains(p.Subnets, subnet) {
			return false
		}
	}
	return true
}

func (p Peer) endpoint() *net.UDPAddr {
	return net.UDPAddrFromAddrPort(netip.AddrPortFrom(p.Address, api.WireGuardPort))
}

func (p Peer) config() wgtypes.PeerConfig {
	config := wgtypes.PeerConfig{
		PublicKey:         wgtypes.Key(p.Key),
		PresharedKey:      &wgtypes.Key{},
		Endpoint:          p.endpoint(),
		ReplaceAllowedIPs: true,
	}
	for _, subnet := range p.Subnets {
		config.AllowedIPs = append(config.AllowedIPs, *netipx.PrefixIPNet(subnet))
	}
	return config
}

// doubtMoved has the device's peers that have announced another address count as idle, so that their endpoints are compared.
func (k *Keeper) doubtMoved(have []wgtypes.Peer, want []Peer) {
	moved := map[wgtypes.Key]bool{}
	for _, peer := range want {
		if earlier, known := k.addresses[peer.Key]; known && earlier != peer.Address {
			moved[wgtypes.Key(peer.Key)] = true
		}
	}
	for i, peer := range have {
		if moved[peer.PublicKey] {
			have[i].LastHandshakeTime = time.Time{}
		}
	}
}

func (k *Keeper) rememberAddresses(peers []Peer) {
	k.addresses = make(map[cluster.Key]netip.Addr, len(peers))
	for _, peer := range slices.Backward(peers) {
		k.addresses[peer.Key] = peer.Address
	}
}
