package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

const secret = "a pod's plaintext"

// mustRefuseEncryption checks a node on which it cannot work.
func mustRefuseEncryption(t *testing.T, n *lab.Node, cause string) {
	t.Helper()
	n.WaitWarning("encryption is refused", "not encrypted", cause)
	if s := n.WaitReady(); s.PublicKey != "" || s.Settings["encryption"] != "none" || s.UnencryptedPeers != s.Peers {
		t.Errorf("the agent has the key %q and the setting %s, and counts %d peers as unencrypted",
			s.PublicKey, s.Settings["encryption"], s.UnencryptedPeers)
	}
	lab.Must(t, lab.Holds(metrics(n), fmt.Sprintln("plait_unencrypted_peers", n.Status().Peers)))
}

// whisper sends the secret from some hosts to each address.
func whisper(t *testing.T, to []netip.Addr, from ...*lab.Host) {
	t.Helper()
	for _, h := range from {
		for _, addr := range to {
			// Without a route the host refuses it, which is fine too.
			if conn, err := h.Dial("udp", 0, netip.AddrPortFrom(addr, 9)); err == nil {
				_, _ = conn.Write([]byte(secret))
				lab.Must(t, conn.Close())
			}
		}
	}
}

// mustBeEncrypted fails if the underlay has carried the secret or an address of the pods.
func mustBeEncrypted(t *testing.T, when string, wire *lab.Tap, pods ...*lab.Pod) {
	t.Helper()
	signs := [][]byte{[]byte(secret)}
	for _, pod := range pods {
		// An IPv4 address alone may turn up in ciphertext.
		signs = append(signs, pod.Addresses[1].AsSlice())
	}
	for _, frame := range wire.Frames() {
		if slices.ContainsFunc(signs, func(sign []byte) bool { return bytes.Contains(frame, sign) }) {
			t.Fatalf("%s, the underlay carried %x", when, frame)
		}
	}
	if packets := unwrap(wire.Frames()); len(packets) > 0 {
		t.Fatalf("%s, the underlay carried a tunnel packet from %s", when, packets[0].from)
	}
}

// web ── east ≈≈ WireGuard ≈≈ west ── db
func TestTrafficIsNeverInPlaintextOnceEncryptionIsOn(t *testing.T) {
	t.Parallel()
	l := startConfigured(t, lab.Spec{Families: lab.DualStack}, "", "east", "west")
	east, west := l.Nodes[0], l.Nodes[1]
	web, db := east.Pod("web"), west.Pod("db")
	web.MustReach(db.Addresses...)
	plain := l.Underlay.Tap(east.Port("eth0"))
	whisper(t, db.Addresses, web.Host)
	lab.Eventually(t, "the capture shows plaintext", func() error { return lab.Holds(heard(plain), secret) })
	if !lab.KernelDatapath() {
		configure(east, "encryption: wireguard")
		mustRefuseEncryption(t, east, "needs the kernel datapath")
		web.MustReach(db.Addresses...)
		return
	}

	t.Log("it is refused while another program has the port, and then turns on without loss")
	tr := newTraffic(t)
	tr.between(web, db.Addresses[0])
	east.Run("ip link add other up type vxlan id 9 dstport %d", api.WireGuardPort)
	for _, n := range l.Nodes {
		n.Run("sysctl -qw net.ipv4.conf.all.rp_filter=1")
		configure(n, "encryption: wireguard")
	}
	mustRefuseEncryption(t, east, fmt.Sprint("another program has UDP port ", api.WireGuardPort))
	east.Run("ip link delete other")
	for _, n := range l.Nodes {
		n.WaitWarning("nodes files has publicKey")
	}
	l.ListOffers()
	l.WaitPaths(api.PathWireGuard)
	wire := l.Underlay.Tap(east.Port("eth0"))
	east.RestartAgent(syscall.SIGKILL)
	tr.mustHaveSurvived()
	lab.Must(t, lab.Holds(metrics(east), "plait_unencrypted_peers 0\n"))
	lab.Must(t, lab.Holds(east.Run("ls -l /var/lib/plait/wireguard.key"), "-rw-------"))
	east.MustReach(db.Addresses...)
	mustBeEncrypted(t, "through a restart", wire, web, db)

	t.Log("each fault stops the traffic while no agent repairs it")
	inside := db.Tap("eth0")
	for _, fault := range []string{
		"ip link set plait-wg0 down",
		"ip link delete plait-wg0",
		"nft delete table netdev plait-wireguard",
		"ovs-vsctl del-port plait-crypt",
		"nft flush ruleset; ip rule flush; ip rule add priority 32766 lookup main",
		"ovs-ofctl del-flows plait0 table=40,cookie=0x7003000000000000/0xffff000000000000; ip route flush proto 112; " +
			"ip -6 route flush proto 112",
	} {
		lab.Must(t, east.Client.Pause(lab.Context(t), lab.Patience()))
		east.Run("%s", fault)
		east.Settle()
		whisper(t, db.Addresses, web.Host, east.Host)
		lab.Must(t, east.Client.Pause(lab.Context(t), 0))
		web.MustReach(db.Addresses...)
		mustBeEncrypted(t, "after "+fault, wire, web, db)
		lab.Must(t, lacks(heard(inside), secret))
	}

	t.Log("a new agent with an empty switch and no device starts closed")
	east.Agent.Stop(syscall.SIGKILL)
	east.Run("ovs-ofctl del-flows plait0; ip link delete plait-wg0")
	flood := make(chan struct{})
	go func() {
		defer close(flood)
		for web.Ping(db.Addresses[1], 100) != nil && t.Context().Err() == nil {
			continue
		}
	}()
	east.StartAgent()
	lab.Receive(t, "the ping is answered", flood)
	mustBeEncrypted(t, "after a start from nothing", wire, web, db)

	t.Log("a rotated key works once the peer knows it")
	old := east.Status().PublicKey
	key, err := east.Client.RotateKey(lab.Context(t))
	lab.Must(t, err)
	east.WaitWarning("publicKey", key.PublicKey)
	l.ListOffers()
	web.MustReach(db.Addresses...)
	mustBeEncrypted(t, "through a rotation", wire, web, db)
	lab.Must(t, lab.Expect(key.PublicKey != old, "the key is the same"))

	t.Log("the peer's plaintext is refused")
	from, to := netip.AddrPortFrom(web.Addresses[0], 1000), netip.AddrPortFrom(db.Addresses[0], 9)
	inner := udpFrame(flows.GatewayMAC(), flows.PodMAC(from.Addr()), from, to, "plain")
	vxlan := slices.Concat([]byte{8, 0, 0, 0, 0, 0, 1, 0}, inner)
	outerFrom, outerTo := netip.AddrPortFrom(east.Member.Address, 1000), netip.AddrPortFrom(west.Member.Address, 4789)
	l.Underlay.Tap("br0").Send(udpFrame(west.MAC("eth0"), openflow.MAC{2, 0, 0, 0, 0, 1}, outerFrom, outerTo, string(vxlan)))
	west.WaitDropped("unknown_peer", 1)
	lab.Must(t, lacks(strings.ReplaceAll(heard(inside), "plait ", ""), "plain"))

	t.Log("it turns off without loss, on one node alone")
	tr = newTraffic(t)
	tr.between(web, db.Addresses[1])
	configure(east, "")
	lab.Eventually(t, "east has no device or key", func() error {
		return lacks(east.Run("ip -br link; nft list tables; ls /var/lib/plait"), api.WireGuard, api.Encrypted, "wireguard")
	})
	tr.mustHaveSurvived()
	lab.Must(t, lab.Holds(metrics(west), "plait_unencrypted_peers 2\n"))

	west.Agent.Stop(syscall.SIGTERM)
	west.Run("%s uninstall --node-name west", lab.Program("plaitd"))
	lab.Must(t, lacks(west.Run("nft list tables; ip -br link; ls /var/lib"), "plait"))
}

