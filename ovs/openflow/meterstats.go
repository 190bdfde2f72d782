package openflow

import (
	"context"
	"fmt"
)

// MeterCount is what a meter has counted since it was added.
type MeterCount struct {
	// Packets is all that have come to it, and Dropped is those of them that it has not passed.
	Packets, Dropped uint64
}

// MeterCounts returns the counters of the switch's meters.
func (c *Conn) MeterCounts(ctx context.Context) (map[MeterID]MeterCount, error) {
	counts := map[MeterID]MeterCount{}
	build := func(xid uint32) []byte { return metersRequest(xid, multipartMeterStats) }
	err := c.request(ctx, build, func(m message) (done bool, err error) {
		more, err := parseMeterCounts(counts, m.body)
		return !more, err
	})
	if err != nil {
		return nil, fmt.Errorf("read the meters' counters: %w", err)
	}
	return counts, nil
}

// parseMeterCounts adds each ofp_meter_stats of a multipart reply, and reports whether more replies follow.
func parseMeterCounts(counts map[MeterID]MeterCount, body []byte) (more bool, err error) {
	const lengthAt, packetsAt, bandsAt, bandLen = 4, 16, 40, 16
	rest, more, err := splitMultipart(body)
	if err != nil {
		return false, err
	}
	for len(rest) > 0 {
		length := 0
		if len(rest) >= bandsAt {
			length = int(be.Uint16(rest[lengthAt:]))
		}
		if length < bandsAt || length > len(rest) {
			return false, fmt.Errorf("%w: a meter's counters do not fit in %d bytes", errMalformed, len(rest))
		}
		count := MeterCount{Packets: be.Uint64(rest[packetsAt:])}
		for bands := rest[bandsAt:length]; len(bands) >= bandLen; bands = bands[bandLen:] {
			count.Dropped += be.Uint64(bands)
		}
		counts[MeterID(be.Uint32(rest))] = count
		rest = rest[length:]
	}
	return more, nil
}
