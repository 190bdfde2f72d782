package cli

import (
	"strings"
	"testing"

	"github.com/plait-net/plait/pkg/api"
)

func TestStatusClaimsOnlyTheEncryptionThatIsInForce(t *testing.T) {
	for _, c := range []struct {
		setting, key                  string
		peers, encrypted, unencrypted int
		want                          string
	}{
		{"none", "", 2, 0, 0, "none"},
		{"none", "", 2, 0, 2, "none, although the settings ask for it"},
		{"wireguard", "", 0, 0, 0, "none"},
		{"wireguard", "K", 0, 0, 0, "WireGuard, with no peer yet; public key K"},
		{"wireguard", "K", 3, 1, 2, "incomplete: WireGuard protects 1 of 3 subnets of peers; public key K"},
		// It sends through WireGuard, and still accepts one peer's plaintext.
		{"wireguard", "K", 3, 3, 1, "incomplete: WireGuard protects 2 of 3 subnets of peers; public key K"},
		{"wireguard", "K", 3, 3, 0, "WireGuard to all peers; public key K"},
		{"none", "K", 3, 3, 0, "being turned off; public key K"},
	} {
		got := describeEncryption(api.Status{
			Settings:         map[string]string{"encryption": c.setting},
			PublicKey:        c.key,
			Peers:            c.peers,
			PeersByPath:      map[string]int{api.PathWireGuard: c.encrypted},
			UnencryptedPeers: c.unencrypted,
		})
		if got != c.want {
			t.Errorf("%+v is shown as %q", c, got)
		}
	}
}

func TestNodesSaysHowFarAChangeHasCome(t *testing.T) {
	const waiting = "it has no key"
	plain := api.Path{Via: "gre:0", Change: waiting, Unencrypted: true}
	agent := healthyAgent()
	agent["/v1/nodes"] = []api.Node{
		{Name: "east", Tunnel: "vxlan:4789", PublicKey: "E"},
		{Name: "north", Tunnel: "vxlan:4789", PublicKey: "N", Paths: []api.Path{{Via: api.PathWireGuard}}},
		{Name: "twin", Tunnel: "geneve:6081", Problem: "its subnet is taken"},
		{Name: "west", Tunnel: "gre:0", Paths: []api.Path{plain, plain}},
	}
	out, err := plaitctl(t, "nodes"+fakeNode(t, agent))
	if err != nil {
		t.Fatal(err)
	}
	words := strings.Join(strings.Fields(out), " ")
	for _, want := range []string{
		"north - - vxlan:4789 - wireguard unknown ok",
		"west - - gre - gre unknown unencrypted; " + waiting + " north",
		"the nodes' tunnels are 2 vxlan:4789, 1 gre; 2 of 3 nodes have a WireGuard key; east waits for 1 of its 2 peers.",
	} {
		if !strings.Contains(words, want) {
			t.Errorf("the list lacks %q:\n%s", want, out)
		}
	}
}
