package inspect

import (
	"time"

	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/plait-net/plait/pkg/api"
)

// wireGuardDevice is what may be shown of the node's device. It has no place for a private or a preshared key.
type wireGuardDevice struct {
	PublicKey string          `json:"publicKey"`
	Port      int             `json:"port"`
	Peers     []wireGuardPeer `json:"peers"`
}

type wireGuardPeer struct {
	PublicKey     string    `json:"publicKey"`
	Endpoint      string    `json:"endpoint,omitempty"`
	AllowedIPs    []string  `json:"allowedIPs"`
	LastHandshake time.Time `json:"lastHandshake,omitzero"`
	SentBytes     int64     `json:"sentBytes"`
	ReceivedBytes int64     `json:"receivedBytes"`
}

func readWireGuard() (wireGuardDevice, error) {
	client, err := wgctrl.New()
	if err != nil {
		return wireGuardDevice{}, err
	}
	defer client.Close()
	found, err := client.Device(api.WireGuard)
	if err != nil {
		return wireGuardDevice{}, err
	}
	device := wireGuardDevice{PublicKey: found.PublicKey.String(), Port: found.ListenPort}
	for _, peer := range found.Peers {
		device.Peers = append(device.Peers, publicPartOf(peer))
	}
	return device, nil
}

func publicPartOf(found wgtypes.Peer) wireGuardPeer {
	peer := wireGuardPeer{
		PublicKey:     found.PublicKey.String(),
		LastHandshake: found.LastHandshakeTime,
		SentBytes:     found.TransmitBytes,
		ReceivedBytes: found.ReceiveBytes,
	}
	if found.Endpoint != nil {
		peer.Endpoint = found.Endpoint.String()
	}
	for _, subnet := range found.AllowedIPs {
		peer.AllowedIPs = append(peer.AllowedIPs, subnet.String())
	}
	return peer
}
