package cluster

import (
	"bytes"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// maxNameLength is the longest name that Kubernetes allows a Node.
const maxNameLength = 253

// The keys of a node in a nodes file.
const (
	keyName      = "name"
	keyAddress   = "address"
	keySubnets   = "subnets"
	keyTunnels   = "tunnels"
	keyMAC       = "mac"
	keyPublicKey = "publicKey"
)

// fileFormat has room for 50,000 nodes with two subnets each.
var fileFormat = yamlfile.Format{
	Limits:       yamlfile.Limits{Size: yamlfile.MaxSize, Values: 500_000},
	ConfigMapKey: "nodes.yaml",
}

// entry is a node of a nodes file, and where it stands there.
type entry struct {
	Node
	line        int
	addressLine int
	subnetLines []subnetLine
	// refused has the keys whose values could not be read.
	refused []string
}

type subnetLine struct {
	subnet netip.Prefix
	line   int
}

// ParseFile reads a nodes file, which must list the node named self, in any letter case.
// That node gets the name as it is given here. Nodes that come earlier in the file count as older.
func ParseFile(data []byte, self string) ([]Node, error) {
	entries, faults := parseEntries(data, self)
	if err := faults.Err(); err != nil {
		return nil, err
	}
	nodes := nodesOf(entries)
	nodes[findSelf(entries, self)].Name = self
	return nodes, nil
}

// SpellingInFile returns a node's name as a nodes file has it, or else as it is given.
func SpellingInFile(data []byte, name string) string {
	// A large file takes long to parse, and most have the name in no other letter case.
	exact := bytes.Count(data, []byte(name))
	if exact > 0 && exact == bytes.Count(bytes.ToLower(data), bytes.ToLower([]byte(name))) {
		return name
	}
	entries, _ := parseEntries(data, name)
	if index := findSelf(entries, name); index >= 0 {
		return entries[index].Name
	}
	return name
}

func nodesOf(entries []*entry) []Node {
	nodes := make([]Node, len(entries))
	for i, e := range entries {
		nodes[i] = e.Node
	}
	return nodes
}

// findSelf returns the index of the entry with a name, or else of the only one that differs from it in letter case, or -1.
func findSelf(entries []*entry, self string) int {
	self = yamlfile.Plain(self)
	var alike []int
	for i, e := range entries {
		if e.Name == self {
			return i
		}
		if strings.EqualFold(e.Name, self) {
			alike = append(alike, i)
		}
	}
	if len(alike) != 1 {
		return -1
	}
	return alike[0]
}

// parseEntries returns what can be read, and the faults for which an agent refuses the file. self may be "" for no node.
func parseEntries(data []byte, self string) ([]*entry, yamlfile.Faults) {
	var entries []*entry
	lineOfName := map[string]int{}
	document := yamlfile.ParseList(data, fileFormat, func(item yamlfile.Value) {
		e := parseEntry(item)
		if e == nil {
			return
		}
		if line, seen := lineOfName[e.Name]; seen {
			item.Refuse(fmt.Sprintf("node %q is listed twice", e.Name), fmt.Sprintf("keep this one or that in line %d", line))
		} else if e.Name != "" {
			lineOfName[e.Name] = e.line
		}
		e.Created = int64(len(entries))
		entries = append(entries, e)
	})

	switch {
	case len(entries) == 0 && len(document.Faults()) == 0:
		document.Add(yamlfile.Fault{Problem: "it lists no nodes", Hint: "list each with its name, address and subnets"})
	case document.Whole() && len(lineOfName) > 0 && self != "" && findSelf(entries, self) < 0:
		document.Add(unknownNodeError(self, maps.Keys(lineOfName)))
	}
	return entries, document.Faults()
}

// parseEntry returns nil if the item is not even a mapping.
func parseEntry(item yamlfile.Value) *entry {
	fields, ok := item.Fields("a node", keyName, keyAddress, keySubnets, keyTunnels, keyMAC, keyPublicKey)
	if !ok {
		return nil
	}
	e := &entry{line: item.Line()}
	var offer Offer
	for _, field := range fields {
		switch field.Key {
		case keyName:
			e.Name, ok = field.Text(keyName)
		case keyAddress:
			e.Underlay, ok = parseField(field, parseAddress, "write one such as 192.0.2.10, without a prefix length or a port")
			e.addressLine = field.Line()
		case keySubnets:
			ok = e.addSubnets(field.Value)
		case keyTunnels:
			e.Tunnel, offer.Receives, ok = parseTunnelList(field.Value)
			offer.Sends = offer.Receives
		case keyMAC:
			offer.MAC, ok = parseField(field, ParseMAC, "copy it from plaitctl status on that node")
		case keyPublicKey:
			offer.Key, ok = parseField(field, parseKey, "copy all 44 characters from that node")
		}
		if !ok {
			e.refused = append(e.refused, field.Key)
		}
	}
	badLength := e.Name == "" || len(e.Name) > maxNameLength
	if badLength && !slices.Contains(e.refused, keyName) {
		item.Refuse(fmt.Sprintf("a node needs a name of 1 to %d characters", maxNameLength),
			"give it its host name, such as name: east")
		e.Name = ""
	}
	if offer != (Offer{}) {
		e.Offer = new(offer)
	}
	if e.Underlay.IsValid() {
		e.Addresses = []netip.Addr{e.Underlay}
	}
	return e
}

// parseField returns the zero value for an empty field.
func parseField[T any](field yamlfile.Field, parse func(string) (T, error), hint string) (value T, ok bool) {
	text, ok := field.Text(field.Key)
	if text == "" {
		return value, ok
	}
	value, err := parse(text)
	if err != nil {
		field.Refuse(err.Error(), hint)
	}
	return value, err == nil
}

func parseAddress(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("%.80q is not an IP address", text)
	}
	return addr.Unmap(), nil
}

// addSubnets adds those that are good, with IPv4 first, and reports whether all are.
func (e *entry) addSubnets(v yamlfile.Value) bool {
	words, ok := v.Words(keySubnets)
	for _, word := range words {
		// As in the settings, a list may lack its brackets.
		for text := range strings.SplitSeq(word.Text, ",") {
			subnet, err := netip.ParsePrefix(strings.TrimSpace(text))
			if err != nil {
				word.Refuse(fmt.Sprintf("%.80q is not a subnet", word.Text), "write a CIDR such as 10.244.1.0/24")
				ok = false
				break
			}
			e.Subnets = append(e.Subnets, subnet.Masked())
			e.subnetLines = append(e.subnetLines, subnetLine{subnet: subnet.Masked(), line: word.Line()})
		}
	}
	slices.SortFunc(e.Subnets, netip.Prefix.Compare)
	return ok
}

// parseTunnelList returns the first tunnel, which is the one that the node wants to be reached by, and all of them.
func parseTunnelList(v yamlfile.Value) (first string, all Tunnels, ok bool) {
	words, ok := v.Words(keyTunnels)
	if len(words) > MostTunnels {
		v.Refuse(fmt.Sprintf("a node can have %d tunnels at most", MostTunnels), "finish one change before the next")
		return "", Tunnels{}, false
	}
	var list []config.Encapsulation
	for _, word := range words {
		tunnel, err := config.ParseEncapsulation(word.Text)
		if err != nil {
			word.Refuse(err.Error(), "write the type, and for vxlan or geneve perhaps a colon and a port")
			ok = false
		}
		list = append(list, tunnel)
	}
	if !ok || len(list) == 0 {
		return "", Tunnels{}, ok
	}
	return list[0].String(), TunnelsOf(list...), true
}
