package nft

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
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
// in tables where no rule or set singles out the sender.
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
			isForward := chain.Hooknum != nil && *chain.Hooknum == *nftables.ChainHookForward
			if isForward && dropsTheRest(conn, chain) && !mentions(conn, table, sender) {
				dropping = append(dropping, ForwardChain{familyName, table.Name, chain.Name})
			}
		}
	}
	return dropping, nil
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

// Mentions reports whether a rule or set of an inet table singles out the sender.
func Mentions(table string, sender Sender) bool {
	return mentions(new(nftables.Conn), inet(table), sender)
}

// mentions passes over what the library cannot read.
func mentions(conn *nftables.Conn, table *nftables.Table, sender Sender) bool {
	chains, _ := chainsOf(conn, table)
	for _, chain := range chains {
		rules, _ := conn.GetRules(table, chain)
		if slices.ContainsFunc(rules, sender.isMatchedBy) {
			return true
		}
	}
	sets, _ := conn.GetSets(table)
	for _, set := range sets {
		elements, _ := conn.GetSetElements(set)
		if sender.isAmong(elements) {
			return true
		}
	}
	return false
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
			} else if link, err := net.InterfaceByName(s.Link); e.Key == expr.MetaKeyIIF && err == nil {
				value = hostOrder(uint32(link.Index))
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
