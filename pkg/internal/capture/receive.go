package capture

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
)

// ErrBrokenOff means that a node's output has ended or failed before the end of its capture.
var ErrBrokenOff = errors.New("the capture has broken off")

// Receiver reads what a node sends.
type Receiver struct {
	Start Start
	// Packets counts those written so far, and Lost those that the node's kernel has had no room for.
	Packets uint64
	Lost    uint64

	decoder *gob.Decoder
}

// Receive waits until the node's capture has begun.
func Receive(in io.Reader) (*Receiver, error) {
	r := &Receiver{decoder: gob.NewDecoder(in)}
	err := r.decoder.Decode(&r.Start)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, ErrBrokenOff
	}
	if err != nil {
		return nil, err
	}
	return r, nil
}

// WritePcap writes the packets as they come, until the capture ends.
// Each record is one write, so the output is a whole pcap file at any time.
func (r *Receiver) WritePcap(out io.Writer) (Ending, error) {
	var record bytes.Buffer
	pcap := pcapgo.NewWriter(&record)
	if err := pcap.WriteFileHeader(r.Start.SnapLength, layers.LinkTypeEthernet); err != nil {
		return "", err
	}
	if _, err := record.WriteTo(out); err != nil {
		return "", err
	}
	for {
		var next message
		if err := r.decoder.Decode(&next); err != nil {
			return "", fmt.Errorf("%w: %w", ErrBrokenOff, err)
		}
		r.Lost += next.Lost
		if p := next.Packet; p != nil {
			info := gopacket.CaptureInfo{Timestamp: p.Time, CaptureLength: len(p.Data), Length: p.Length}
			if err := pcap.WritePacket(info, p.Data); err != nil {
				return "", fmt.Errorf("the node has sent a bad packet: %w", err)
			}
			if _, err := record.WriteTo(out); err != nil {
				return "", err
			}
			r.Packets++
		}
		if next.Ending != "" {
			return next.Ending, nil
		}
	}
}
