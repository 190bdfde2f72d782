package policy

import (
	"fmt"
	"net/netip"

	"go4.org/netipx"
	networkingv1 "k8s.io/api/networking/v1"
	utilnet "k8s.io/utils/net"

	"github.com/plait-net/plait/flows"
)

// A block with exceptions is cut into plain prefixes while that is cheap, which spares its packets a second lookup.
const (
	// flowsPerException is cheap.
	flowsPerException = 4
	// spareFlows is how many more a whole policy may take.
	spareFlows = 128
)

// blocks is the ipBlocks of one rule.
type blocks struct {
	// addresses has all that they hold. The other fields divide that up by the way in which the switch matches it.
	addresses *netipx.IPSet
	hosts     []netip.Addr
	prefixes  []netip.Prefix
	withHoles []flows.ExceptBlock
	// count is how many prefixes those have together.
	count int
}

var anywhere = func() blocks {
	builder := blocksBuilder{}
	builder.plain.Complement()
	builder.all.Complement()
	return builder.blocks()
}()

type blocksBuilder struct {
	spareFlows *int
	all, plain netipx.IPSetBuilder
	withHoles  []flows.ExceptBlock
}

// add leaves out a block that cannot be read, wholly or in part.
func (b *blocksBuilder) add(written *networkingv1.IPBlock) error {
	block, err := parseBlock(written)
	if err != nil {
		return err
	}
	var rest netipx.IPSetBuilder
	rest.AddPrefix(block.CIDR)
	for _, except := range block.Except {
		rest.RemovePrefix(except)
	}
	set, err := rest.IPSet()
	if err != nil {
		return err
	}
	b.all.AddSet(set)

	cheap := 1 + flowsPerException*len(block.Except)
	count := countPrefixes(set, cheap+*b.spareFlows)
	if count > cheap+*b.spareFlows {
		b.withHoles = append(b.withHoles, block)
		return nil
	}
	*b.spareFlows -= max(count-cheap, 0)
	b.plain.AddSet(set)
	return nil
}

// countPrefixes stops once it is past the most that matters.
func countPrefixes(set *netipx.IPSet, most int) (count int) {
	var buffer []netip.Prefix
	for _, r := range set.Ranges() {
		buffer = r.AppendPrefixes(buffer[:0])
		count += len(buffer)
		if count > most {
			break
		}
	}
	return count
}

func (b *blocksBuilder) blocks() blocks {
	// Neither has been given anything invalid, so neither fails.
	all, _ := b.all.IPSet()
	plain, _ := b.plain.IPSet()
	result := blocks{addresses: all, withHoles: b.withHoles}
	for _, prefix := range plain.Prefixes() {
		result.count++
		if prefix.IsSingleIP() {
			result.hosts = append(result.hosts, prefix.Addr())
		} else {
			result.prefixes = append(result.prefixes, prefix)
		}
	}
	for _, block := range b.withHoles {
		result.count += 1 + len(block.Except)
	}
	return result
}

func parseBlock(written *networkingv1.IPBlock) (flows.ExceptBlock, error) {
	cidr, err := parseCIDR(written.CIDR)
	if err != nil {
		return flows.ExceptBlock{}, err
	}
	block := flows.ExceptBlock{CIDR: cidr}
	for _, text := range written.Except {
		except, err := parseCIDR(text)
		if err != nil {
			return flows.ExceptBlock{}, err
		}
		if except.Overlaps(cidr) {
			block.Except = append(block.Except, except)
		}
	}
	return block, nil
}

func parseCIDR(text string) (netip.Prefix, error) {
	_, network, err := utilnet.ParseCIDRSloppy(text) // the API server may admit leading zeros
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("%.60q is not a CIDR", text)
	}
	prefix, ok := netipx.FromStdIPNet(network)
	if !ok || !prefix.IsValid() {
		return netip.Prefix{}, fmt.Errorf("%.60q is not a CIDR of one address family", text)
	}
	return prefix.Masked(), nil
}
