package flows

import of "github.com/plait-net/plait/ovs/openflow"

// ClusterNetworkPolicies stand in two tiers, around the NetworkPolicies. In each direction, a gate in the
// NetworkPolicies' table leads a pod's packets to the Peer table, which says who is at the other end, and on to
// the Admin table. What passes that is looked up in the first table again. There, a second gate leads to the
// Baseline table unless a NetworkPolicy isolates the pod.

// Tier is a group of ClusterNetworkPolicies.
type Tier uint8

// The tiers.
const (
	Admin Tier = iota
	Baseline
)

// String returns the tier's name in the API.
func (t Tier) String() string { return [...]string{"Admin", "Baseline"}[t] }

// Action is what a tier's rule does with the packets that it matches.
type Action uint8

// The actions.
const (
	Accept Action = 1 + iota
	Deny
	// Pass skips the rest of the tier.
	Pass
)

// String returns the action's name in the API.
func (a Action) String() string { return [...]string{"", "Accept", "Deny", "Pass"}[a] }

// Case is one of the ways in which a tier's rule can match.
type Case uint8

// The cases.
const (
	// ByNumber is the rule as it is written, but for its named ports, which are ByName.
	ByNumber Case = iota
	ByName
	// ByDoubt denies a peer that might be a pod which the rule selects.
	ByDoubt
	// ByDefault denies everything, in place of a rule that cannot be applied.
	ByDefault
)

// Cause says why a rule denies in that case. It is "" if the rule matches as it is written.
func (c Case) Cause() string {
	switch c {
	case ByDoubt:
		return "the peer might be a pod that the rule selects, but its address or labels are not reported yet"
	case ByDefault:
		return "the rule cannot be applied, or the pod's labels or ports are unknown, so it denies everything"
	}
	return ""
}

// The limits of a TierRule's fields.
const (
	LastTierPriority = 1000
	MostTierRules    = 25
	TierSlots        = 1 << 11
)

// TierRule is one case of one rule of a ClusterNetworkPolicy. The zero value stands for no rule.
type TierRule struct {
	Tier Tier
	// Priority is the policy's. The lower comes first.
	Priority uint16
	// Slot tells the policies of one tier and priority apart.
	Slot      uint16
	Direction Direction
	// Number counts the policy's rules of that direction from 1.
	Number uint8
	Case   Case
	Action Action
}

// Where the fields of a TierRule begin in its id. Cookies hold the id, so these are fixed.
const (
	actionShift    = 0
	caseShift      = 2
	numberShift    = 4
	directionShift = 9
	slotShift      = 10
	priorityShift  = 21
	tierShift      = 31
)

// ID returns the id of the rule's conjunction, which holds all its fields.
func (r TierRule) ID() uint32 {
	return uint32(r.Tier)<<tierShift |
		uint32(r.Priority)<<priorityShift |
		uint32(r.Slot)<<slotShift |
		uint32(r.Direction)<<directionShift |
		uint32(r.Number)<<numberShift |
		uint32(r.Case)<<caseShift |
		uint32(r.Action)<<actionShift
}

// TierRuleWithID is the reverse of ID.
func TierRuleWithID(id uint32) TierRule {
	between := func(first, end int) uint32 { return id >> first & (1<<(end-first) - 1) }
	return TierRule{
		Tier:      Tier(id >> tierShift),
		Priority:  uint16(between(priorityShift, tierShift)),
		Slot:      uint16(between(slotShift, priorityShift)),
		Direction: Direction(between(directionShift, slotShift)),
		Number:    uint8(between(numberShift, directionShift)),
		Case:      Case(between(caseShift, numberShift)),
		Action:    Action(between(actionShift, caseShift)),
	}
}

// TierRuleOf returns the rule that a cookie names, if it names one.
func TierRuleOf(c of.Cookie) (TierRule, bool) {
	if KindOf(c) != KindTier || uint32(c) == 0 {
		return TierRule{}, false
	}
	return TierRuleWithID(uint32(c)), true
}

// priority is that of the rule's flows. It depends on no other policy, so none of them moves when one is inserted.
// Where the API leaves open which of two rules decides, one that denies does.
func (r TierRule) priority() uint16 {
	rank := (LastTierPriority-r.Priority)*MostTierRules + uint16(MostTierRules-r.Number)
	if r.Action == Deny {
		return 2*rank + 2
	}
	return 2*rank + 1
}

// tierLayout is where one tier is in one direction.
type tierLayout struct {
	table of.Table
	// rule is the register that gets the id of the rule which has matched.
	rule of.Field
}

var tierLayouts = [2][2]tierLayout{
	Egress:  {Admin: {tableEgressAdmin, regEgressAdmin}, Baseline: {tableEgressBaseline, regEgressBaseline}},
	Ingress: {Admin: {tableIngressAdmin, regIngressAdmin}, Baseline: {tableIngressBaseline, regIngressBaseline}},
}

func (r TierRule) layout() tierLayout { return tierLayouts[r.Direction][r.Tier] }

// verdict notes the rule in its register, and carries out its action.
func (r TierRule) verdict() of.Instructions {
	d := r.Direction
	note := of.Set(r.layout().rule.Is(uint64(r.ID())))
	switch {
	case r.Action == Deny:
		return of.Do(note, of.Set(d.TierDrop().term()), of.Resubmit(d.table()))
	case r.Action == Pass && r.Tier == Admin:
		return of.Do(note, of.Resubmit(d.table()))
	}
	return of.Do(note).Goto(d.next())
}
