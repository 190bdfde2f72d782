package nflog

import (
	"bytes"
	"slices"
	"testing"

	"github.com/mdlayher/netlink"
)

// Package nft has the tests against the kernel, since it writes the rules that log.
func FuzzParse(f *testing.F) {
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: attributePrefix, Data: []byte("closed\x00")},
		{Type: attributePayload, Data: []byte("packet")},
	})
	if err != nil {
		f.Fatal(err)
	}
	f.Add(slices.Concat(header, attributes))
	f.Add([]byte{})
	f.Fuzz(func(t *testing.T, message []byte) {
		packet := parse(message)
		if !bytes.Contains(message, packet.Data) || !bytes.Contains(message, []byte(packet.Prefix)) {
			t.Errorf("%x gives %+v", message, packet)
		}
	})
}
