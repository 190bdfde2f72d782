package openflow

import "testing"

func FuzzMeters(f *testing.F) {
	header := []byte{0, multipartMeterConfig, 0, 0, 0, 0, 0, 0}
	config := []byte{0, meterHeaderLen + meterBandLen, 0, byte(Meter{}.flags()), 0, 0, 0, 7}
	reply := append(append(header, config...), Meter{Rate: 2000, Burst: 600}.band()...)
	meters := map[MeterID]Meter{}
	_, err := parseMeters(meters, reply)
	if err != nil || meters[7] != (Meter{Rate: 2000, Burst: 600}) {
		f.Fatalf("the seed reads as %v: %v", meters, err)
	}
	f.Add(reply)
	f.Add(reply[:len(reply)-1])
	f.Fuzz(func(t *testing.T, body []byte) {
		meters := map[MeterID]Meter{}
		_, _ = parseMeters(meters, body)
		_, _ = parseMeterCounts(map[MeterID]MeterCount{}, body)
		if len(meters)*meterHeaderLen > len(body) {
			t.Errorf("%d bytes gave %d meters", len(body), len(meters))
		}
	})
}
