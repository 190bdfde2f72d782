package inspect

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/plait-net/plait/pkg/api"
)

const (
	// changePatience is how long a path may wait before that is a finding. Two agents agree within a second or two.
	changePatience = 4 * time.Second
	changePoll     = 250 * time.Millisecond
)

// The words by which the agent's messages are recognised.
const (
	encryptionRefused = "encryption is refused"
	// These are from api.Path.Change.
	onlyTunnelDiffers = "it has the tunnel"
	silentOnLink      = "to answer on the link"
	silentOnWireGuard = "to answer through WireGuard"
	leavesEncryption  = "is turning encryption off"
)

func refusesEncryption(warning string) bool { return strings.Contains(warning, encryptionRefused) }

// checkPaths reports the peers whose path is not as the settings ask.
func (d *doctor) checkPaths() {
	status := d.agentStatus()
	if i := slices.IndexFunc(status.Warnings, refusesEncryption); i >= 0 {
		d.fail("remove that cause, or set encryption: none", "%s", status.Warnings[i])
		return
	}
	peers, err := d.lastingWaits()
	if err != nil {
		d.unknown("cannot list the nodes: %v", err)
		return
	}
	for _, peer := range peers[:min(len(peers), maxNodesListed)] {
		d.reportWait(peer)
	}
	if unlisted := len(peers) - maxNodesListed; unlisted > 0 {
		report := d.note
		if slices.ContainsFunc(peers[maxNodesListed:], isUnencrypted) {
			report = d.fail
		}
		report("plaitctl nodes lists them", "%d more peers are not reached as the settings ask", unlisted)
	}
	d.pass("each peer is reached as the settings ask")
}

// lastingWaits returns the peers that are waited for, and still are after changePatience. Unencrypted ones come first.
func (d *doctor) lastingWaits() ([]api.Node, error) {
	members, err := d.members()
	waiting := slices.DeleteFunc(d.peersAmong(members), isSettled)
	deadline := time.Now().Add(changePatience)
	for err == nil && len(waiting) > 0 && time.Now().Before(deadline) {
		time.Sleep(changePoll)
		members, err = d.fetchMembers()
		waiting = slices.DeleteFunc(d.peersAmong(members), isSettled)
	}
	encrypted := slices.DeleteFunc(slices.Clone(waiting), isUnencrypted)
	unencrypted := slices.DeleteFunc(waiting, func(peer api.Node) bool { return !isUnencrypted(peer) })
	return append(unencrypted, encrypted...), err
}

func isUnencrypted(peer api.Node) bool {
	return slices.ContainsFunc(peer.Paths, func(path api.Path) bool { return path.Unencrypted })
}

// changeOf returns what the first of a peer's paths that waits is waiting for, or "".
func changeOf(peer api.Node) string {
	for _, path := range peer.Paths {
		if path.Change != "" {
			return path.Change
		}
	}
	return ""
}

// isSettled takes another tunnel for settled, since checkPeerSettings reports that.
func isSettled(peer api.Node) bool {
	change := changeOf(peer)
	return !isUnencrypted(peer) && (change == "" || strings.HasPrefix(change, onlyTunnelDiffers))
}

func (d *doctor) reportWait(peer api.Node) {
	change := changeOf(peer)
	plaintext := fmt.Sprintf("traffic with %s is not encrypted: %s", peer.Name, change)
	waiting := fmt.Sprintf("%s is still reached by %s: %s", peer.Name, DescribePath(peer.Paths[0].Via), change)
	allowWireGuard := "allow " + trafficOf(api.PathWireGuard) + " both ways between the two, and run plaitctl doctor there"
	switch {
	case isUnencrypted(peer) && (peer.PublicKey == "" || strings.Contains(change, leavesEncryption)):
		remedy := "give that node encryption: wireguard, and with a nodes file its publicKey; " +
			"plaitctl status there says if it refuses the setting"
		d.failPeer(peer.Name, remedy, "%s", plaintext)
	case isUnencrypted(peer):
		d.failPeer(peer.Name, allowWireGuard, "%s", plaintext)
	case strings.Contains(change, silentOnWireGuard):
		d.failPeer(peer.Name, allowWireGuard, "%s", waiting)
	case strings.Contains(change, silentOnLink):
		remedy := "run plaitctl doctor there; if that finds no other fault, the link does not pass pods' addresses: " +
			"turn off its check of source addresses, or set directRouting: false"
		d.failPeer(peer.Name, remedy, "%s", waiting)
	case peer.Paths[0].Via == api.PathFlannel:
		d.note("this ends when that node moves to Plait", "%s", waiting)
	default:
		d.note("give all nodes the same settings, and run plaitctl doctor there", "%s", waiting)
	}
}

// checkPeerSettings compares the tunnel and the MTU that each peer announces with this node's.
func (d *doctor) checkPeerSettings() {
	// The switch knows the peers too, but not what they announce.
	members, err := d.members()
	if err != nil {
		d.unknown("cannot list the nodes: %v", err)
		return
	}
	status := d.agentStatus()
	peers := d.peersAmong(members)
	reported := 0
	silent := 0
	for _, peer := range peers {
		switch {
		case peer.Tunnel == "":
			silent++
		case reported == maxNodesListed:
			// The rest are not listed.
		case usesOtherTunnel(status, peer):
			reported++
			d.reportOtherTunnel(status, peer)
		case peer.MTU != 0 && peer.MTU != status.MTU:
			reported++
			d.reportOtherMTU(status, peer)
		}
	}
	d.pass("%d peers announce the same tunnel and MTU, and %d announce none", len(peers)-silent, silent)
}

func (d *doctor) reportOtherTunnel(status api.Status, peer api.Node) {
	detail := fmt.Sprintf("%s uses the tunnel %s, and this node %s", peer.Name, peer.Tunnel, AnnouncedTunnel(status))
	if hasNoPath(status, peer) {
		d.failPeer(peer.Name, "give all nodes the same tunnel, and restart their agents", "%s", detail)
		return
	}
	d.note("both work; the old tunnel closes once all nodes have the same", "%s", detail)
}

func (d *doctor) reportOtherMTU(status api.Status, peer api.Node) {
	detail := fmt.Sprintf("pods on %s have the MTU %d, and here %d", peer.Name, peer.MTU, status.MTU)
	// An agent that gives no paths is of a release that has no limits by destination.
	if len(peer.Paths) == 0 {
		d.failPeer(peer.Name, "set mtu to the smaller one on all nodes", "%s, so large datagrams are lost between them", detail)
		return
	}
	d.note("larger packets are fragmented, or answered as too big; one mtu on all nodes spares them that", "%s", detail)
}

// usesOtherTunnel reports whether a peer is known to have another tunnel than this node.
func usesOtherTunnel(self api.Status, peer api.Node) bool {
	bothKnown := self.Tunnel != "" && peer.Tunnel != ""
	return bothKnown && peer.Tunnel != AnnouncedTunnel(self)
}

// hasNoPath reports whether a peer has a tunnel that this node has not opened, and is reached in no other way.
func hasNoPath(self api.Status, peer api.Node) bool {
	needsNoTunnel := func(path api.Path) bool { return path.Via == api.PathDirect || path.Via == api.PathWireGuard }
	isOpen := slices.Contains(self.Tunnels, peer.Tunnel)
	return usesOtherTunnel(self, peer) && !isOpen && !slices.ContainsFunc(peer.Paths, needsNoTunnel)
}
