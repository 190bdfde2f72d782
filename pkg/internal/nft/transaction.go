package nft

import (
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/nlattr"
)

// Transaction is a list of changes to an Editor's table. Each thing must be added
// before those that refer to it, and deleted after them.
type Transaction struct {
	batch batch
	// inherited has the names of the sets of Clients that a rewrite has found, and not been asked for yet.
	inherited map[string]bool
	// list is the last list of elements.
	list elementList
}

// elementList is a message that further elements of the same map can join, as long as it is the last.
type elementList struct {
	kind  uint16
	of    Map
	owner uint32
	// start is the offset of the attribute that has the elements, and end that of the message's end.
	start, end int
}

// SetOwner gives the changes that follow a number, which a Rejection names.
func (t *Transaction) SetOwner(owner uint32) { t.batch.owner = owner }

// Grow makes room for so many more bytes. That saves copying a large transaction again and again.
func (t *Transaction) Grow(bytes int) { t.batch.encoded = slices.Grow(t.batch.encoded, bytes) }

// AddChain adds a chain with its rules.
func (t *Transaction) AddChain(chain *Chain) {
	t.batch.addChain(chain)
	for _, rule := range chain.Rules {
		t.batch.addRule(chain.Name, rule)
	}
}

// AddCounter adds a counter, unless the table has it.
func (t *Transaction) AddCounter(name string) { t.batch.addCounter(name, 0) }

// AddLogChain adds one with its sets and its counter.
func (t *Transaction) AddLogChain(logChain LogChain) {
	chain, sets := logChain.parts(t.batch.canLog)
	t.AddCounter(logChain.UnloggedCounter())
	for _, set := range sets {
		t.AddMap(set)
	}
	t.AddChain(chain)
}

// DeleteChain deletes a chain with its rules.
func (t *Transaction) DeleteChain(name string) {
	t.batch.add(unix.NFT_MSG_DELCHAIN, 0, text(unix.NFTA_CHAIN_NAME, name))
}

// AddMap adds an empty map. Like a Set, it has no user data.
func (t *Transaction) AddMap(m Map) {
	if t.inherited[m.name] {
		delete(t.inherited, m.name)
		return
	}
	t.batch.addMap(m)
}

// DeleteMap deletes a map with its elements.
func (t *Transaction) DeleteMap(m Map) { t.deleteSet(m.name) }

func (t *Transaction) deleteSet(name string) {
	t.batch.add(unix.NFT_MSG_DELSET, 0, text(unix.NFTA_SET_NAME, name))
}

// AddElement adds an element, whose key the map must not have.
func (t *Transaction) AddElement(e Element) {
	start := t.startElement(unix.NFT_MSG_NEWSETELEM, netlink.Create|netlink.Excl, e.Map)
	t.batch.encoded = e.appendKey(t.batch.encoded)
	t.batch.encoded = e.appendData(t.batch.encoded)
	t.endElement(start)
}

// DeleteElement deletes an element, whose key the map must have.
func (t *Transaction) DeleteElement(e Element) {
	start := t.startElement(unix.NFT_MSG_DELSETELEM, 0, e.Map)
	t.batch.encoded = e.appendKey(t.batch.encoded)
	t.endElement(start)
}

// startElement begins an element in the last message if it fits there, or else in a new one. It returns its offset.
func (t *Transaction) startElement(kind uint16, flags netlink.HeaderFlags, of Map) (start int) {
	const fullList = 60 << 10 // an attribute holds 64 kB
	b := &t.batch
	isLast := !b.isEmpty() && t.list.end == len(b.encoded)
	isAlike := t.list.kind == kind && t.list.of == of && t.list.owner == b.owner
	if !isLast || !isAlike || t.list.end-t.list.start > fullList {
		b.add(kind, flags)
		b.encoded = appendText(b.encoded, unix.NFTA_SET_ELEM_LIST_SET, of.name)
		t.list = elementList{kind: kind, of: of, owner: b.owner}
		b.encoded, t.list.start = nlattr.Start(b.encoded, unix.NFTA_SET_ELEM_LIST_ELEMENTS|unix.NLA_F_NESTED)
	}
	b.encoded, start = nlattr.Start(b.encoded, unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED)
	return start
}

// endElement completes the element at an offset, and the list and message around it.
func (t *Transaction) endElement(start int) {
	b := &t.batch
	b.encoded = nlattr.End(b.encoded, start)
	b.encoded = nlattr.End(b.encoded, t.list.start)
	b.endMessage()
	t.list.end = len(b.encoded)
}
