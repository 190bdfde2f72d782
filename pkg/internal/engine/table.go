package engine

import (
	"errors"
	"fmt"
	"slices"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
)

// ownerKey keeps the owners of different features apart.
type ownerKey struct {
	feature int
	Owner
}

// role is how the flows of an owner matter to others.
type role struct {
	essential bool
	// guards is the name of a port, or "".
	guards string
}

// hold is an owner that is held back.
type hold struct {
	flows []openflow.Flow
	err   error
}

// flowTable has the wanted flows, and holds back the owners of those that the switch rejects.
type flowTable struct {
	// active has the flows that should be in the switch.
	active ovs.FlowTable[ownerKey]
	held   map[ownerKey]hold
	// holdsChanged is set until the ports have been fitted to held, which may have their guards.
	holdsChanged bool
	// special has the owners with a role.
	special map[ownerKey]specialOwner
	// specialKeys counts their flows by key. A flow that passes from one to another has two for a moment.
	specialKeys map[openflow.Key]int8
}

type specialOwner struct {
	role
	flows []openflow.Flow
}

func newFlowTable() flowTable {
	return flowTable{held: map[ownerKey]hold{}, special: map[ownerKey]specialOwner{}, specialKeys: map[openflow.Key]int8{}}
}

func (t *flowTable) set(key ownerKey, flows []openflow.Flow, r role) {
	if old, isSpecial := t.special[key]; isSpecial {
		t.countSpecial(old.flows, -1)
		delete(t.special, key)
	}
	if r != (role{}) && len(flows) > 0 {
		t.special[key] = specialOwner{role: r, flows: flows}
		t.countSpecial(flows, +1)
	}
	if old, isHeld := t.held[key]; isHeld {
		if slices.Equal(old.flows, flows) {
			return
		}
		delete(t.held, key)
		t.holdsChanged = true
	}
	t.active.Set(key, flows)
}

func (t *flowTable) countSpecial(flows []openflow.Flow, by int8) {
	for _, flow := range flows {
		key := flow.Key()
		t.specialKeys[key] += by
		if t.specialKeys[key] == 0 {
			delete(t.specialKeys, key)
		}
	}
}

// removeAll withdraws the flows of the owners that match, whether those are active or held back.
func (t *flowTable) removeAll(matches func(ownerKey) bool) {
	var keys []ownerKey
	for key := range t.held {
		if matches(key) {
			keys = append(keys, key)
		}
	}
	for key := range t.active.ByOwner() {
		if matches(key) {
			keys = append(keys, key)
		}
	}
	for _, key := range keys {
		t.set(key, nil, role{})
	}
}

// releaseAll gives every owner that is held back another chance.
func (t *flowTable) releaseAll() {
	for key, h := range t.held {
		t.active.Set(key, h.flows)
	}
	clear(t.held)
	t.holdsChanged = true
}

// heldGuards returns the ports whose guard is held back, and why it is.
func (t *flowTable) heldGuards() map[string]error {
	ports := map[string]error{}
	for key, h := range t.held {
		if port := t.special[key].guards; port != "" {
			ports[port] = fmt.Errorf("its guard is held back: %w", h.err)
		}
	}
	return ports
}

// specialFirst moves the flows of owners with a role to the front, so that others cannot take their room in a table.
func (t *flowTable) specialFirst(flows []openflow.Flow) {
	front := 0
	for i, flow := range flows {
		if t.specialKeys[flow.Key()] > 0 {
			flows[front], flows[i] = flow, flows[front]
			front++
		}
	}
}

// holdBack takes the owners of rejected flows out of the active table, and returns their rejections by feature.
// It returns nothing, and holds nothing back, if the bundle cannot succeed that way.
func (t *flowTable) holdBack(rejected *openflow.RejectedError, sent []openflow.Flow) map[int][]Rejection {
	blamed := t.ownersOf(rejected.Flows)
	for key := range blamed {
		if t.special[key].essential {
			return nil
		}
	}
	rejections := map[int][]Rejection{}
	for key, found := range blamed {
		rejection := Rejection{Flow: found.flow, Err: rejected, NoRoom: errors.Is(rejected, errTableFull)}
		rejections[key.feature] = append(rejections[key.feature], rejection)
		t.hold(key, found.all, rejected)
	}
	for key, found := range t.ownersOf(alsoWithoutRoom(rejected, sent)) {
		if t.special[key].role == (role{}) {
			t.hold(key, found.all, rejected)
		}
	}
	return rejections
}

func (t *flowTable) hold(key ownerKey, flows []openflow.Flow, err error) {
	t.held[key] = hold{flows: flows, err: err}
	t.holdsChanged = true
	t.active.Set(key, nil)
}

// ownedFlow is a flow that was looked for, and all those of its owner.
type ownedFlow struct {
	flow openflow.Flow
	all  []openflow.Flow
}

func (t *flowTable) ownersOf(flows []openflow.Flow) map[ownerKey]ownedFlow {
	sought := make(map[openflow.Flow]bool, len(flows))
	for _, flow := range flows {
		sought[flow] = true
	}
	owners := map[ownerKey]ownedFlow{}
	for key, all := range t.active.ByOwner() {
		i := slices.IndexFunc(all, func(flow openflow.Flow) bool { return sought[flow] })
		if i >= 0 {
			owners[key] = ownedFlow{flow: all[i], all: all}
		}
	}
	return owners
}

const flowModFailed, codeTableFull = 5, 1

var errTableFull = openflow.Error{Type: flowModFailed, Code: codeTableFull}

// alsoWithoutRoom returns the flows that came after one for which a table had no room.
// OVS stops at the first, and to learn of each of the others would take a bundle of its own.
func alsoWithoutRoom(rejected *openflow.RejectedError, sent []openflow.Flow) (later []openflow.Flow) {
	if !errors.Is(rejected, errTableFull) {
		return nil
	}
	first := rejected.Flows[0]
	for _, flow := range sent[slices.Index(sent, first)+1:] {
		if flow.Table == first.Table {
			later = append(later, flow)
		}
	}
	return later
}
