package cluster

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/internal/nearest"
	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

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
	nodes, names, seen := make([]Node, len(items)), make([]string, len(items)), map[string]bool{}
	for i, item := range items {
		n, err := parseNode(item)
		if err != nil {
			return nil, err
		}
		if seen[n.Name] {
			return nil, item.Errorf("node %q is listed twice", n.Name)
		}
		n.Created = int64(i)
		nodes[i], names[i], seen[n.Name] = n, n.Name, true
	}
	if !seen[self] {
		return nil, fmt.Errorf("no node is named %q; the closest names are %s", self, nearest.Names(self, names, 3))
	}
	return nodes, nil
}

func parseNode(item yamlfile.Value) (n Node, err error) {
	fields, err := item.Fields("a node", "name", "address", "subnets")
	if err != nil {
		return n, err
	}
	for _, f := range fields {
		switch f.Key {
		case "name":
			n.Name, err = f.Text("name")
		case "address":
			if n.Underlay, err = parseAddress(f.Value); n.Underlay.IsValid() {
				n.Addresses = []netip.Addr{n.Underlay}
			}
		case "subnets":
			n.Subnets, err = parseSubnets(f.Value)
		}
		if err != nil {
			return n, err
		}
	}
	if n.Name == "" || len(n.Name) > 253 {
		return n, item.Errorf("a node needs a name of 1 to 253 characters")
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

func parseSubnets(v yamlfile.Value) (subnets []netip.Prefix, err error) {
	texts, err := v.Texts("subnets")
	if err != nil {
		return nil, err
	}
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
