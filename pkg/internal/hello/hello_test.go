package hello

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
)

var (
	message  = Message{Wants: true, Stage: Exclusive, Epoch: 0x01020304, Echo: 0xfffefdfc}
	question = Message{Asks: true, Stage: Sending, Epoch: 1}
	packets  = []Packet{
		{From: netip.MustParseAddr("10.244.1.0"), To: netip.MustParseAddr("10.244.2.0"), Message: message},
		{From: netip.MustParseAddr("fd00:1::"), To: netip.MustParseAddr("fd00:2::"), Message: question},
	}
)

func mustMarshal(t testing.TB, p Packet) []byte {
	t.Helper()
	data, err := p.marshal()
	if err != nil {
		t.Fatalf("%+v: %v", p, err)
	}
	return data
}

// Agents of other releases read these bytes.
func TestPacketHasItsFixedLayout(t *testing.T) {
	want := []byte{
		0x45, 0, 0, 32, 0, 0, 0, 0, 1, 253, 0x9f, 0xfa, 10, 244, 1, 0, 10, 244, 2, 0,
		1, 1, 2, 0, 1, 2, 3, 4, 0xff, 0xfe, 0xfd, 0xfc,
	}
	if got := mustMarshal(t, packets[0]); !bytes.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
	want = slices.Concat(
		[]byte{0x60, 0, 0, 0, 0, 12, 253, 1}, packets[1].From.AsSlice(), packets[1].To.AsSlice(),
		[]byte{1, 2, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0},
	)
	if got := mustMarshal(t, packets[1]); !bytes.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
}

func TestPacketIsReadOnlyIfItIsWhole(t *testing.T) {
	for _, p := range packets {
		data := mustMarshal(t, p)
		// Ethernet pads a short frame.
		for _, whole := range [][]byte{data, slices.Concat(data, make([]byte, 14))} {
			if got, ok := parsePacket(whole); !ok || got != p {
				t.Errorf("%+v is read as %+v, %t", p, got, ok)
			}
		}
		for size := range len(data) {
			if got, ok := parsePacket(data[:size]); ok {
				t.Errorf("%d of %d bytes are read as %+v", size, len(data), got)
			}
		}
	}
}

func TestOtherProtocolsVersionsAndStagesAreIgnored(t *testing.T) {
	const ipv4Protocol, ipv6Protocol, ipv4Message = 9, 6, 20
	for _, c := range []struct {
		packet Packet
		offset int
		value  byte
	}{
		{packets[0], ipv4Protocol, 17},
		{packets[1], ipv6Protocol, 17},
		{packets[0], ipv4Message, version + 1},
		{packets[0], ipv4Message + 2, byte(Exclusive + 1)},
	} {
		data := mustMarshal(t, c.packet)
		data[c.offset] = c.value
		if got, ok := parsePacket(data); ok {
			t.Errorf("%x is read as %+v", data, got)
		}
	}
}

func TestALaterReleaseMayAddFlagsAndBytes(t *testing.T) {
	data := append(message.marshal(), 1, 2, 3)
	data[1] |= 0x80
	if got, ok := parseMessage(data); !ok || got != message {
		t.Errorf("%x is read as %+v, %t", data, got, ok)
	}
}

func FuzzParsePacket(f *testing.F) {
	for _, p := range packets {
		f.Add(mustMarshal(f, p))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, ok := parsePacket(data)
		if !ok {
			return
		}
		if !p.From.IsValid() || p.From.BitLen() != p.To.BitLen() || p.Stage > Exclusive {
			t.Fatalf("read %+v", p)
		}
		if again, ok := parsePacket(mustMarshal(t, p)); !ok || again != p {
			t.Fatalf("%+v is read back as %+v, %t", p, again, ok)
		}
	})
}
