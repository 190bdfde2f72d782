package cluster

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/utils/ptr"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/config"
)

var (
	vxlan  = config.Encapsulation{Tunnel: config.VXLAN, Port: 4789}
	geneve = config.Encapsulation{Tunnel: config.Geneve, Port: 6081}
	gre    = config.Encapsulation{Tunnel: config.GRE}

	fullOffer = Offer{
		Receives:    TunnelsOf(vxlan, gre, geneve),
		Sends:       TunnelsOf(vxlan, gre),
		MAC:         openflow.MAC{2, 0, 0, 0, 0, 0xab},
		Key:         Key{0xfb, 0xff},
		SmallestMTU: 1400,
	}
)

const (
	keyText = "+/8AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="
	// Agents of other releases read and write this.
	fullAnnotation = "settings=abc receives=geneve:6081,gre:0,vxlan:4789 sends=gre:0,vxlan:4789 " +
		"mac=02:00:00:00:00:ab key=" + keyText + " smallest-mtu=1400"
)

func TestOfferIsReadAsItWasWritten(t *testing.T) {
	if text := fullOffer.Annotation("abc"); text != fullAnnotation {
		t.Errorf("the annotation is %q", text)
	}
	if text := (Offer{}).Annotation("abc"); text != "" {
		t.Errorf("an empty offer has the annotation %q", text)
	}
	for _, offer := range []Offer{
		fullOffer, {Receives: TunnelsOf(gre)}, {MAC: fullOffer.MAC}, {Key: fullOffer.Key}, {SmallestMTU: 1280},
	} {
		// A node has no hash until its settings are first in force.
		for _, hash := range []string{"abc", ""} {
			if read := ParseOffer(offer.Annotation(hash), hash); !ptr.Equal(read, &offer) {
				t.Errorf("%q is read as %+v", offer.Annotation(hash), read)
			}
		}
	}
}

func TestAnnotationIsVoidUnlessItNamesTheNodesSettings(t *testing.T) {
	for _, c := range []struct{ annotation, hash string }{
		{fullAnnotation, "abd"}, {fullAnnotation, ""}, {"smallest-mtu=1400", "abc"}, {"smallest-mtu=1400", ""},
	} {
		if read := ParseOffer(c.annotation, c.hash); read != nil {
			t.Errorf("%q beside the hash %q is read as %+v", c.annotation, c.hash, read)
		}
	}
}

func TestWhatALaterReleaseAddsToAnOfferIsPassedOver(t *testing.T) {
	for annotation, want := range map[string]*Offer{
		fullAnnotation + " colour=red flag":                                  &fullOffer,
		"settings=abc receives=stt:7471,gre,gre:0":                           {Receives: TunnelsOf(gre)},
		"settings=abc colour=red mac=ff:ff:ff:ff:ff:ff key=AA== sends=stt:1": nil,
	} {
		if read := ParseOffer(annotation, "abc"); !ptr.Equal(read, want) {
			t.Errorf("%q is read as %+v", annotation, read)
		}
	}
}

func FuzzParseOffer(f *testing.F) {
	f.Add(fullAnnotation, "abc")
	f.Add("settings= receives=vxlan:1,vxlan:2,gre,vxlan:4,geneve,GRE sends=vxlan mac=0200.0000.0001 smallest-mtu=-1", "")
	f.Fuzz(func(t *testing.T, annotation, hash string) {
		offer := ParseOffer(annotation, hash)
		if offer == nil {
			return
		}
		if *offer == (Offer{}) || offer.MAC[0]&1 != 0 || offer.Receives != TunnelsOf(offer.Receives[:]...) {
			t.Fatalf("read %+v", offer)
		}
		// No agent sends by a tunnel that it does not receive by, so Annotation does not write that.
		if offer.Receives == (Tunnels{}) {
			offer.Sends = Tunnels{}
		}
		if again := ptr.Deref(ParseOffer(offer.Annotation(hash), hash), Offer{}); again != *offer {
			t.Fatalf("%+v is read back as %+v", offer, again)
		}
	})
}

func entryWith(fields string) []byte {
	return []byte("- name: east\n  address: 192.0.2.11\n  subnets: 10.244.1.0/24\n  " + fields + "\n")
}

func TestNodesFileStandsInForAnnouncements(t *testing.T) {
	both := TunnelsOf(vxlan, geneve)
	for _, c := range []struct {
		fields, tunnel string
		offer          *Offer
	}{
		{"tunnels: [VXLAN, 'geneve:6081']", "vxlan:4789", &Offer{Receives: both, Sends: both}},
		{"tunnels: [geneve, vxlan]", "geneve:6081", &Offer{Receives: both, Sends: both}},
		{"tunnels: gre", "gre:0", &Offer{Receives: TunnelsOf(gre), Sends: TunnelsOf(gre)}},
		{"mac: 02:00:00:00:00:AB", "", &Offer{MAC: fullOffer.MAC}},
		{"publicKey: " + keyText, "", &Offer{Key: fullOffer.Key}},
		{"tunnels: []\n  mac: ''\n  publicKey:", "", nil},
	} {
		nodes, err := ParseFile(entryWith(c.fields), "east")
		if err != nil || nodes[0].Tunnel != c.tunnel || !ptr.Equal(nodes[0].Offer, c.offer) {
			t.Errorf("%q gives %+v, %v", c.fields, nodes, err)
		}
	}
}

func TestBadOfferInANodesFileIsRefusedWithItsLine(t *testing.T) {
	for fields, want := range map[string]string{
		"tunnels: [vxlan, ipip]":       `"ipip" is not a tunnel such as`,
		"tunnels: ['gre:47']":          `"gre:47" is not a tunnel such as`,
		"tunnels: [a, b, c, d, e]":     "4 tunnels at most",
		"mac: eth0":                    `"eth0" is not a MAC address such as`,
		"mac: 01:00:5e:00:00:01":       "is not a MAC address",
		"mac: 02:00:00:00:00:00:00:01": "is not a MAC address",
		"mac: [02:00:00:00:00:01]":     "mac",
		"publicKey: AAAA":              `"AAAA" is not a public key`,
		"publicKey: not-base64":        "is not a public key",
		"pubkey: " + keyText:           "publicKey",
	} {
		_, err := ParseFile(entryWith(fields), "east")
		if text := fmt.Sprint(err); !strings.Contains(text, want) || !strings.Contains(text, "line 4") {
			t.Errorf("%q gives %v", fields, err)
		}
	}
}
