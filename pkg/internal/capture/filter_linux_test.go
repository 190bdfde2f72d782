package capture

import (
	"net"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/net/bpf"
)

// frame returns an Ethernet frame whose IP payload begins with two ports.
func frame(t *testing.T, etherType layers.EthernetType, ip gopacket.SerializableLayer, from, to byte) []byte {
	t.Helper()
	ethernet := &layers.Ethernet{SrcMAC: make([]byte, 6), DstMAC: make([]byte, 6), EthernetType: etherType}
	buffer := gopacket.NewSerializeBuffer()
	options := gopacket.SerializeOptions{FixLengths: true}
	if err := gopacket.SerializeLayers(buffer, options, ethernet, ip, gopacket.Payload{0, from, 0, to}); err != nil {
		t.Fatal(err)
	}
	return buffer.Bytes()
}

func TestThePortFilterPassesOnlyPacketsWithThatPort(t *testing.T) {
	v4 := func(ip layers.IPv4, from, to byte) []byte {
		ip.Version = 4
		ip.SrcIP = net.IP{10, 0, 0, 1}
		ip.DstIP = net.IP{10, 0, 0, 2}
		return frame(t, layers.EthernetTypeIPv4, &ip, from, to)
	}
	v6 := func(protocol layers.IPProtocol, from, to byte) []byte {
		ip := layers.IPv6{Version: 6, NextHeader: protocol, SrcIP: net.IPv6loopback, DstIP: net.IPv6loopback}
		return frame(t, layers.EthernetTypeIPv6, &ip, from, to)
	}
	const tcp, udp, sctp = layers.IPProtocolTCP, layers.IPProtocolUDP, layers.IPProtocolSCTP
	routerAlert := []layers.IPv4Option{{OptionType: 148, OptionLength: 4, OptionData: []byte{0, 0}}}

	machine, err := bpf.NewVM(portFilter(53))
	if err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		frame  []byte
		passes bool
	}{
		"TCP to it":          {v4(layers.IPv4{Protocol: tcp}, 1, 53), true},
		"UDP from it":        {v4(layers.IPv4{Protocol: udp}, 53, 1), true},
		"SCTP to it":         {v4(layers.IPv4{Protocol: sctp}, 1, 53), true},
		"with IP options":    {v4(layers.IPv4{Protocol: tcp, Options: routerAlert}, 1, 53), true},
		"a first fragment":   {v4(layers.IPv4{Protocol: udp, Flags: layers.IPv4MoreFragments}, 1, 53), true},
		"IPv6 to it":         {v6(udp, 1, 53), true},
		"IPv6 from it":       {v6(tcp, 53, 1), true},
		"another port":       {v4(layers.IPv4{Protocol: tcp}, 1, 54), false},
		"another IPv6 port":  {v6(tcp, 1, 54), false},
		"a later fragment":   {v4(layers.IPv4{Protocol: udp, FragOffset: 100}, 53, 53), false},
		"ICMP":               {v4(layers.IPv4{Protocol: layers.IPProtocolICMPv4}, 53, 53), false},
		"ICMPv6":             {v6(layers.IPProtocolICMPv6, 53, 53), false},
		"another EtherType":  {frame(t, layers.EthernetTypeARP, gopacket.Payload{}, 53, 53), false},
		"a truncated header": {v6(tcp, 53, 53)[:30], false},
	} {
		kept, err := machine.Run(c.frame)
		if err != nil || (kept != 0) != c.passes {
			t.Errorf("%s: the filter keeps %d bytes, with the error %v", name, kept, err)
		}
	}
}
