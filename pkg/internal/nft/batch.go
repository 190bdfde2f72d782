package nft

import (
	"encoding/binary"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// batch is one transaction on one table. It stands in for the library's own, which cannot
// take the expression of MasqueradeToPorts, and has the kernel echo every rule.
type batch struct {
	table    string
	messages []netlink.Message
}

// tableAttribute is the number under which each kind of message names its table.
const tableAttribute = 1

func (b *batch) add(kind uint16, flags netlink.HeaderFlags, attributes ...[]byte) {
	header := []byte{unix.NFPROTO_INET, unix.NFNETLINK_V0, 0, 0}
	b.messages = append(b.messages, netlink.Message{
		Header: netlink.Header{Type: messageType(kind), Flags: netlink.Request | flags},
		Data:   slices.Concat(header, text(tableAttribute, b.table), slices.Concat(attributes...)),
	})
}

func messageType(kind uint16) netlink.HeaderType {
	return netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | kind)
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
		packets := attribute(unix.NFTA_COUNTER_PACKETS, binary.BigEndian.AppendUint64(nil, counts[name]))
		b.add(unix.NFT_MSG_NEWOBJ, netlink.Create,
			text(unix.NFTA_OBJ_NAME, name),
			number(unix.NFTA_OBJ_TYPE, uint32(nftables.ObjTypeCounter)),
			nested(unix.NFTA_OBJ_DATA, packets))
	}
	for _, chain := range t.Chains {
		b.addChain(chain)
	}
	for i, set := range t.Sets {
		b.addSet(set, uint32(i+1))
		b.changeElements(unix.NFT_MSG_NEWSETELEM, set, set.elements)
	}
	for _, chain := range t.Chains {
		for _, rule := range chain.Rules {
			b.addRule(chain.Name, rule)
		}
	}
}

func (b *batch) addChain(chain *Chain) {
	attributes := [][]byte{text(unix.NFTA_CHAIN_NAME, chain.Name)}
	if hook := chain.Hook; hook != (Hook{}) {
		attributes = append(attributes,
			text(unix.NFTA_CHAIN_TYPE, string(hook.Type)),
			nested(unix.NFTA_CHAIN_HOOK,
				number(unix.NFTA_HOOK_HOOKNUM, uint32(hook.Number)),
				number(unix.NFTA_HOOK_PRIORITY, uint32(hook.Priority))))
	}
	b.add(unix.NFT_MSG_NEWCHAIN, netlink.Create, attributes...)
}

func (b *batch) addRule(chain string, rule Rule) {
	attributes := [][]byte{text(unix.NFTA_RULE_CHAIN, chain), nested(unix.NFTA_RULE_EXPRESSIONS, []byte(rule.expressions))}
	if rule.comment != "" {
		comment := userdata.AppendString(nil, userdata.TypeComment, rule.comment)
		attributes = append(attributes, attribute(unix.NFTA_RULE_USERDATA, comment))
	}
	b.add(unix.NFT_MSG_NEWRULE, netlink.Create|netlink.Append, attributes...)
}

// addSet gives the set no user data. That is where versions of nft disagree.
func (b *batch) addSet(set Set, id uint32) {
	key := nftables.TypeIP6Addr
	if set.family == IPv4 {
		key = nftables.TypeIPAddr
	}
	attributes := [][]byte{text(unix.NFTA_SET_NAME, set.name), number(unix.NFTA_SET_ID, id)}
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
	attributes = append(attributes, number(unix.NFTA_SET_KEY_TYPE, key.GetNFTMagic()), number(unix.NFTA_SET_KEY_LEN, key.Bytes))
	b.add(unix.NFT_MSG_NEWSET, netlink.Create, attributes...)
}

// changeElements adds or deletes elements, as kind says.
func (b *batch) changeElements(kind uint16, set Set, elements []element) {
	const perMessage = 512 // an attribute holds 64 kB
	for chunk := range slices.Chunk(elements, perMessage) {
		var list []byte
		for _, e := range chunk {
			list = append(list, e.encode(set.kind)...)
		}
		b.add(kind, 0, text(unix.NFTA_SET_ELEM_LIST_SET, set.name), nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, list))
	}
}

func (e element) encode(kind setKind) []byte {
	item := func(key []byte, more []byte) []byte {
		return nested(unix.NFTA_LIST_ELEM, nested(unix.NFTA_SET_ELEM_KEY, attribute(unix.NFTA_DATA_VALUE, key)), more)
	}
	switch kind {
	case kindPairs:
		return item(slices.Concat(e.first.AsSlice(), e.second.AsSlice()), nil)
	case kindChains:
		code := int32(unix.NFT_GOTO)
		verdict := nested(unix.NFTA_DATA_VERDICT, number(unix.NFTA_VERDICT_CODE, uint32(code)), text(unix.NFTA_VERDICT_CHAIN, e.chain))
		return item(e.first.AsSlice(), nested(unix.NFTA_SET_ELEM_DATA, verdict))
	}
	// A range is its first address and the one after its last. One that runs to the very last address has no end.
	start := item(e.first.AsSlice(), nil)
	end := e.second.Next()
	if !end.IsValid() {
		return start
	}
	return append(start, item(end.AsSlice(), number(unix.NFTA_SET_ELEM_FLAGS, unix.NFT_SET_ELEM_INTERVAL_END))...)
}

// framed returns the messages between the two that begin and end a transaction. Only the last is acknowledged.
func (b *batch) framed() []netlink.Message {
	frame := func(kind netlink.HeaderType) netlink.Message {
		return netlink.Message{
			Header: netlink.Header{Type: kind, Flags: netlink.Request},
			Data:   []byte{unix.NFPROTO_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES},
		}
	}
	messages := append([]netlink.Message{frame(unix.NFNL_MSG_BATCH_BEGIN)}, b.messages...)
	messages[len(messages)-1].Header.Flags |= netlink.Acknowledge
	return append(messages, frame(unix.NFNL_MSG_BATCH_END))
}

func attribute(kind uint16, data []byte) []byte {
	encoded, err := netlink.MarshalAttributes([]netlink.Attribute{{Type: kind, Data: data}})
	if err != nil {
		panic(err) // only a value of over 64 kB fails, and changeElements keeps below that
	}
	return encoded
}

func text(kind uint16, value string) []byte { return attribute(kind, []byte(value+"\x00")) }

func number(kind uint16, value uint32) []byte {
	return attribute(kind, binary.BigEndian.AppendUint32(nil, value))
}

func nested(kind uint16, attributes ...[]byte) []byte {
	return attribute(kind|unix.NLA_F_NESTED, slices.Concat(attributes...))
}
