package nlattr

import (
	"bytes"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func TestFindReadsWhatPackageNetlinkWrites(t *testing.T) {
	const header = "head"
	encoded, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: 1, Data: []byte("odd")},
		{Type: 2 | unix.NLA_F_NET_BYTEORDER, Data: []byte("flagged")},
		{Type: 3, Data: []byte("cut short...")},
	})
	if err != nil {
		t.Fatal(err)
	}
	message := append([]byte(header), encoded[:len(encoded)-1]...)
	for kind, want := range map[uint16]string{1: "odd", 2: "flagged", 3: "", 4: ""} {
		if got := Find(message, len(header), kind); string(got) != want {
			t.Errorf("attribute %d is %q, want %q", kind, got, want)
		}
	}
	if got := Find(message[:1], len(header), 1); got != nil {
		t.Errorf("a part of a header has the attribute %q", got)
	}
}

func FuzzWritesAsPackageNetlinkDoes(f *testing.F) {
	seed, err := netlink.MarshalAttributes([]netlink.Attribute{{Type: 1, Data: []byte("odd")}, {Type: 2, Data: []byte("even")}})
	if err != nil {
		f.Fatal(err)
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, b []byte) {
		var read []netlink.Attribute
		var ours []byte
		for kind, value := range All(b) {
			read = append(read, netlink.Attribute{Type: kind, Data: value})
			ours = Append(ours, kind, value)
		}
		if theirs, err := netlink.MarshalAttributes(read); err != nil || !bytes.Equal(ours, theirs) {
			t.Errorf("%x comes out as %x, want %x: %v", b, ours, theirs, err)
		}
	})
}
