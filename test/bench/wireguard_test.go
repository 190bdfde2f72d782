//go:build bench

// This part needs the kernel datapath and WireGuard. It is a test so that test/kernel/run.sh can take it into QEMU.

package main

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"

	"go4.org/netipx"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(lab.Release, m.Run)) }

func TestWireGuardPeers(t *testing.T) {
	b := &bench{Script: new(lab.Script), rounds: 3}
	if b.Run(b.wireGuard) != 0 {
		t.Fail()
	}
}

// wireGuard has 5,000 peers with keys become known at one moment. Each gets a handshake once the device has it.
func (b *bench) wireGuard() {
	if lab.Slow() {
		fmt.Println("These times are from QEMU's emulated processor. Compare them only with each other.")
	}
	l := lab.New(b, lab.Spec{Flags: debug})
	n := l.AddNode("east")
	members, configs := b.withKeys(lab.Phantoms(0, peers))
	var plain, inSwitch, inDevice, memory samples
	for range b.rounds {
		plain = append(plain, b.plainWgctrl(n, configs))

		l.Replace(n.Member)
		n.StartAgent("--encryption=wireguard")
		n.WaitStatus("encrypts", func(s api.Status) error {
			return lab.Expect(s.Ready && s.PublicKey != "", "it does not: %s %v", s.Reason, s.Warnings)
		})
		offset := len(n.Agent.Log())
		took := b.join(n, peers, func() { l.Replace(append(slices.Clone(members), n.Member)...) })
		committed := b.logged(n, offset, peersCommitted(peers))
		configured := b.logged(n, offset, fmt.Sprintf(`updated the encryption.*changed %d peers`, peers))
		inSwitch = append(inSwitch, took)
		inDevice = append(inDevice, took+milliseconds(configured.Sub(committed)))
		memory = append(memory, b.peak(n))
		// No peer answers, and repeating 5,000 handshakes would take all of an emulated processor.
		n.Agent.Stop(syscall.SIGKILL)
		n.Run("ip link set %s down", api.WireGuard)
		b.verifyDevice(n, api.WireGuard)
		b.verifyWire(n, flows.WireEncrypted, peers)
		uninstall(n)
	}
	floor := show("5,000 WireGuard peers: one plain wgctrl call", "ms", plain)
	show("5,000 WireGuard peers: Plait, from known until in the switch", "ms", inSwitch)
	plait := show("5,000 WireGuard peers: Plait, from known until in the device", "ms", inDevice)
	show("5,000 WireGuard peers: Plait, times the plain call", "", samples{plait / floor})
	show("5,000 WireGuard peers from a nodes file: peak memory", "MiB", memory)
}

// withKeys gives each member a key, and returns the same peers for wgctrl.
func (b *bench) withKeys(members []lab.Member) ([]lab.Member, []wgtypes.PeerConfig) {
	configs := make([]wgtypes.PeerConfig, len(members))
	for i, m := range members {
		key, err := wgtypes.GenerateKey() // random bytes serve as a public key
		lab.Must(b, err)
		members[i].PublicKey = key.String()
		configs[i] = wgtypes.PeerConfig{
			PublicKey:  key,
			Endpoint:   net.UDPAddrFromAddrPort(netip.AddrPortFrom(m.Address, api.WireGuardPort)),
			AllowedIPs: []net.IPNet{*netipx.PrefixIPNet(m.Subnets[0])},
		}
	}
	return members, configs
}

// plainWgctrl returns the milliseconds of one call, on a device that is up and has its key, as the agent's has.
func (b *bench) plainWgctrl(n *lab.Node, configs []wgtypes.PeerConfig) (took float64) {
	const device = "plain-wg"
	key, err := wgtypes.GeneratePrivateKey()
	lab.Must(b, err)
	n.Run("ip link add %s up type wireguard", device)
	b.withWgctrl(n, func(client *wgctrl.Client) error {
		return client.ConfigureDevice(device, wgtypes.Config{PrivateKey: &key})
	})
	b.quiet(n)
	b.withWgctrl(n, func(client *wgctrl.Client) (err error) {
		took = timed(func() { err = client.ConfigureDevice(device, wgtypes.Config{Peers: configs}) })
		return err
	})
	b.verifyDevice(n, device)
	n.Run("ip link delete %s", device)
	return took
}

func (b *bench) verifyDevice(n *lab.Node, name string) {
	b.withWgctrl(n, func(client *wgctrl.Client) error {
		device, err := client.Device(name)
		if err != nil {
			return err
		}
		return lab.Expect(len(device.Peers) == peers, "%s has %d peers", name, len(device.Peers))
	})
}

func (b *bench) withWgctrl(n *lab.Node, f func(*wgctrl.Client) error) {
	lab.Must(b, n.Do(func() error {
		client, err := wgctrl.New()
		if err != nil {
			return err
		}
		defer client.Close()
		return f(client)
	}))
}
