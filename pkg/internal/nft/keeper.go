package nft

import (
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// What a Keeper may have heard since it last wrote its table.
const (
	tableChanged = 1 << iota
	eventsLost
)

// Keeper keeps one table. It trusts the table to stay as it was written until it hears
// otherwise, and then replaces it whole. It is not safe for concurrent use.
type Keeper struct {
	conn    *Conn
	name    string
	changed func()
	heard   atomic.Uint32
	// written is what the kernel holds, or nil if that is not known.
	written *Table
	// owns is false while the table is still the one that an earlier process left.
	owns bool
}

// Keeper returns the keeper of a table. It calls changed, which must not block, when Sync or Remove is due again.
func (c *Conn) Keeper(table string, changed func()) *Keeper {
	k := &Keeper{conn: c, name: table, changed: changed}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.keepers[table] = k
	return k
}

func (k *Keeper) notify(news uint32) {
	k.heard.Or(news)
	k.changed()
}

// Result is what Sync had to do.
type Result uint8

// The results.
const (
	Unchanged Result = iota
	// Updated means that only the elements of sets were changed.
	Updated
	// Replaced means that a table which seemed whole was written anew.
	Replaced
	// Restored means that the table was missing, or had been changed by another program.
	Restored
)

// Inherited reports whether the table that an earlier process left is still there, and seems whole.
func (k *Keeper) Inherited() bool {
	return !k.owns && k.heard.Load()&tableChanged == 0 && Verify(k.name) == nil
}

// Sync makes the table as it is wanted, in one transaction. The keeper holds on to want.
func (k *Keeper) Sync(want *Table) (Result, error) {
	heard := k.heard.Swap(0)
	b := &batch{table: k.name}
	result := Updated
	if heard == 0 && k.written != nil && sameShape(k.written, want) {
		for i, set := range want.Sets {
			old := k.written.Sets[i]
			b.changeElements(unix.NFT_MSG_DELSETELEM, set, old.without(set))
			b.changeElements(unix.NFT_MSG_NEWSETELEM, set, set.without(old))
		}
		if len(b.messages) == 0 {
			return Unchanged, nil
		}
	} else {
		result = Replaced
		if heard&tableChanged != 0 || Verify(k.name) != nil {
			result = Restored
		}
		counts, _ := Counts(k.name) // those of a missing table start at zero
		b.deleteTable()
		b.addTable(want, counts)
	}
	if err := k.conn.commit(b); err != nil {
		k.written = nil // so the next attempt writes the whole table
		k.heard.Or(heard)
		return Unchanged, fmt.Errorf("write nftables table inet %s: %w", k.name, err)
	}
	k.written = want
	k.owns = true
	return result, nil
}

// Remove deletes the table, and reports whether there was one.
func (k *Keeper) Remove() (bool, error) {
	k.heard.Store(0)
	k.written = nil
	k.owns = true
	if !Exists(k.name) {
		return false, nil
	}
	b := &batch{table: k.name}
	b.deleteTable()
	if err := k.conn.commit(b); err != nil {
		return false, fmt.Errorf("remove nftables table inet %s: %w", k.name, err)
	}
	return true, nil
}
