package nft

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/nlattr"
)

// batch is one transaction on one table. The nftables library's own cannot take the
// expression of MasqueradeToPorts, and it makes the kernel echo every rule.
type batch struct {
	table string
	// family is zero for inet.
	family nftables.TableFamily
	// canLog is false if LogChains must do without logging.
	canLog bool
	// sets counts those that were added. Each needs a number that is unique within the transaction.
	sets uint32
	// encoded has the messages as the kernel reads them, and last is the offset of the last one.
	encoded []byte
	last    int
	// owner is the sequence number of the next messages, by which the kernel tells which ones it rejects.
	owner uint32
}

// tableAttribute is the number under which each kind of message names its table.
const tableAttribute = 1

func (b *batch) add(kind uint16, flags netlink.HeaderFlags, attributes ...[]byte) {
	if b.isEmpty() {
		b.addFrame(unix.NFNL_MSG_BATCH_BEGIN)
	}
	b.startMessage(messageType(kind), flags, b.owner)
	b.encoded = append(b.encoded, header(uint8(cmp.Or(b.family, nftables.TableFamilyINet)), 0)...)
	b.encoded = appendText(b.encoded, tableAttribute, b.table)
	for _, attribute := range attributes {
		b.encoded = append(b.encoded, attribute...)
	}
	b.endMessage()
}

func (b *batch) isEmpty() bool { return len(b.encoded) == 0 }

// addFrame adds the message that begins or ends the transaction.
func (b *batch) addFrame(kind netlink.HeaderType) {
	b.startMessage(kind, 0, 0)
	b.encoded = append(b.encoded, header(unix.NFPROTO_UNSPEC, unix.NFNL_SUBSYS_NFTABLES)...)
	b.endMessage()
}

// startMessage adds a struct nlmsghdr.
func (b *batch) startMessage(kind netlink.HeaderType, flags netlink.HeaderFlags, sequence uint32) {
	b.last = len(b.encoded)
	b.encoded = binary.NativeEndian.AppendUint32(b.encoded, 0) // the length
	b.encoded = binary.NativeEndian.AppendUint16(b.encoded, uint16(kind))
	b.encoded = binary.NativeEndian.AppendUint16(b.encoded, uint16(netlink.Request|flags))
	b.encoded = binary.NativeEndian.AppendUint32(b.encoded, sequence)
	b.encoded = binary.NativeEndian.AppendUint32(b.encoded, 0) // the port, which the kernel knows
}

// endMessage makes the last message reach to the end of the batch.
func (b *batch) endMessage() {
	binary.NativeEndian.PutUint32(b.encoded[b.last:], uint32(len(b.encoded)-b.last))
}

// deleteTable adds the table first, so that it succeeds whether the table exists or not.
func (b *batch) deleteTable() {
	b.add(unix.NFT_MSG_NEWTABLE, netlink.Create)
	b.add(unix.NFT_MSG_DELTABLE, 0)
}

// addTable adds each thing before those that refer to it. The counters start at the given values.
func (b *batch) addTable(t *Table, counts map[string]uint64) {
	b.add(unix.NFT_MSG_NEWTABLE, netlink.Create)
	for _, name := range t.Counters {
		b.addCounter(name, counts[name])
	}
	chains := slices.Clone(t.Chains)
	for _, logChain := range t.LogChains {
		chain, sets := logChain.parts(b.canLog)
		chains = append(chains, chain)
		b.addCounter(logChain.UnloggedCounter(), counts[logChain.UnloggedCounter()])
		for _, set := range sets {
			b.addMap(set)
		}
	}
	for _, chain := range chains {
		b.addChain(chain)
	}
	for _, set := range t.Sets {
		b.addSet(set)
		b.changeElements(unix.NFT_MSG_NEWSETELEM, set, set.elements)
	}
	for _, chain := range chains {
		for _, rule := range chain.Rules {
			b.addRule(chain.Name, rule)
		}
	}
}

func (b *batch) addCounter(name string, packets uint64) {
	value := attribute(unix.NFTA_COUNTER_PACKETS, binary.BigEndian.AppendUint64(nil, packets))
	b.add(unix.NFT_MSG_NEWOBJ, netlink.Create,
		text(unix.NFTA_OBJ_NAME, name),
		number(unix.NFTA_OBJ_TYPE, uint32(nftables.ObjTypeCounter)),
		nested(unix.NFTA_OBJ_DATA, value))
}

func (b *batch) addChain(chain *Chain) {
	attributes := [][]byte{text(unix.NFTA_CHAIN_NAME, chain.Name)}
	if hook := chain.Hook; hook != (Hook{}) {
		place := [][]byte{
			number(unix.NFTA_HOOK_HOOKNUM, uint32(hook.Number)),
			number(unix.NFTA_HOOK_PRIORITY, uint32(hook.Priority)),
		}
		if hook.Device != "" {
			place = append(place, text(unix.NFTA_HOOK_DEV, hook.Device))
		}
		attributes = append(attributes, text(unix.NFTA_CHAIN_TYPE, string(hook.Type)), nested(unix.NFTA_CHAIN_HOOK, place...))
	}
	b.add(unix.NFT_MSG_NEWCHAIN, netlink.Create, attributes...)
}

