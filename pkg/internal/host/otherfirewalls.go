package host

import (
	"fmt"
	"net/netip"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/nft"
)

const firewalldTable = "firewalld"

// FirewalldAdvice says what to allow if firewalld runs and has not been told of the subnet's pods.
// An accept in another table cannot override its drops.
func FirewalldAdvice(subnet netip.Prefix, port int) []string {
	if !nft.Exists(firewalldTable) || nft.Mentions(firewalldTable, firstPodOf(subnet)) {
		return nil
	}
	allowTunnel := fmt.Sprintf("--add-port=%d/udp", port)
	if port == 0 {
		allowTunnel = "--add-protocol=gre"
	}
	advice := "firewalld is running and may drop pod traffic; allow it with: " +
		"firewall-cmd --permanent --zone=trusted --add-interface=" + api.Gateway +
		" && firewall-cmd --permanent " + allowTunnel +
		" && firewall-cmd --reload"
	return []string{advice}
}

// DroppingChains returns the forward chains of other nftables tables that would drop what the subnet's pods send.
// It leaves out those of iptables and firewalld, which have checks of their own.
func DroppingChains(subnet netip.Prefix) ([]nft.ForwardChain, error) {
	chains, err := nft.DroppingChains(firstPodOf(subnet))
	if err != nil {
		return nil, err
	}
	var native []nft.ForwardChain
	for _, chain := range chains {
		if !belongsToIptables(chain) && chain.Table != firewalldTable {
			native = append(native, chain)
		}
	}
	return native, nil
}

func belongsToIptables(chain nft.ForwardChain) bool {
	return chain.Family != "inet" && chain.Table == filterTable && chain.Name == forwardChain
}

// firstPodOf describes the packets of a subnet's first pod, as the host receives them.
func firstPodOf(subnet netip.Prefix) nft.Sender {
	gateway := subnet.Addr().Next()
	return nft.Sender{Link: api.Gateway, Address: gateway.Next()}
}
