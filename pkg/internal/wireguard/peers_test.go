package wireguard

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/plait-net/plait/pkg/internal/cluster"
)

// peer returns the i-th node, with a key that begins with the given byte.
func peer(i, key byte) Peer {
	return Peer{
		Key:     cluster.Key{key},
		Address: netip.AddrFrom4([4]byte{192, 0, 2, i}),
		Subnets: []netip.Prefix{
			netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", i)),
			netip.MustParsePrefix(fmt.Sprintf("fd00:%d::/64", i)),
		},
	}
}

// inDevice returns the first node as wgctrl reads it, after a change.
func inDevice(change func(*wgtypes.Peer)) []wgtypes.Peer {
	have := wgtypes.Peer{
		PublicKey: wgtypes.Key{1},
		Endpoint:  &net.UDPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 51872},
		AllowedIPs: []net.IPNet{
			{IP: net.ParseIP("fd00:1::"), Mask: net.CIDRMask(64, 128)},
			{IP: net.IP{10, 244, 1, 0}, Mask: net.CIDRMask(24, 32)},
		},
	}
	change(&have)
	return []wgtypes.Peer{have}
}

func describe(t *testing.T, change wgtypes.PeerConfig) string {
	if change.Remove {
		return fmt.Sprint("remove ", change.PublicKey[0])
	}
	if !change.ReplaceAllowedIPs || change.PresharedKey == nil || *change.PresharedKey != (wgtypes.Key{}) {
		t.Errorf("%+v leaves some of what the device has", change)
	}
	text := fmt.Sprint("set ", change.PublicKey[0], " ", change.Endpoint)
	for _, allowed := range change.AllowedIPs {
		text += " " + allowed.String()
	}
	return text
}

func TestOnlyPeersThatDifferAreChanged(t *testing.T) {
	const own = 9
	unchanged := inDevice(func(*wgtypes.Peer) {})
	movedAgo := func(age time.Duration) []wgtypes.Peer {
		return inDevice(func(p *wgtypes.Peer) {
			p.Endpoint.Port++
			p.LastHandshakeTime = time.Now().Add(-age)
		})
	}
	first := []Peer{peer(1, 1)}
	setFirst := []string{"set 1 192.0.2.1:51872 10.244.1.0/24 fd00:1::/64"}
	for _, c := range []struct {
		name    string
		have    []wgtypes.Peer
		want    []Peer
		changes []string
	}{
		{"no change", unchanged, first, nil},
		{"a join", nil, first, setFirst},
		{"a departure", unchanged, nil, []string{"remove 1"}},
		{"a new key", unchanged, []Peer{peer(1, 2)}, []string{"set 2 192.0.2.1:51872 10.244.1.0/24 fd00:1::/64", "remove 1"}},
		{"a lost subnet", inDevice(func(p *wgtypes.Peer) { p.AllowedIPs = p.AllowedIPs[:1] }), first, setFirst},
		{"a wider subnet", inDevice(func(p *wgtypes.Peer) { p.AllowedIPs[0].Mask = net.CIDRMask(32, 128) }), first, setFirst},
		{"a preshared key", inDevice(func(p *wgtypes.Peer) { p.PresharedKey[0] = 1 }), first, setFirst},
		{"no endpoint", inDevice(func(p *wgtypes.Peer) { p.Endpoint = nil }), first, setFirst},
		{"another endpoint that is in use", movedAgo(time.Minute), first, nil},
		{"another endpoint that is idle", movedAgo(sessionTime), first, setFirst},
		{"a clone of a peer", nil, []Peer{peer(1, 1), peer(2, 1)}, setFirst},
		{"a clone of a peer that is set", unchanged, []Peer{peer(1, 1), peer(2, 1)}, nil},
		{"a clone of this node", nil, []Peer{peer(2, own)}, nil},
	} {
		var changes []string
		for _, change := range peerChanges(c.have, c.want, wgtypes.Key{own}) {
			changes = append(changes, describe(t, change))
		}
		if !slices.Equal(changes, c.changes) {
			t.Errorf("%s: got %q, want %q", c.name, changes, c.changes)
		}
	}
}
