package hostproxy

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/netip"
	"time"

	"github.com/plait-net/plait/pkg/internal/nft"
	"github.com/plait-net/plait/pkg/internal/service"
)

// parts is what one Service has in the table. Most have only elements in the shared maps.
type parts struct {
	elements []nft.Element
	// clients has a set for each endpoint, with session affinity.
	clients map[nft.Map]bool
	// chains is by name. That has a hash of all that the rules depend on, so a chain is replaced and never changed.
	chains map[string]*nft.Chain
	// stickyChains has the name of the chain for each list of endpoints, which frontends may share.
	stickyChains map[*service.Backends]string
}

func newParts() *parts {
	return &parts{clients: map[nft.Map]bool{}, chains: map[string]*nft.Chain{}, stickyChains: map[*service.Backends]string{}}
}

// read makes the parts those of a Service, which may be nil. It reuses their memory.
func (p *parts) read(served *service.Served) {
	p.elements = p.elements[:0]
	clear(p.clients)
	clear(p.chains)
	clear(p.stickyChains)
	if served == nil {
		return
	}
	for i := range served.Frontends {
		frontend := &served.Frontends[i]
		maps := mapsOf[familyOf(frontend)]
		if len(frontend.SourceRanges) > 0 {
			p.add(frontend, nft.Element{Map: maps.fenced, Chain: p.addFence(served, frontend.SourceRanges)})
		}
		p.addBackends(served, frontend, maps.all, frontend.Backends)
		if frontend.Outside != nil {
			p.addBackends(served, frontend, maps.outside, frontend.Outside)
		}
	}
}

func familyOf(frontend *service.Frontend) nft.Family { return nft.FamilyOf(frontend.Address.Addr()) }

// add adds an element whose target is a frontend.
func (p *parts) add(frontend *service.Frontend, element nft.Element) {
	element.Target = nft.Target{Address: frontend.Address, Protocol: uint8(frontend.Protocol)}
	p.elements = append(p.elements, element)
}

func (p *parts) addBackends(served *service.Served, frontend *service.Frontend, to audience, backends *service.Backends) {
	p.add(frontend, nft.Element{Map: to.frontends})
	if backends.Drop {
		p.add(frontend, nft.Element{Map: to.dropped})
	}
	if len(backends.Endpoints) > fewEndpoints {
		p.add(frontend, nft.Element{Map: to.large})
	}
	if served.Affinity != 0 && len(backends.Endpoints) > 0 {
		p.add(frontend, nft.Element{Map: to.sticky, Chain: p.addSticky(served, frontend, backends)})
	}
	for i, endpoint := range backends.Endpoints {
		p.add(frontend, nft.Element{Map: to.endpoints, Index: uint32(i), Endpoint: endpoint})
	}
}

// addFence adds the chain that drops clients outside some ranges, and returns its name.
func (p *parts) addFence(served *service.Served, ranges []netip.Prefix) string {
	chain := &nft.Chain{Name: hashedName("fence", served.Name, ranges)}
	for _, prefix := range ranges {
		chain.Add("", nft.Source.Prefix(nft.Is, prefix), nft.Return())
	}
	chain.Add("", sourceRange.Apply())
	p.chains[chain.Name] = chain
	return chain.Name
}

// addSticky adds the chain that sends a client to the endpoint that remembers it, or else to any, and returns its name.
// A client for which no set has room comes back from the chain, and is served without affinity.
func (p *parts) addSticky(served *service.Served, frontend *service.Frontend, backends *service.Backends) string {
	if name, exists := p.stickyChains[backends]; exists {
		return name
	}
	// All frontends of a port share its clients. They are forgotten when the timeout changes, as in the switch.
	port := fmt.Sprintf("%s %q %d %d", served.Name, frontend.PortName, frontend.Protocol, served.Affinity)
	chain := &nft.Chain{Name: hashedName("sticky", port, backends.Endpoints)}
	protocol := nft.Protocol(uint8(frontend.Protocol))
	timeout := time.Duration(served.Affinity) * time.Second

	sendTo := make([]nft.Expr, len(backends.Endpoints))
	for i, endpoint := range backends.Endpoints {
		clients := nft.Clients(hashedName("clients", port, endpoint), familyOf(frontend))
		p.clients[clients] = true
		sendTo[i] = nft.All(protocol, nft.RememberSource(clients, timeout), nft.DestinationNAT(endpoint))
		chain.Add("", nft.SourceIn(clients), sendTo[i])
	}
	for i := range sendTo {
		remaining := uint32(len(sendTo) - i)
		chain.Add("", nft.OneIn(remaining), sendTo[i])
	}
	p.chains[chain.Name] = chain
	p.stickyChains[backends] = chain.Name
	return chain.Name
}

// hashedName returns a name that differs if any of some values does. Nobody can make a Service that gets another's.
func hashedName(kind string, values ...any) string {
	const hashBytes = 12
	hash := sha256.Sum256(fmt.Appendln(nil, values...))
	return kind + "-" + hex.EncodeToString(hash[:hashBytes])
}

// addBeyond adds the parts that old lacks.
func (p *parts) addBeyond(old *parts, t *nft.Transaction) {
	for clients := range p.clients {
		if !old.clients[clients] {
			t.AddMap(clients)
		}
	}
	for name, chain := range p.chains {
		if old.chains[name] == nil {
			t.AddChain(chain)
		}
	}
	for _, element := range p.elementsBeyond(old) {
		t.AddElement(element)
	}
}

// deleteBeyond deletes the parts that next lacks.
func (p *parts) deleteBeyond(next *parts, t *nft.Transaction) {
	for _, element := range p.elementsBeyond(next) {
		t.DeleteElement(element)
	}
	for name := range p.chains {
		if next.chains[name] == nil {
			t.DeleteChain(name)
		}
	}
	for clients := range p.clients {
		if !next.clients[clients] {
			t.DeleteMap(clients)
		}
	}
}

// elementsBeyond returns the elements that other lacks.
func (p *parts) elementsBeyond(other *parts) []nft.Element {
	if len(p.elements) == 0 || len(other.elements) == 0 {
		return p.elements
	}
	inOther := make(map[nft.Element]bool, len(other.elements))
	for _, element := range other.elements {
		inOther[element] = true
	}
	var beyond []nft.Element
	for _, element := range p.elements {
		if !inOther[element] {
			beyond = append(beyond, element)
		}
	}
	return beyond
}
