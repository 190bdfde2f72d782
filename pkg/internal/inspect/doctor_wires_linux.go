package inspect

import (
	"net"
	"slices"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// checkDirect checks what direct routing needs on this node.
func (d *doctor) checkDirect() {
	status, err := d.status()
	isOn := status.MAC != "" || err != nil && slices.Contains(d.wires(), api.Direct)
	if !isOn {
		d.pass("direct routing is off")
		return
	}
	d.checkWire(api.Direct, host.DirectTable)
	d.pass("%s and the nftables table netdev %s are in place", api.Direct, host.DirectTable)
}

// checkWire checks a port, and the table that passes its frames on.
func (d *doctor) checkWire(port, table string) {
	switch state, exists := d.bridgeState().Ports[port]; {
	case !exists:
		d.fail(d.repairRemedy(), "%s is not a port of bridge %s", port, api.Bridge)
	case state.Error != "":
		d.fail(d.repairRemedy(), "Open vSwitch cannot open %s: %s", port, state.Error)
	default:
		d.checkLinkIsUp(port)
	}
	// The kernel takes a lost device's chain out of the table.
	if d.notPassed[d.current] {
		return
	}
	if err := nft.VerifyNetdev(table); err != nil {
		d.fail(d.repairRemedy(), "%v, so nothing passes through %s", err, port)
	}
}

func (d *doctor) checkLinkIsUp(name string) {
	switch link, err := net.InterfaceByName(name); {
	case err != nil:
		d.fail(d.repairRemedy(), "the device %s is missing", name)
	case link.Flags&net.FlagUp == 0:
		d.fail(d.repairRemedy(), "the device %s is down", name)
	}
}

// checkWireGuard checks what encryption needs on this node.
func (d *doctor) checkWireGuard() {
	status, err := d.status()
	isOn := status.PublicKey != "" || err != nil && slices.Contains(d.wires(), api.Encrypted)
	if !isOn {
		d.pass("the node has no key")
		return
	}
	d.checkLinkIsUp(api.WireGuard)
	d.checkWire(api.Encrypted, host.WireGuardTable)
	if d.notPassed[d.current] {
		return
	}
	device, err := readWireGuard()
	if err != nil {
		d.unknown("cannot read %s: %v", api.WireGuard, err)
		return
	}
	if device.Port != api.WireGuardPort {
		d.fail(d.repairRemedy(), "%s listens on UDP %d in place of %d", api.WireGuard, device.Port, api.WireGuardPort)
	}
	if members, err := d.members(); err == nil {
		d.checkOwnKey(device, members)
		d.checkWireGuardPeers(device, members)
	}
	d.pass("%s is up, with the public key %s and %d peers", api.WireGuard, device.PublicKey, len(device.Peers))
}

func (d *doctor) checkOwnKey(device wireGuardDevice, members []api.Node) {
	status := d.agentStatus()
	if device.PublicKey != status.PublicKey {
		d.fail(d.repairRemedy(), "%s has the public key %s, and the agent %s", api.WireGuard, device.PublicKey, status.PublicKey)
		return
	}
	for _, member := range members {
		if member.Name != status.Node || member.PublicKey == device.PublicKey {
			continue
		}
		remedy := "with a nodes file, make that this node's publicKey in each node's file; " +
			"otherwise the agent's log says why it cannot annotate its Node"
		d.fail(remedy, "%s has the public key %s, but peers are told %q", api.WireGuard, device.PublicKey, member.PublicKey)
	}
}

// checkWireGuardPeers checks that the device knows each node that has a key. One that is being turned off need not.
func (d *doctor) checkWireGuardPeers(device wireGuardDevice, members []api.Node) {
	if !AsksForEncryption(d.agentStatus()) {
		return
	}
	known := map[string]bool{}
	for _, peer := range device.Peers {
		known[peer.PublicKey] = true
	}
	var missing []string
	for _, peer := range d.peersAmong(members) {
		if peer.PublicKey != "" && !known[peer.PublicKey] {
			missing = append(missing, peer.Name)
		}
	}
	if len(missing) > 0 {
		d.fail(d.repairRemedy(), "%s lacks the keys of %d nodes, such as %s", api.WireGuard, len(missing), missing[0])
	}
}
