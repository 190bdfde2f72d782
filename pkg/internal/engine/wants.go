package engine

import (
	"maps"
	"net/netip"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
)

// Owner names some of a feature's flows, which change together and are held back together.
type Owner struct {
	// Kind is a noun, such as "peer".
	Kind string
	// Prefix tells the owners of one kind apart. It is zero if there is only one.
	Prefix netip.Prefix
}

// OwnerAt returns the owner of a kind that a single address identifies.
func OwnerAt(kind string, addr netip.Addr) Owner {
	return Owner{Kind: kind, Prefix: netip.PrefixFrom(addr, addr.BitLen())}
}

func (o Owner) String() string {
	switch {
	case !o.Prefix.IsValid():
		return o.Kind
	case o.Prefix.IsSingleIP():
		return o.Kind + " " + o.Prefix.Addr().String()
	}
	return o.Kind + " " + o.Prefix.String()
}

// Port is a port of the bridge, with the flows that name it.
type Port struct {
	Row ovs.Port
	// Description names what is behind the port, such as "pod shop/web".
	Description string
	// Vital is true if no new pod works without the port. OVS makes the link of such a port,
	// which is called Link if it has one, and the port is made anew if that fails.
	Vital bool
	Link  string
	// Spare is true of such a port if the node can do without it after all. Its failure is then only a warning.
	Spare bool
	// Flows is called once the port has a number. The flows may use the meters only if metered is true.
	Flows func(number openflow.Port, metered bool) []openflow.Flow
	// Meters is nil if there are none.
	Meters func(number openflow.Port) map[openflow.MeterID]openflow.Meter
}

// Wants is what one feature wants in the switch. No two flows of any features may have the same key.
type Wants struct {
	engine  *Engine
	feature int
}

func (w *Wants) key(owner Owner) ownerKey { return ownerKey{feature: w.feature, Owner: owner} }

// SetFlows replaces an owner's flows. The engine keeps the slice.
func (w *Wants) SetFlows(owner Owner, flows []openflow.Flow) {
	w.engine.table.set(w.key(owner), flows, role{})
}

// RemoveFlows withdraws the flows of all owners of one kind. It looks at every owner.
func (w *Wants) RemoveFlows(kind string) {
	w.engine.table.removeAll(func(key ownerKey) bool { return key.feature == w.feature && key.Kind == kind })
}

// SetGuard is SetFlows for those that restrict what passes a port. While they are held back, so is the port.
func (w *Wants) SetGuard(owner Owner, port string, flows []openflow.Flow) {
	w.engine.table.set(w.key(owner), flows, role{guards: port})
}

// SetEssential is SetFlows for those without which no other flow is safe or of use.
// They are never held back: if the switch rejects one, nothing is committed and the network stays as it is.
func (w *Wants) SetEssential(owner Owner, flows []openflow.Flow) {
	w.engine.table.set(w.key(owner), flows, role{essential: true})
}

// SetMeters adds or replaces meters that belong to no port. A flow whose meter the switch refuses is rejected.
func (w *Wants) SetMeters(meters map[openflow.MeterID]openflow.Meter) {
	maps.Copy(w.engine.meters.ofFeatures, meters)
	w.engine.ports.stale = true
}

// SetPort adds or replaces a port.
func (w *Wants) SetPort(port Port) { w.engine.ports.set(port) }

// RemovePort removes a port with its flows.
func (w *Wants) RemovePort(name string) { w.engine.ports.remove(name) }

// SetLabel sets one of the bridge's external_ids. An empty value removes it.
// One that no feature has set stays as it is.
func (w *Wants) SetLabel(key, value string) {
	if old, exists := w.engine.labels[key]; !exists || old != value {
		w.engine.labels[key] = value
		w.engine.rowsChanged = true
	}
}

// Retry gives every owner that is held back another chance, for when a change may have made room for them.
// Otherwise each gets one when its flows change, and once a minute.
func (w *Wants) Retry() { w.engine.table.releaseAll() }

// HeldBack returns why an owner's flows are held back, or nil.
func (w *Wants) HeldBack(owner Owner) error { return w.engine.table.held[w.key(owner)].err }

// Rejection is a flow that the switch would not take.
type Rejection struct {
	Flow openflow.Flow
	Err  error
	// NoRoom is true if the flow is right, but its table is full.
	NoRoom bool
}

// Rejections returns those of the feature's flows since the last Step.
//
// When the switch rejects a bundle, the engine holds back the owners of the flows that it objects to, calls
// every Step again, and sends a new bundle. A feature whose owner serves many users can so find the one to
// blame, and set that owner's flows without that user's, before the others have lost anything.
func (w *Wants) Rejections() []Rejection { return w.engine.rejections[w.feature] }
