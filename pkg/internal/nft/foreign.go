package nft

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// ForwardChain names a chain on the forward hook.
type ForwardChain struct {
	// Family is "inet", "ip" or "ip6".
	Family string
	Table  string
	Name   string
}

func (c ForwardChain) String() string { return fmt.Sprintf("%s %s %s", c.Family, c.Table, c.Name) }

// DroppingChains returns the forward chains that drop by policy or by a last rule,
// and in which no rule or set matches the sender in particular.
func DroppingChains(sender Sender) ([]ForwardChain, error) {
	conn := new(nftables.Conn)
	tables, err := conn.ListTables()
	if err != nil {
		return nil, err
	}
	var dropping []ForwardChain
	for _, table := range tables {
		familyName, seesSender := familyNameFor(table, FamilyOf(sender.Address))
		if !seesSender || isDormant(table) {
			continue
		}
		chains, err := chainsOf(conn, table)
		if err != nil {
			return nil, err
		}
		for _, chain := range chains {
			if !isForward(chain) || !dropsByDefault(conn, chain) {
				continue
			}
			if !mentions(conn, chains, chain, sender) {
				dropping = append(dropping, ForwardChain{Family: familyName, Table: table.Name, Name: chain.Name})
			}
		}
	}
	return dropping, nil
}

// familyNameFor returns the name of a table's family, or false if the table sees no packets of the given one.
func familyNameFor(table *nftables.Table, packets Family) (string, bool) {
	switch table.Family {
	case nftables.TableFamilyINet:
		return "inet", true
	case nftables.TableFamily(packets):
		return packets.String(), true
	}
	return "", false
}

func isForward(chain *nftables.Chain) bool {
	return chain.Hooknum != nil && *chain.Hooknum == *nftables.ChainHookForward
}

// dropsByDefault reports whether a chain drops the packets that no rule with a match has decided on.
func dropsByDefault(conn *nftables.Conn, chain *nftables.Chain) bool {
	rules, _ := conn.GetRules(chain.Table, chain) // if they cannot be read, the policy is all that is known
	for _, rule := range rules {
		if drops, decides := unconditionalVerdict(rule); decides {
			return drops
		}
	}
	return chain.Policy != nil && *chain.Policy == nftables.ChainPolicyDrop
}

// unconditionalVerdict reports whether a rule accepts or drops every packet, and which of the two.
func unconditionalVerdict(rule *nftables.Rule) (drops, decides bool) {
	for _, e := range rule.Exprs {
		switch e := e.(type) {
		case *expr.Counter, *expr.Objref, *expr.Log:
			// These let every packet go on.
		case *expr.Reject:
			return true, true
		case *expr.Verdict:
			drops := e.Kind == expr.VerdictDrop
			accepts := e.Kind == expr.VerdictAccept
			return drops, drops || accepts
		default:
			return false, false
		}
	}
	return false, false
}

// Mentions reports whether the forward chains of an inet table match the sender in particular.
func Mentions(table string, sender Sender) bool {
	conn := new(nftables.Conn)
	chains, _ := chainsOf(conn, inet(table))
	return slices.ContainsFunc(chains, func(chain *nftables.Chain) bool {
		return isForward(chain) && mentions(conn, chains, chain, sender)
	})
}

// mentions reports whether a rule that does not drop matches the sender in particular, in the chain start
// or in one of the table's chains that it leads to. It passes over what the library cannot read.
func mentions(conn *nftables.Conn, chains []*nftables.Chain, start *nftables.Chain, sender Sender) bool {
	// reached grows while it is walked.
	reached := []*nftables.Chain{start}
	for i := 0; i < len(reached); i++ {
		rules, _ := conn.GetRules(start.Table, reached[i])
		for _, rule := range rules {
			if dropsOrRejects(rule) {
				continue
			}
			sets := setsOf(conn, start.Table, rule)
			if sender.isMatchedBy(rule) || slices.ContainsFunc(sets, sender.isAmong) {
				return true
			}
			for _, chain := range chains {
				if leadsTo(rule, sets, chain) && !slices.Contains(reached, chain) {
					reached = append(reached, chain)
				}
			}
		}
	}
	return false
}

// dropsOrRejects reports whether a rule does either to the packets that it matches.
func dropsOrRejects(rule *nftables.Rule) bool {
	for _, e := range rule.Exprs {
		switch e := e.(type) {
		case *expr.Reject:
			return true
		case *expr.Verdict:
			if e.Kind == expr.VerdictDrop {
				return true
			}
		}
	}
	return false
}

// setsOf returns the elements of each set or map that a rule looks into.
func setsOf(conn *nftables.Conn, table *nftables.Table, rule *nftables.Rule) [][]nftables.SetElement {
	var sets [][]nftables.SetElement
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
	// The library leaves a map's verdicts encoded, so this looks for the chain's name in their bytes.
	name := []byte(chain.Name + "\x00")
	for _, elements := range maps {
		for _, element := range elements {
			if bytes.Contains(element.Val, name) {
				return true
			}
		}
	}
	return false
}
