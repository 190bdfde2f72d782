package capture

import (
	"bytes"
	"encoding/gob"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/gopacket/gopacket/pcapgo"
)

func TestAStreamThatIsCutAnywhereLeavesAWholePcap(t *testing.T) {
	var stream bytes.Buffer
	encoder := gob.NewEncoder(&stream)
	err := errors.Join(
		encoder.Encode(Start{SnapLength: 5}),
		encoder.Encode(message{Packet: &packet{Time: time.Unix(1, 0), Length: 60, Data: []byte("first")}, Lost: 3}),
		encoder.Encode(message{Packet: &packet{Time: time.Unix(2, 0), Length: 4, Data: []byte("last")}}),
		encoder.Encode(message{Lost: 4, Ending: LinkDeleted}))
	if err != nil {
		t.Fatal(err)
	}

	for length := range stream.Len() + 1 {
		var file bytes.Buffer
		var ending Ending
		r, err := Receive(bytes.NewReader(stream.Bytes()[:length]))
		if err == nil {
			ending, err = r.WritePcap(&file)
			if records := countRecords(t, &file); records != r.Packets {
				t.Errorf("after %d bytes, the file has %d records and the count is %d", length, records, r.Packets)
			}
		}
		if length < stream.Len() {
			if !errors.Is(err, ErrBrokenOff) {
				t.Errorf("after %d bytes, the error is %v", length, err)
			}
		} else if err != nil || ending != LinkDeleted || r.Packets != 2 || r.Lost != 7 {
			t.Errorf("the whole stream gives %+v, %q and %v", r, ending, err)
		}
	}
}

func countRecords(t *testing.T, file io.Reader) uint64 {
	t.Helper()
	pcap, err := pcapgo.NewReader(file)
	for count := uint64(0); err == nil; count++ {
		if _, _, err = pcap.ReadPacketData(); errors.Is(err, io.EOF) {
			return count
		}
	}
	t.Fatal(err)
	return 0
}
