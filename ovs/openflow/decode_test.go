package openflow

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var sample = Flow{
	Table: 3, Priority: 7, Cookie: 9,
	Match:        Where(IPv4Dst.Prefix(netip.MustParsePrefix("10.1.0.0/16")), EthType.Is(EthTypeIPv4), TCPFlags.Masked(0, 2)),
	Instructions: Do(Move(EthSrc, EthDst), Commit(5, Set(CTMark.Is(1))), OutputTo(Reg2)).Goto(4),
}

// dumpReply is the body of a reply that holds one flow.
func dumpReply(f Flow) []byte {
	entry := make([]byte, 48)
	entry[2] = byte(f.Table)
	be.PutUint16(entry[12:], f.Priority)
	be.PutUint64(entry[24:], uint64(f.Cookie))
	entry = append(f.Match.append(entry), f.Instructions.wire...)
	be.PutUint16(entry, uint16(len(entry)))
	return append([]byte{0, 1, 0, 0, 0, 0, 0, 0}, entry...)
}

func TestDumpThatIsCutShortIsAnError(t *testing.T) {
	whole := dumpReply(sample)
	if entries, _, err := parseDump(nil, whole); err != nil || len(entries) != 1 || entries[0].Flow != sample {
		t.Fatalf("the whole reply gives %v, %v", entries, err)
	}
	for n := range len(whole) {
		if _, _, err := parseDump(nil, whole[:n]); !errors.Is(err, errMalformed) && n != 8 { // 8 bytes are an empty dump
			t.Errorf("the first %d bytes give %v", n, err)
		}
	}
}

func TestMatchIgnoresOrderAndNeedlessMasks(t *testing.T) {
	addr := netip.MustParseAddr("10.1.2.3")
	a := Where(Reg0.Is(1), IPv4Src.Addr(addr), EthType.Is(EthTypeIPv4))
	b := Where(EthType.Is(EthTypeIPv4), IPv4Dst.Prefix(netip.PrefixFrom(addr, 0)),
		IPv4Src.Prefix(netip.PrefixFrom(addr, 32)), Reg0.Masked(1, 0xffffffff))
	if a != b {
		t.Errorf("%s differs from %s", Names{}.Match(a), Names{}.Match(b))
	}
}

// scripted returns a connection to a switch that greets, and answers the next request with reply.
func scripted(t testing.TB, reply func(xid uint32) []byte) *Conn {
	ours, theirs := net.Pipe()
	go func() {
		defer theirs.Close()
		r := bufio.NewReaderSize(theirs, 2*maxMessage)
		for {
			switch m, err := readMessage(r); {
			case err != nil:
				return
			case m.kind == typeEchoRequest:
				_, _ = theirs.Write(appendMessage(nil, typeEchoReply, m.xid, nil))
			case m.kind != typeHello:
				_, _ = theirs.Write(reply(m.xid))
				return
			}
		}
	}()
	conn, err := open(context.Background(), ours)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	return conn
}

func TestMalformedMessageFailsTheCall(t *testing.T) {
	for name, spoil := range map[string]func([]byte) []byte{
		"cut short":             func(m []byte) []byte { return m[:len(m)-9] },
		"shorter than a header": func(m []byte) []byte { return slices.Concat(m[:2], []byte{0, 7}, m[4:]) },
		"longer than it is":     func(m []byte) []byte { return slices.Concat(m[:2], []byte{255, 255}, m[4:]) },
		"entry past the end":    func(m []byte) []byte { return slices.Concat(m[:16], []byte{255, 255}, m[18:]) },
		"of another version":    func(m []byte) []byte { return slices.Concat([]byte{1}, m[1:]) },
	} {
		conn := scripted(t, func(xid uint32) []byte {
			return spoil(appendMessage(nil, typeMultipartReply, xid, dumpReply(sample)))
		})
		if entries, err := conn.Dump(t.Context(), 0, 0); err == nil {
			t.Errorf("a reply that is %s gives %v", name, entries)
		}
	}
}

func TestFlowTooLargeForAMessageIsRefusedUnsent(t *testing.T) {
	conn := scripted(t, func(uint32) []byte { return nil })
	huge := Flow{Instructions: Instructions{strings.Repeat(sample.Instructions.wire, 1000)}}
	if err := conn.Commit(t.Context(), Changes{Add: []Flow{huge}}); err == nil || conn.Ping(t.Context()) != nil {
		t.Errorf("Commit gives %v, and the connection %v", err, conn.Err())
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(appendMessage(nil, typeMultipartReply, 1, dumpReply(sample)))
	f.Add(appendMessage(nil, typePacketIn, 0, append(Where(InPort.Is(3)).append(make([]byte, 16)), 0, 0, 1)))
	f.Add(appendMessage(nil, typeError, 1, []byte{0, 4, 0, 9}))
	f.Fuzz(func(t *testing.T, stream []byte) {
		r := bufio.NewReaderSize(bytes.NewReader(stream), 2*maxMessage)
		for {
			m, err := readMessage(r)
			if err != nil {
				if !errors.Is(err, io.EOF) && !errors.Is(err, errMalformed) {
					t.Fatal(err)
				}
				return
			}
			_, _ = foreignUpdate(m.body, func(Cookie) bool { return true }), parseError(m.body).Error()
			if packet, err := parsePacketIn(m.body); err == nil {
				packet.Metadata.Get(CTIPv4Dst)
			}
			entries, _, _ := parseDump(nil, m.body)
			for _, e := range entries {
				_ = e.String()
				e.Match.Get(IPv4Dst)
				e.Instructions.Sets(TunIPv4Dst)
				// A foreign flow is deleted by the match that was read, so that must be stable.
				if again, _, err := parseMatch(e.Match.append(nil)); err != nil || again != e.Match {
					t.Fatalf("the match of %s reads back as %v, %v", e, again, err)
				}
			}
		}
	})
}

func TestPacketInIsReadWholeAlthoughItsLengthHasWrappedAround(t *testing.T) {
	for _, size := range []int{100, 65493, 65494, 65500, 65535} {
		body := Where(InPort.Is(3)).append(make([]byte, packetMatchAt))
		be.PutUint16(body[frameLenAt:], uint16(size))
		stream := appendMessage(nil, typePacketIn, 0, append(body, make([]byte, packetPadding+size)...))
		r := bufio.NewReaderSize(bytes.NewReader(appendBarrier(stream, 7)), 2*maxMessage)
		m, readErr := readMessage(r)
		packet, parseErr := parsePacketIn(m.body)
		got := len(packet.Frame)
		next, nextErr := readMessage(r)
		if err := errors.Join(readErr, parseErr, nextErr); err != nil || got != size || next.xid != 7 {
			t.Errorf("a frame of %d bytes reads as one of %d, and then comes message %d: %v", size, got, next.xid, err)
		}
	}
}
