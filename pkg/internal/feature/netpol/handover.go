package netpol

import "time"

// overlapTime is how long the host goes on judging after the switch has begun to. The datapath's cached flows
// pass packets as before until OVS has revalidated them, which it sees to within about two seconds.
const overlapTime = 5 * time.Second

// handover says who judges what pods send into the host. While that changes, both do.
type handover struct {
	// hostJudges is true while the switch should pass those packets.
	hostJudges bool
	// needsTable is true while it may still do so.
	needsTable bool
	// switchJudgesSince is zero unless both judge.
	switchJudgesSince time.Time
}

func (h *handover) set(hostJudges bool) {
	h.hostJudges = hostJudges
	h.needsTable = h.needsTable || hostJudges
}

// finish takes whether the switch holds the wanted flows, and reports whether the table has just become needless.
func (h *handover) finish(inSync bool) bool {
	switch {
	case h.hostJudges || !h.needsTable || !inSync:
		h.switchJudgesSince = time.Time{}
	case h.switchJudgesSince.IsZero():
		h.switchJudgesSince = time.Now()
	case time.Since(h.switchJudgesSince) >= overlapTime:
		h.needsTable = false
		return true
	}
	return false
}
