package cluster

import (
	"encoding/base64"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/config"
)

// MostTunnels is how many tunnels a node can have open at one time.
const MostTunnels = 4

// Offer is what a node announces beyond its tunnel and its MTU. The zero Offer is that of a node
// which receives and sends by that one tunnel alone, as every node of the first release does.
type Offer struct {
	// Receives has the tunnels that it has open. It keeps each open until it has seen itself withdraw it.
	Receives Tunnels
	// Sends has the tunnels that it may be using. It uses none before it has seen itself announce it.
	Sends Tunnels
	// MAC is that of its link, while it takes packets without a tunnel.
	MAC openflow.MAC
	// Key is its public key, while it takes packets through WireGuard.
	Key Key
	// Direct and WireGuard say how far it has left each of those ways.
	Direct, WireGuard Departure
	// SmallestMTU is that of its running pods, if it is below the MTU of new ones.
	SmallestMTU int
}

// Departure is how far a node has left a way that its settings no longer ask for. It takes packets by that way all the same.
type Departure string

// The steps.
const (
	Staying Departure = ""
	// Leaving takes every peer's packets by the other ways too.
	Leaving Departure = "leaving"
	// Left also sends to no peer by that way.
	Left Departure = "left"
)

func parseDeparture(text string) Departure {
	for _, d := range []Departure{Leaving, Left} {
		if text == string(d) {
			return d
		}
	}
	return Staying
}

// Tunnels is a set, in order, with its unused places at the end.
type Tunnels [MostTunnels]config.Encapsulation

// TunnelsOf leaves out the zero value, and what there is no room for.
func TunnelsOf(list ...config.Encapsulation) (set Tunnels) {
	list = slices.DeleteFunc(slices.Clone(list), func(e config.Encapsulation) bool { return !e.Valid() })
	slices.SortFunc(list, config.Encapsulation.Compare)
	copy(set[:], slices.Compact(list))
	return set
}

// Has is false for the zero value.
func (t Tunnels) Has(e config.Encapsulation) bool { return e.Valid() && slices.Contains(t[:], e) }

// List returns the set's members.
func (t Tunnels) List() []config.Encapsulation {
	return slices.DeleteFunc(t[:], func(e config.Encapsulation) bool { return !e.Valid() })
}

func (t Tunnels) String() string {
	var texts []string
	for _, e := range t.List() {
		texts = append(texts, e.String())
	}
	return strings.Join(texts, ",")
}

// Key is a WireGuard public key. The zero value is none.
type Key [32]byte

// Valid is false for the zero value.
func (k Key) Valid() bool { return k != Key{} }

func (k Key) String() string { return base64.StdEncoding.EncodeToString(k[:]) }

func parseKey(text string) (Key, error) {
	data, err := base64.StdEncoding.DecodeString(text)
	if err != nil || len(data) != len(Key{}) {
		return Key{}, fmt.Errorf("%.80q is not a public key as plaitctl status shows it", text)
	}
	return Key(data), nil
}

// ParseMAC reads the address of one Ethernet device.
func ParseMAC(text string) (openflow.MAC, error) {
	const multicastBit = 1
	mac, err := net.ParseMAC(text)
	if err != nil || len(mac) != len(openflow.MAC{}) || mac[0]&multicastBit != 0 {
		return openflow.MAC{}, fmt.Errorf("%.80q is not a MAC address such as 02:00:00:00:00:01", text)
	}
	return openflow.MAC(mac), nil
}

// Annotation returns the offer as words of the form name=value, or "" for the zero Offer.
//
// It names the hash of the node's settings. A release that knows nothing of offers leaves
// this annotation in place after a rollback, but it writes another hash, which voids it.
func (o Offer) Annotation(settingsHash string) string {
	if o == (Offer{}) {
		return ""
	}
	words := []string{"settings=" + settingsHash}
	if o.Receives != (Tunnels{}) {
		words = append(words, "receives="+o.Receives.String(), "sends="+o.Sends.String())
	}
	if o.MAC != (openflow.MAC{}) {
		words = append(words, "mac="+o.MAC.String())
	}
	if o.Key.Valid() {
		words = append(words, "key="+o.Key.String())
	}
	if o.Direct != Staying {
		words = append(words, "direct="+string(o.Direct))
	}
	if o.WireGuard != Staying {
		words = append(words, "wireguard="+string(o.WireGuard))
	}
	if o.SmallestMTU != 0 {
		words = append(words, "smallest-mtu="+strconv.Itoa(o.SmallestMTU))
	}
	return strings.Join(words, " ")
}

// ParseOffer reads an Annotation. It passes over what it does not understand, which may be a later release's.
// It returns nil if nothing is left, or if the annotation is void.
func ParseOffer(annotation, settingsHash string) *Offer {
	var o Offer
	current := false
	for word := range strings.FieldsSeq(annotation) {
		switch name, value, _ := strings.Cut(word, "="); name {
		case "settings":
			current = value == settingsHash
		case "receives":
			o.Receives = parseTunnels(value)
		case "sends":
			o.Sends = parseTunnels(value)
		case "mac":
			o.MAC, _ = ParseMAC(value)
		case "key":
			o.Key, _ = parseKey(value)
		case "direct":
			o.Direct = parseDeparture(value)
		case "wireguard":
			o.WireGuard = parseDeparture(value)
		case "smallest-mtu":
			o.SmallestMTU, _ = strconv.Atoi(value)
		}
	}
	if !current || o == (Offer{}) {
		return nil
	}
	return new(o)
}

func parseTunnels(text string) Tunnels {
	var list []config.Encapsulation
	for part := range strings.SplitSeq(text, ",") {
		if e, err := config.ParseEncapsulation(part); err == nil {
			list = append(list, e)
		}
	}
	return TunnelsOf(list...)
}
