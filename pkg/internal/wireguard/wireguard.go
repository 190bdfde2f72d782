// Package wireguard keeps the node's WireGuard device, with its key and its peers.
package wireguard

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// Device is the device as it should be.
type Device struct {
	MTU   int
	Peers []Peer
	// Complete is false while Peers is not known. The device then keeps those that it has.
	Complete bool
}

// Keeper keeps the device. Only one of Keep and Remove may run at a time.
type Keeper struct {
	// fileMu is taken before mu, which is never held during I/O.
	fileMu  sync.Mutex
	keyFile string

	// addresses has the one that each peer was last wanted at.
	addresses map[cluster.Key]netip.Addr

	mu    sync.Mutex
	key   wgtypes.Key
	state State
}

// State is what the device has.
type State struct {
	// Key is the public one. It is not valid until the device has once worked, and stays valid if the device fails then.
	Key cluster.Key
	// Index tells the device from an earlier one.
	Index int
}

// NewKeeper returns a keeper with the key that an earlier agent has left in a folder, if there is one.
func NewKeeper(stateDir string) *Keeper {
	k := &Keeper{keyFile: keyFile(stateDir)}
	if key, saved := readKey(k.keyFile); saved {
		k.key = key
		k.state.Key = cluster.Key(key.PublicKey())
	}
	return k
}

// State does no I/O.
func (k *Keeper) State() State {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.state
}

// Keep makes the device as it is wanted. connect is called once it is up, to join it to the switch.
// Only when that has worked too is a new key saved, and shown in State.
func (k *Keeper) Keep(want Device, connect func() error, out *keep.Outcome) error {
	link, err := keepLink(want.MTU, out)
	if err != nil {
		return err
	}
	client, err := wgctrl.New()
	if err != nil {
		return err
	}
	defer client.Close()
	have, err := client.Device(api.WireGuard)
	if err != nil {
		return fmt.Errorf("read device %s: %w", api.WireGuard, err)
	}
	key, err := k.privateKey(have.PrivateKey)
	if err != nil {
		return err
	}
	k.doubtMoved(have.Peers, want.Peers)
	if changes, found := differences(have, key, want, out); found {
		if err := client.ConfigureDevice(api.WireGuard, changes); err != nil {
			return explain(fmt.Errorf("configure device %s: %w", api.WireGuard, err))
		}
	}
	k.rememberAddresses(want.Peers)
	if link.Attrs().Flags&net.FlagUp == 0 {
		if err := netlink.LinkSetUp(link); err != nil {
			return explain(fmt.Errorf("set %s up: %w", api.WireGuard, err))
		}
		out.Changed("set %s up", api.WireGuard)
	}
	if err := connect(); err != nil {
		return err
	}
	k.publish(key, link.Attrs().Index, out)
	return nil
}

func explain(err error) error {
	if errors.Is(err, unix.EADDRINUSE) {
		return fmt.Errorf("another program has UDP port %d: %w", api.WireGuardPort, err)
	}
	return err
}

func keepLink(mtu int, out *keep.Outcome) (netlink.Link, error) {
	link, err := netlink.LinkByName(api.WireGuard)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		link, err = addLink(mtu, out)
	}
	switch {
	case err != nil:
		return nil, err
	case link.Type() != "wireguard":
		return nil, fmt.Errorf("a device of type %s has the name %s", link.Type(), api.WireGuard)
	case link.Attrs().MTU != mtu:
		out.Changed("set the MTU of %s to %d", api.WireGuard, mtu)
		return link, netlink.LinkSetMTU(link, mtu)
	}
	return link, nil
}

func addLink(mtu int, out *keep.Outcome) (netlink.Link, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = api.WireGuard
	attrs.MTU = mtu
	err := netlink.LinkAdd(&netlink.Wireguard{LinkAttrs: attrs})
	if errors.Is(err, unix.EOPNOTSUPP) {
		return nil, errors.New(`the kernel has no WireGuard; load its module with "modprobe wireguard"`)
	}
	if err != nil {
		return nil, fmt.Errorf("add device %s: %w", api.WireGuard, err)
	}
	out.Changed("added device %s", api.WireGuard)
	return netlink.LinkByName(api.WireGuard)
}

// differences returns what must be configured, and whether there is anything.
func differences(have *wgtypes.Device, key wgtypes.Key, want Device, out *keep.Outcome) (changes wgtypes.Config, found bool) {
	if have.PrivateKey != key {
		changes.PrivateKey = &key
		out.Changed("set the key of %s", api.WireGuard)
	}
	if have.ListenPort != api.WireGuardPort {
		changes.ListenPort = new(api.WireGuardPort)
		out.Changed("set the port of %s", api.WireGuard)
	}
	if want.Complete {
		changes.Peers = peerChanges(have.Peers, want.Peers, key.PublicKey())
	}
	if len(changes.Peers) > 0 {
		out.Changed("changed %d peers of %s", len(changes.Peers), api.WireGuard)
	}
	return changes, changes.PrivateKey != nil || changes.ListenPort != nil || len(changes.Peers) > 0
}

// Remove deletes the device and the key, if they exist.
func (k *Keeper) Remove(out *keep.Outcome) error {
	link, err := netlink.LinkByName(api.WireGuard)
	if err == nil && link.Type() == "wireguard" {
		if err := netlink.LinkDel(link); err != nil {
			return fmt.Errorf("remove device %s: %w", api.WireGuard, err)
		}
		out.Changed("removed device %s", api.WireGuard)
	}
	return k.forgetKey()
}
