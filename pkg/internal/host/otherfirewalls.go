package host

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/nft"
)

const firewalldTable = "firewalld"

// FirewalldProblem is what FirewalldBlocks finds.
const FirewalldProblem = "firewalld is running and may drop pod traffic"

// FirewalldBlocks reports whether firewalld runs and has not been told of the subnet's pods.
// An accept in another table cannot override its drops.
func FirewalldBlocks(subnet netip.Prefix) bool {
	return nft.Exists(firewalldTable) && !nft.Mentions(firewalldTable, firstPodOf(subnet))
}

// FirewalldRemedy says how to let pods' packets through, and those to some UDP ports. Port 0 stands for GRE.
func FirewalldRemedy(ports []uint16) string {
	commands := []string{"firewall-cmd --permanent --zone=trusted --add-interface=" + api.Gateway}
	for _, port := range ports {
		if port == 0 {
			commands = append(commands, "firewall-cmd --permanent --add-protocol=gre")
		} else {
			commands = append(commands, fmt.Sprintf("firewall-cmd --permanent --add-port=%d/udp", port))
		}
	}
	commands = append(commands, "firewall-cmd --reload")
	return "allow it with: " + strings.Join(commands, " && ")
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