func TestTrafficOfANodeThatJoinsIsEncryptedFromItsFirstPacket(t *testing.T) {
	t.Parallel()
	spec := lab.Spec{Kubernetes: true, Families: lab.DualStack, IPv6Underlay: true}
	l := startConfigured(t, spec, "encryption: wireguard", "east")
	east := l.Nodes[0]
	if !lab.KernelDatapath() {
		mustRefuseEncryption(t, east, "needs the kernel datapath")
		lab.Must(t, lacks(fmt.Sprint(l.API.Node("east").Annotations), "key="))
		return
	}
	web := east.Pod("web")
	wire := l.Underlay.Tap(east.Port("eth0"))
	west := l.AddNode("west")
	l.Register(west.Member)
	east.WaitPath("west", api.PathWireGuard, "waiting for it to announce a key")
	lab.Eventually(t, "the host knows the new subnets too", func() error {
		v4, v6 := east.Run("ip route get %s", west.Gateways()[0]), east.Run("ip route get %s", west.Gateways()[1])
		return errors.Join(lab.Holds(v4, api.Gateway), lab.Holds(v6, api.Gateway))
	})
	whisper(t, west.Gateways(), web.Host, east.Host)
	configure(west, "encryption: wireguard")
	west.StartAgent()
	west.WaitReady()
	db := west.Pod("db")
	db.MustReach(web.Addresses...)
	lab.Must(t, db.Ping(web.Addresses[0], 1420))
	private := west.Run("cat /var/lib/plait/wireguard.key")
	lab.Must(t, lacks(fmt.Sprint(l.API.Node("west"), west.Status(), west.Agent.Log()), private))

	t.Log("a key is rotated under a stream")
	stream := web.Stream(lab.Echo(db.Addresses[0]))
	key, err := west.Client.RotateKey(lab.Context(t))
	lab.Must(t, err)
	lab.Eventually(t, "the key is announced", func() error {
		return lab.Holds(l.API.Node("west").Annotations[api.AnnotationPaths], key.PublicKey)
	})
	web.MustReach(db.Addresses...)
	lab.Must(t, stream.Stop())

	t.Log("an agent that starts without the API server goes on encrypting")
	tr := newTraffic(t)
	tr.between(web, db.Addresses[1])
	west.Agent.Stop(syscall.SIGKILL)
	gate := west.Gate()
	gate.Cut()
	west.StartAgent()
	west.WaitStatus("has the peers from the switch", func(s api.Status) error {
		return lab.Expect(s.PeersByPath[api.PathWireGuard] == 2 && s.PublicKey == key.PublicKey, "it has %v", s.PeersByPath)
	})
	tr.mustHaveSurvived()
	west.Run("nft flush ruleset")
	web.MustReach(db.Addresses...)
	mustBeEncrypted(t, "at any time", wire, web, db)

	t.Log("with the port blocked, turning it off brings the traffic back")
	gate.Mend()
	l.Underlay.Run("nft 'table bridge wall { chain f { type filter hook forward priority filter; udp dport %d drop; }; }'",
		api.WireGuardPort)
	configure(east, "")
	configure(west, "")
	l.WaitPaths("vxlan:4789")
	web.MustReach(db.Addresses...)
	lab.Eventually(t, "the device is gone", func() error { return lacks(east.Run("ip -br link"), api.WireGuard) })
}
