package api

import (
	"context"
	"net/http"
)

// The devices that a node has only while a setting needs them.
const (
	// Direct is the port through which the switch reaches the peers on the node's own link.
	Direct = "plait-direct"
	// Encrypted is the port through which it reaches the device WireGuard.
	Encrypted = "plait-crypt"
	WireGuard = "plait-wg0"
)

// WireGuardPort is the UDP port of that device on every node.
const WireGuardPort = 51872

// The paths to a peer. Any other is a tunnel's type and port, such as vxlan:4789.
const (
	PathDirect    = "direct"
	PathWireGuard = "wireguard"
	PathFlannel   = "flannel"
)

// Path is how a node reaches one of a peer's subnets.
type Path struct {
	// Via is one of the constants above, or a tunnel.
	Via string `json:"via"`
	// MTU is the size of the largest packet that is sent that way.
	MTU int `json:"mtu"`
	// Change says what the path is waiting for. It is "" if the path is as the settings ask.
	Change string `json:"change,omitempty"`
	// Unencrypted is true if this node's settings ask for encryption, and plaintext is still sent or accepted.
	Unencrypted bool `json:"unencrypted,omitempty"`
}

// Key is the answer to POST /v1/rotate-key.
type Key struct {
	// PublicKey is the node's new one, in base64.
	PublicKey string `json:"publicKey"`
}

// RotateKey has the agent replace its WireGuard key.
func (c *Client) RotateKey(ctx context.Context) (key Key, err error) {
	err = c.call(ctx, http.MethodPost, "/v1/rotate-key", nil, &key)
	return key, err
}
