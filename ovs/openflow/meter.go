package openflow

import (
	"context"
	"fmt"
)

// MeterID is the number of a meter, from 1.
type MeterID uint32

// Meter drops the packets that exceed a rate. One that is read from a switch is
// zero if it does anything else.
type Meter struct {
	// Rate is in kilobits a second.
	Rate uint32
	// Burst is how many kilobits may pass at once after a pause.
	Burst uint32
	// InPackets makes both count packets instead.
	InPackets bool
}

const typeMeterMod messageType = 29

const (
	allMeters = 0xffffffff

	// Commands of a meter mod.
	meterAdd    = 0
	meterModify = 1
	meterDelete = 2

	meterFlagKilobits = 1
	meterFlagPackets  = 2
	meterFlagBurst    = 4
	meterFlagStats    = 8

	meterBandDrop = 1

	meterHeaderLen = 8
	meterBandLen   = 16
)

// Metered returns in, preceded by a meter. The switch refuses a flow whose meter it lacks.
func (in Instructions) Metered(id MeterID) Instructions {
	instruction := be.AppendUint32(begin(nil, instructionMeter), uint32(id))
	return Instructions{finish(instruction) + in.wire}
}

// Meters returns the meters of the switch.
func (c *Conn) Meters(ctx context.Context) (map[MeterID]Meter, error) {
	meters := map[MeterID]Meter{}
	build := func(xid uint32) []byte { return metersRequest(xid, multipartMeterConfig) }
	err := c.request(ctx, build, func(m message) (done bool, err error) {
		more, err := parseMeters(meters, m.body)
		return !more, err
	})
	if err != nil {
		return nil, fmt.Errorf("dump meters: %w", err)
	}
	return meters, nil
}

// AddMeter adds a meter that the switch lacks.
func (c *Conn) AddMeter(ctx context.Context, id MeterID, m Meter) error {
	return c.changeMeter(ctx, meterAdd, id, m)
}

// ModifyMeter changes a meter, and leaves the flows that use it.
func (c *Conn) ModifyMeter(ctx context.Context, id MeterID, m Meter) error {
	return c.changeMeter(ctx, meterModify, id, m)
}

// DeleteMeter deletes a meter, if it exists, and every flow that uses it.
func (c *Conn) DeleteMeter(ctx context.Context, id MeterID) error {
	return c.changeMeter(ctx, meterDelete, id, Meter{})
}

func (c *Conn) changeMeter(ctx context.Context, command uint16, id MeterID, m Meter) error {
	body := be.AppendUint16(nil, command)
	body = be.AppendUint16(body, m.flags())
	body = be.AppendUint32(body, uint32(id))
	if command != meterDelete {
		body = append(body, m.band()...)
	}
	err := c.request(ctx, func(xid uint32) []byte {
		return appendBarrier(appendMessage(nil, typeMeterMod, xid, body), xid)
	}, anyReply)
	if err != nil {
		return fmt.Errorf("change meter %d: %w", id, err)
	}
	return nil
}

func (m Meter) flags() uint16 {
	if m.InPackets {
		return meterFlagPackets | meterFlagBurst | meterFlagStats
	}
	return meterFlagKilobits | meterFlagBurst | meterFlagStats
}

// band returns an ofp_meter_band_drop.
func (m Meter) band() []byte {
	b := begin(nil, meterBandDrop)
	b = be.AppendUint32(b, m.Rate)
	b = be.AppendUint32(b, m.Burst)
	return []byte(finish(b))
}

// metersRequest asks for a list about all meters.
func metersRequest(xid uint32, list uint16) []byte {
	b := appendMultipartHeader(nil, xid, list)
	b = be.AppendUint32(b, allMeters)
	return seal(pad8(b, 0), 0)
}

// parseMeters adds each ofp_meter_config of a multipart reply, and reports whether more replies follow.
func parseMeters(meters map[MeterID]Meter, body []byte) (more bool, err error) {
	rest, more, err := splitMultipart(body)
	if err != nil {
		return false, err
	}
	for len(rest) > 0 {
		if len(rest) < meterHeaderLen {
			return false, fmt.Errorf("%w: meter of %d bytes", errMalformed, len(rest))
		}
		length := int(be.Uint16(rest))
		if length < meterHeaderLen || length > len(rest) {
			return false, fmt.Errorf("%w: meter claims %d of %d bytes", errMalformed, length, len(rest))
		}
		flags := be.Uint16(rest[2:])
		id := MeterID(be.Uint32(rest[4:]))
		bands := rest[meterHeaderLen:length]

		meters[id] = Meter{}
		if len(bands) == meterBandLen && be.Uint16(bands) == meterBandDrop {
			meter := Meter{Rate: be.Uint32(bands[4:]), Burst: be.Uint32(bands[8:]), InPackets: flags&meterFlagPackets != 0}
			if meter.flags() == flags {
				meters[id] = meter
			}
		}
		rest = rest[length:]
	}
	return more, nil
}
