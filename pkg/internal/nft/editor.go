package nft

import (
	"encoding/binary"
	"fmt"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Editor keeps a table that is too large to hold in memory or to compare, so its caller says what changes. Like a Keeper,
// it trusts the table to stay as it was written until an event says otherwise. It is not safe for concurrent use.
type Editor struct {
	// keeper gets the events.
	keeper *Keeper
	// known is true if the last transaction went in.
	known bool
}

// Editor returns the editor of a table. It calls changed, which must not block, when Rewrite or Remove is due again.
func (c *Conn) Editor(table string, changed func()) *Editor {
	return &Editor{keeper: c.Keeper(table, changed)}
}

// Intact reports whether the table is as the last transaction left it. If not, it needs a Rewrite.
func (e *Editor) Intact() bool { return e.known && e.keeper.events.Load() == 0 }

// Touched returns the chain or set that another program changed last, or "" if that was anything else.
func (e *Editor) Touched() string {
	if name := e.keeper.touched.Load(); name != nil {
		return *name
	}
	return ""
}

// Edit applies all the changes that a function makes, or none of them.
func (e *Editor) Edit(change func(*Transaction)) error { return e.apply(e.begin(), change) }

// Rewrite replaces the table by what a function adds to an empty one, in one transaction. It may call that twice.
// Sets that packets fill, those of Clients and of LogChains, stay as they are unless another program has changed
// the table. So one that needs another size needs another name.
func (e *Editor) Rewrite(fill func(*Transaction)) (Result, error) {
	events := e.keeper.events.Swap(0)
	result := Restored
	if events&tableChanged == 0 && isActive(e.keeper.name) {
		if e.rewriteAroundClients(fill) == nil {
			return Replaced, nil
		}
		// The old table may hold something that can only go with all of it.
		result = Replaced
	}
	t := e.begin()
	t.batch.deleteTable()
	t.batch.add(unix.NFT_MSG_NEWTABLE, netlink.Create)
	if err := e.apply(t, fill); err != nil {
		e.keeper.events.Or(events)
		return Unchanged, err
	}
	return result, nil
}

// rewriteAroundClients deletes each part of the table but for the sets of Clients that fill asks for again.
func (e *Editor) rewriteAroundClients(fill func(*Transaction)) error {
	chains, err := chainsOf(new(nftables.Conn), inet(e.keeper.name))
	if err != nil {
		return err
	}
	sets, err := setFlags(e.keeper.name)
	if err != nil {
		return err
	}
	t := e.begin()
	t.batch.add(unix.NFT_MSG_DELRULE, 0) // without a chain, this means all rules
	for name, flags := range sets {
		if flags&unix.NFT_SET_TIMEOUT != 0 {
			t.inherited[name] = true
		} else {
			t.deleteSet(name)
		}
	}
	for _, chain := range chains {
		t.DeleteChain(chain.Name)
	}
	return e.apply(t, fill)
}

func (e *Editor) begin() *Transaction {
	b := batch{table: e.keeper.name, canLog: e.keeper.conn.CanLog()}
	return &Transaction{batch: b, inherited: map[string]bool{}}
}

// apply completes a transaction by a function, and commits it.
func (e *Editor) apply(t *Transaction, complete func(*Transaction)) error {
	complete(t)
	t.SetOwner(0)
	for name := range t.inherited {
		t.deleteSet(name)
	}
	if t.batch.isEmpty() {
		return nil
	}
	err := e.keeper.conn.commit(&t.batch)
	e.known = err == nil
	if err != nil {
		return fmt.Errorf("write nftables table inet %s: %w", e.keeper.name, err)
	}
	return nil
}

// Remove deletes the table, and reports whether there was one.
func (e *Editor) Remove() (bool, error) {
	e.known = false
	return e.keeper.Remove()
}

// isActive reports whether a table exists, and is not dormant.
func isActive(table string) bool {
	found, err := new(nftables.Conn).ListTableOfFamily(table, nftables.TableFamilyINet)
	return err == nil && !isDormant(found)
}

// setFlags returns the flags of each of a table's sets and maps, by its name. It reads no elements.
func setFlags(table string) (map[string]uint32, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	replies, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: messageType(unix.NFT_MSG_GETSET), Flags: netlink.Request | netlink.Dump},
		Data:   appendText(header(unix.NFPROTO_INET, 0), tableAttribute, table),
	})
	if err != nil {
		return nil, err
	}
	const flagsSize = 4
	sets := map[string]uint32{}
	for _, reply := range replies {
		name := unix.ByteSliceToString(findAttribute(reply.Data, unix.NFTA_SET_NAME))
		sets[name] = 0
		if flags := findAttribute(reply.Data, unix.NFTA_SET_FLAGS); len(flags) == flagsSize {
			sets[name] = binary.BigEndian.Uint32(flags)
		}
	}
	return sets, nil
}
