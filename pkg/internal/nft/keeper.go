package nft

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/google/nftables"
)

// The kinds of event that a Keeper is notified of, as bits.
const (
	tableChanged = 1 << iota
	eventsLost
)

// Keeper keeps one table. It trusts the table to stay as it was written until an event says
// otherwise, and then replaces it whole. It is not safe for concurrent use.
type Keeper struct {
	conn    *Conn
	name    string
	family  nftables.TableFamily
	changed func()
	// events has the kinds of event that have come since the table was last written.
	events atomic.Uint32
	// touched is what partOf makes of the last event.
	touched atomic.Pointer[string]
	// written is what the kernel holds, or nil if that is not known.
	written *Table
	// takenOver is false while the table is still the one that an earlier process left.
	takenOver bool
}

// Keeper returns the keeper of a table. It calls changed, which must not block, when Sync or Remove is due again.
func (c *Conn) Keeper(table string, changed func()) *Keeper { return c.keeper(inet(table), changed) }

func (c *Conn) keeper(table *nftables.Table, changed func()) *Keeper {
	k := &Keeper{conn: c, name: table.Name, family: table.Family, changed: changed}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.keepers[k.name] = k
	return k
}

func (k *Keeper) table() *nftables.Table { return &nftables.Table{Name: k.name, Family: k.family} }

func (k *Keeper) notify(event uint32) {
	k.events.Or(event)
	k.changed()
}

// Touched returns the chain or set of the written table that another program changed last.
// It is "" if the last change was to anything else, such as the table as a whole.
func (k *Keeper) Touched() string {
	name := k.touched.Load()
	if name == nil || k.written == nil {
		return ""
	}
	isChain := slices.ContainsFunc(k.written.Chains, func(chain *Chain) bool { return chain.Name == *name })
	isSet := slices.ContainsFunc(k.written.Sets, func(set Set) bool { return set.name == *name })
	isLogChain := slices.ContainsFunc(k.written.LogChains, func(chain LogChain) bool { return chain.Name == *name })
	if !isChain && !isLogChain && !isSet {
		return ""
	}
	return *name
}

// Result is what Sync had to do.
type Result uint8

// The results.
const (
	Unchanged Result = iota
	// Updated means that only the elements of sets were changed.
	Updated
	// Replaced means that a table which seemed intact was written anew.
	Replaced
	// Restored means that the table was missing, or had been changed by another program.
	Restored
)

// Inherited reports whether the table that an earlier process left is still there, and seems intact.
func (k *Keeper) Inherited() bool {
	if k.takenOver || k.events.Load()&tableChanged != 0 {
		return false
	}
	return verify(k.table()) == nil
}

// Sync makes the table as it is wanted, in one transaction. The keeper holds on to want.
func (k *Keeper) Sync(want *Table) (Result, error) {
	events := k.events.Swap(0)
	b, result := k.plan(want, events)
	if result == Unchanged {
		return Unchanged, nil
	}
	if err := k.conn.commit(b); err != nil {
		k.written = nil // so the next attempt writes the whole table
		k.events.Or(events)
		return Unchanged, fmt.Errorf("write nftables table %s: %w", describe(k.table()), err)
	}
	k.written = want
	k.takenOver = true
	return result, nil
}

// plan returns the transaction that leads to want, and what it amounts to.
func (k *Keeper) plan(want *Table, events uint32) (*batch, Result) {
	b := &batch{table: k.name, family: k.family, canLog: k.conn.CanLog()}
	contentKnown := events == 0 && k.written != nil
	if contentKnown && sameShape(k.written, want) {
		b.updateSets(k.written, want)
		if b.isEmpty() {
			return b, Unchanged
		}
		return b, Updated
	}

	damaged := events&tableChanged != 0 || verify(k.table()) != nil
	counts, _ := Counts(k.name) // those of a missing table start at zero
	b.deleteTable()
	b.addTable(want, counts)
	if damaged {
		return b, Restored
	}
	return b, Replaced
}

// Remove deletes the table, and reports whether there was one.
func (k *Keeper) Remove() (bool, error) {
	k.events.Store(0)
	k.written = nil
	k.takenOver = true
	if !exists(k.table()) {
		return false, nil
	}
	b := &batch{table: k.name, family: k.family}
	b.deleteTable()
	if err := k.conn.commit(b); err != nil {
		return false, fmt.Errorf("remove nftables table %s: %w", describe(k.table()), err)
	}
	return true, nil
}