func (b *batch) addRule(chain string, rule Rule) {
	attributes := [][]byte{
		text(unix.NFTA_RULE_CHAIN, chain),
		nested(unix.NFTA_RULE_EXPRESSIONS, []byte(rule.expressions)),
	}
	if rule.comment != "" {
		comment := userdata.AppendString(nil, userdata.TypeComment, rule.comment)
		attributes = append(attributes, attribute(unix.NFTA_RULE_USERDATA, comment))
	}
	b.add(unix.NFT_MSG_NEWRULE, netlink.Create|netlink.Append, attributes...)
}

// addSet gives the set no user data, since versions of nft disagree about its format.
func (b *batch) addSet(set Set) {
	b.sets++
	key := nftables.TypeIP6Addr
	if set.family == IPv4 {
		key = nftables.TypeIPAddr
	}
	attributes := [][]byte{text(unix.NFTA_SET_NAME, set.name), number(unix.NFTA_SET_ID, b.sets)}
	switch set.kind {
	case kindRanges:
		attributes = append(attributes, number(unix.NFTA_SET_FLAGS, unix.NFT_SET_INTERVAL))
	case kindPairs:
		key = nftables.MustConcatSetType(key, key)
	case kindChains:
		attributes = append(attributes,
			number(unix.NFTA_SET_FLAGS, unix.NFT_SET_MAP),
			number(unix.NFTA_SET_DATA_TYPE, unix.NFT_DATA_VERDICT))
	}
	attributes = append(attributes,
		number(unix.NFTA_SET_KEY_TYPE, key.GetNFTMagic()),
		number(unix.NFTA_SET_KEY_LEN, key.Bytes))
	b.add(unix.NFT_MSG_NEWSET, netlink.Create, attributes...)
}

func (b *batch) addMap(m Map) {
	b.sets++
	attributes := append(m.definition(), text(unix.NFTA_SET_NAME, m.name), number(unix.NFTA_SET_ID, b.sets))
	b.add(unix.NFT_MSG_NEWSET, netlink.Create, attributes...)
}

// updateSets changes the elements of old's sets into those of want's. The tables must have the same shape.
func (b *batch) updateSets(old, want *Table) {
	for i, wantSet := range want.Sets {
		oldSet := old.Sets[i]
		b.changeElements(unix.NFT_MSG_DELSETELEM, wantSet, oldSet.without(wantSet))
		b.changeElements(unix.NFT_MSG_NEWSETELEM, wantSet, wantSet.without(oldSet))
	}
}

// changeElements adds or deletes elements, as kind says.
func (b *batch) changeElements(kind uint16, set Set, elements []element) {
	const perMessage = 512 // an attribute holds 64 kB
	var list []byte
	for chunk := range slices.Chunk(elements, perMessage) {
		list = list[:0]
		for _, e := range chunk {
			list = e.append(list, set.kind)
		}
		b.add(kind, 0, text(unix.NFTA_SET_ELEM_LIST_SET, set.name), nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, list))
	}
}

func (e element) append(list []byte, kind setKind) []byte {
	switch kind {
	case kindPairs:
		return appendSetElement(list, slices.Concat(e.first.AsSlice(), e.second.AsSlice()), nil)
	case kindChains:
		return e.appendGoto(list)
	default:
		return e.appendRange(list)
	}
}

func (e element) appendGoto(list []byte) []byte {
	code := int32(unix.NFT_GOTO) // a negative constant cannot be converted to uint32 directly
	verdict := nested(unix.NFTA_DATA_VERDICT,
		number(unix.NFTA_VERDICT_CODE, uint32(code)),
		text(unix.NFTA_VERDICT_CHAIN, e.chain))
	return appendSetElement(list, e.first.AsSlice(), nested(unix.NFTA_SET_ELEM_DATA, verdict))
}

var endsRange = number(unix.NFTA_SET_ELEM_FLAGS, unix.NFT_SET_ELEM_INTERVAL_END)

// appendRange adds the range's first address, and the one after its last.
func (e element) appendRange(list []byte) []byte {
	list = appendSetElement(list, e.first.AsSlice(), nil)
	afterLast := e.second.Next()
	if !afterLast.IsValid() {
		return list // a range that runs to the very last address has no end
	}
	return appendSetElement(list, afterLast.AsSlice(), endsRange)
}

// appendSetElement adds a key, followed by further attributes if there are any.
func appendSetElement(list, key, more []byte) []byte {
	list, element := nlattr.Start(list, unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED)
	list, keyStart := nlattr.Start(list, unix.NFTA_SET_ELEM_KEY|unix.NLA_F_NESTED)
	list, value := nlattr.Start(list, unix.NFTA_DATA_VALUE)
	list = nlattr.End(append(list, key...), value)
	list = nlattr.End(list, keyStart)
	return nlattr.End(append(list, more...), element)
}

// finish ends the transaction, and returns all of it. Only its last change is acknowledged.
func (b *batch) finish() []byte {
	const flagsOffset = 6 // in struct nlmsghdr
	flags := b.encoded[b.last+flagsOffset:]
	binary.NativeEndian.PutUint16(flags, binary.NativeEndian.Uint16(flags)|uint16(netlink.Acknowledge))
	b.addFrame(unix.NFNL_MSG_BATCH_END)
	return b.encoded
}
