package flows

import (
	"math/bits"

	of "github.com/plait-net/plait/ovs/openflow"
)

// A connection's endpoint follows from a few bits of the client's port, its slot. The datapath then
// caches one flow for each slot, where a hash would send every new connection up to ovs-vswitchd.
const (
	// firstSlotBit passes over the lowest bit, since Linux prefers even ports.
	firstSlotBit = 1
	// spareSlotBits gives each endpoint at least eight slots, so none has over an eighth more than another.
	spareSlotBits = 3
	// mostSlotted is the largest pool that uses slots. It keeps the Slot table under 4,500 flows.
	mostSlotted = 32
)

var sourcePortFields = map[Protocol]of.Field{TCP: of.TCPSrc, UDP: of.UDPSrc, SCTP: of.SCTPSrc}

// needsSlotTable reports whether a pool of that size has more slots than endpoints.
func needsSlotTable(endpoints int) bool {
	return endpoints <= mostSlotted && bits.OnesCount(uint(endpoints)) > 1
}

func slotBits(endpoints int) int {
	needed := bits.Len(uint(endpoints - 1))
	if needsSlotTable(endpoints) {
		return needed + spareSlotBits
	}
	return needed
}

// choose returns the instructions that take a packet from a frontend to one of the pool's endpoints.
func (p Pool) choose(id poolID) of.Instructions {
	actions := []of.Action{of.Set(id.term())}
	if p.Affinity != 0 {
		actions = append(actions, of.Resubmit(tableAffinity))
	}
	count := len(p.Endpoints)
	switch {
	case count > mostSlotted:
		actions = append(actions, of.Multipath(uint16(count), regEndpoint))
	case count > 1:
		actions = append(actions, of.MoveBits(sourcePortFields[p.Protocol], firstSlotBit, slotBits(count), regEndpoint))
	}
	if needsSlotTable(count) {
		actions = append(actions, of.Set(regPoolSize.Is(uint64(count))))
		return of.Do(actions...).Goto(tableSlot)
	}
	return of.Do(actions...).Goto(tableEndpoint)
}

// SlotFlows returns the flows that all pools with so many endpoints share. Many sizes need none.
func SlotFlows(endpoints int) []of.Flow {
	if !needsSlotTable(endpoints) {
		return nil
	}
	r := &rules{cookie: KindService.Cookie()}
	for slot := endpoints; slot < 1<<slotBits(endpoints); slot++ {
		match := of.Where(regPoolSize.Is(uint64(endpoints)), regEndpoint.Is(uint64(slot)))
		r.add(tableSlot, priorityNormal, match, of.Do(of.Set(regEndpoint.Is(uint64(slot%endpoints)))).Goto(tableEndpoint))
	}
	return r.flows
}
