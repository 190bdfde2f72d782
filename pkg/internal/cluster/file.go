package cluster

import (
	"errors"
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

// fileLimits has room for 50,000 nodes with two subnets each.
var fileLimits = yamlfile.Limits{Size: yamlfile.MaxSize, Values: 500_000}

// ParseFile reads a nodes file, which must list the node named self. Nodes
// that come earlier in it count as older.
func ParseFile(data []byte, self string) ([]Node, error) {
	root, err := yamlfile.Parse(data, fileLimits)
	if err != nil {
		return nil, err
	}
	items, err := root.List("the file")
	if err != nil {
		return nil, fmt.Errorf("%w of nodes, each with a name, an address and subnets", err)
	}
	if len(items) == 0 {
		return nil, errors.New("it lists no nodes")
	}
	nodes := make([]Node, len(items))
	seen := map[string]bool{}
	for i, item := range items {
		n, err := parseNode(item)
		if err != nil {
			return nil, err
		}
		if seen[n.Name] {
			return nil, item.Errorf("node %q is listed twice", n.Name)
		}
		seen[n.Name] = true
		n.Created = int64(i)
		nodes[i] = n
	}
	if !seen[self] {
		return nil, unknownNodeError(self, maps.Keys(seen))
	}
	return nodes, nil
}

func parseNode(item yamlfile.Value) (Node, error) {
	fields, err := item.Fields("a node", "name", "address", "subnets", "tunnels", "mac", "publicKey")
	if err != nil {
		return Node{}, err
	}
	var n Node
	var offer Offer
	for _, field := range fields {
		switch field.Key {
		case "name":
			n.Name, err = field.Text("name")
		case "address":
			n.Underlay, err = parseAddress(field.Value)
		case "subnets":
			n.Subnets, err = parseSubnets(field.Value)
		case "tunnels":
			n.Tunnel, offer.Receives, err = parseTunnelList(field.Value)
			offer.Sends = offer.Receives
		case "mac":
			offer.MAC, err = parseText(field, ParseMAC)
		case "publicKey":
			offer.Key, err = parseText(field, parseKey)
		}
		if err != nil {
			return Node{}, err
		}
	}
	if n.Name == "" || len(n.Name) > maxNameLength {
		return Node{}, item.Errorf("a node needs a name of 1 to %d characters", maxNameLength)
	}
	if offer != (Offer{}) {
		n.Offer = new(offer)
	}
	if n.Underlay.IsValid() {
		n.Addresses = []netip.Addr{n.Underlay}
	}
	return n, nil
}

func parseAddress(v yamlfile.Value) (netip.Addr, error) {
	text, err := v.Text("address")
	if err != nil || text == "" {
		return netip.Addr{}, err
	}
	addr, err := netip.ParseAddr(strings.TrimSpace(text))
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, v.Errorf("%.80q is not an IP address such as 192.0.2.10", text)
	}
	return addr.Unmap(), nil
}

// parseSubnets returns the subnets with IPv4 first.
func parseSubnets(v yamlfile.Value) ([]netip.Prefix, error) {
	texts, err := v.Texts("subnets")
	if err != nil {
		return nil, err
	}
	var subnets []netip.Prefix
	for _, text := range texts {
		subnet, err := netip.ParsePrefix(strings.TrimSpace(text))
		if err != nil {
			return nil, v.Errorf("%.80q is not a subnet such as 10.244.1.0/24", text)
		}
		subnets = append(subnets, subnet.Masked())
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return subnets, nil
}

// parseText returns the zero value for an empty field.
func parseText[T any](field yamlfile.Field, parse func(string) (T, error)) (value T, err error) {
	text, err := field.Text(field.Key)
	if err != nil || text == "" {
		return value, err
	}
	value, err = parse(strings.TrimSpace(text))
	if err != nil {
		return value, field.Errorf("%w", err)
	}
	return value, nil
}

// parseTunnelList returns the first tunnel, which is the one that the node wants to be reached by, and all of them.
func parseTunnelList(v yamlfile.Value) (first string, all Tunnels, err error) {
	texts, err := v.Texts("tunnels")
	if err != nil || len(texts) == 0 {
		return "", Tunnels{}, err
	}
	if len(texts) > MostTunnels {
		return "", Tunnels{}, v.Errorf("a node can have %d tunnels at most", MostTunnels)
	}
	list := make([]config.Encapsulation, len(texts))
	for i, text := range texts {
		list[i], err = config.ParseEncapsulation(strings.TrimSpace(text))
		if err != nil {
			return "", Tunnels{}, v.Errorf("%w", err)
		}
	}
	return list[0].String(), TunnelsOf(list...), nil
}
