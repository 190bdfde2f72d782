package nft

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
)

// Sender is what a rule of another program could know some packets by.
type Sender struct {
	Link    string
	Address netip.Addr
}

// ForwardChain names a chain on the forward hook.
type ForwardChain struct {
	// Family is "inet", "ip" or "ip6".
	Family, Table, Name string
}

func (c ForwardChain) String() string { return fmt.Sprintf("%s %s %s", c.Family, c.Table, c.Name) }

// DroppingChains returns the forward chains that drop by policy or by a last rule,
// and in which no rule or set singles out the sender.
func DroppingChains(sender Sender) (dropping []ForwardChain, err error) {
	conn := new(nftables.Conn)
	tables, err := conn.ListTables()
	if err != nil {
		return nil, err
	}
	family := FamilyOf(sender.Address)
	familyNames := map[nftables.TableFamily]string{nftables.TableFamilyINet: "inet", nftables.TableFamily(family): family.String()}
	for _, table := range tables {
		familyName, seesSender := familyNames[table.Family]
		if !seesSender || isDormant(table) {
			continue
		}
		chains, err := chainsOf(conn, table)
		if err != nil {
			return nil, err
		}
		for _, chain := range chains {
			if isForward(chain) && dropsTheRest(conn, chain) && !mentions(conn, chains, chain, sender) {
				dropping = append(dropping, ForwardChain{familyName, table.Name, chain.Name})
			}
		}
	}
	return dropping, nil
}

func isForward(chain *nftables.Chain) bool {
	return chain.Hooknum != nil && *chain.Hooknum == *nftables.ChainHookForward
}

// dropsTheRest reports whether a chain drops the packets that no rule with a match has decided on.
func dropsTheRest(conn *nftables.Conn, chain *nftables.Chain) bool {
	rules, _ := conn.GetRules(chain.Table, chain) // if they cannot be read, the policy is all that is known
	for _, rule := range rules {
		if drops, decides := unconditionalVerdict(rule); decides {
			return drops
		}
	}
	return chain.Policy != nil && *chain.Policy == nftables.ChainPolicyDrop
}

func unconditionalVerdict(rule *nftables.Rule) (drops, decides bool) {
	for _, e := range rule.Exprs {
		switch e := e.(type) {
		case *expr.Counter, *expr.Objref, *expr.Log:
		case *expr.Reject:
			return true, true
		case *expr.Verdict:
			return e.Kind == expr.VerdictDrop, e.Kind == expr.VerdictDrop || e.Kind == expr.VerdictAccept
		default:
			return false, false
		}
	}
	return false, false
}

// Mentions reports whether the forward chains of an inet table single out the sender.
func Mentions(table string, sender Sender) bool {
	conn := new(nftables.Conn)
	chains, _ := chainsOf(conn, inet(table))
	return slices.ContainsFunc(chains, func(chain *nftables.Chain) bool {
		return isForward(chain) && mentions(conn, chains, chain, sender)
	})
}

// mentions reports whether a rule that does not drop singles out the sender, in the chain start or
// in one of the table's chains that it leads to. It passes over what the library cannot read.
func mentions(conn *nftables.Conn, chains []*nftables.Chain, start *nftables.Chain, sender Sender) bool {
	reached := []*nftables.Chain{start}
	for i := 0; i < len(reached); i++ {
		rules, _ := conn.GetRules(start.Table, reached[i])
		for _, rule := range slices.DeleteFunc(rules, drops) {
			elements := lookedUp(conn, start.Table, rule)
			if sender.isMatchedBy(rule) || slices.ContainsFunc(elements, sender.isAmong) {
				return true
			}
			for _, chain := range chains {
				if leadsTo(rule, elements, chain) && !slices.Contains(reached, chain) {
					reached = append(reached, chain)
				}
			}
		}
	}
	return false
}

// drops reports whether a rule drops or rejects the packets that it matches.
func drops(rule *nftables.Rule) bool {
	return slices.ContainsFunc(rule.Exprs, func(e expr.Any) bool {
		_, rejects := e.(*expr.Reject)
		verdict, isVerdict := e.(*expr.Verdict)
		return rejects || isVerdict && verdict.Kind == expr.VerdictDrop
	})
}

// lookedUp returns the elements of each set or map that a rule looks into.
func lookedUp(conn *nftables.Conn, table *nftables.Table, rule *nftables.Rule) (sets [][]nftables.SetElement) {
	for _, e := range rule.Exprs {
		if lookup, ok := e.(*expr.Lookup); ok {
			elements, _ := conn.GetSetElements(&nftables.Set{Table: table, Name: lookup.SetName})
			sets = append(sets, elements)
		}
	}
	return sets
}

// leadsTo reports whether a rule jumps or goes to a chain, by itself or through one of its maps.
func leadsTo(rule *nftables.Rule, maps [][]nftables.SetElement, chain *nftables.Chain) bool {
	for _, e := range rule.Exprs {
		if verdict, ok := e.(*expr.Verdict); ok && verdict.Chain == chain.Name {
			return true
		}
	}
	// The library leaves a map's verdicts encoded.
	name := []byte(chain.Name + "\x00")
	namesChain := func(e nftables.SetElement) bool { return bytes.Contains(e.Val, name) }
	return slices.ContainsFunc(maps, func(elements []nftables.SetElement) bool { return slices.ContainsFunc(elements, namesChain) })
}

// isMatchedBy reports whether a rule compares a link's name or a source address, and the sender's fits.
func (s Sender) isMatchedBy(rule *nftables.Rule) bool {
	// value is what the register holds for a packet of the sender, or nil if that is not known.
	var value []byte
	for _, e := range rule.Exprs {
		switch e := e.(type) {
		case *expr.Meta:
			value = nil
			if e.Key == expr.MetaKeyIIFNAME {
				value = linkName(s.Link)
			}
			if e.Key == expr.MetaKeyIIF {
				value = s.linkIndex()
			}
		case *expr.Payload:
			value = nil
			if e.Base == expr.PayloadBaseNetworkHeader && e.Offset == Source.offset(FamilyOf(s.Address)) {
				value = s.Address.AsSlice()
			}
		case *expr.Bitwise:
			for i := range min(len(value), len(e.Mask)) {
				value[i] &= e.Mask[i]
			}
		case *expr.Cmp:
			if e.Op == Is && len(value) > 0 && bytes.HasPrefix(value, e.Data) {
				return true
			}
		default:
			value = nil
		}
	}
	return false
}

// linkIndex returns the index of the sender's link as a register holds it, or nil if there is no such link.
func (s Sender) linkIndex() []byte {
	link, err := netlink.LinkByName(s.Link)
	if err != nil {
		return nil
	}
	return hostOrder(uint32(link.Attrs().Index))
}

// isAmong reports whether the elements of a set hold the sender's link, or its address in a range.
func (s Sender) isAmong(elements []nftables.SetElement) bool {
	address := s.Address.AsSlice()
	var nearest nftables.SetElement
	hasRanges := false
	for _, e := range elements {
		if bytes.Contains(e.Key, linkName(s.Link)) {
			return true
		}
		hasRanges = hasRanges || e.IntervalEnd
		isBelow := len(e.Key) == len(address) && bytes.Compare(e.Key, address) <= 0
		order := bytes.Compare(e.Key, nearest.Key)
		if isBelow && (order > 0 || order == 0 && !e.IntervalEnd) {
			nearest = e
		}
	}
	return hasRanges && nearest.Key != nil && !nearest.IntervalEnd
}
