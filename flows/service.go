package flows

import (
	"hash/fnv"
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// RefusingPort is a port of the gateway on which nothing listens. As the one endpoint
// of a frontend, it has the host refuse each connection.
const RefusingPort = 4

// Service is a Kubernetes Service, as the switch translates it for this node's pods.
type Service struct {
	// UID tells it from all others. The API server makes it up, so that no user can aim at another Service's flows.
	UID   string
	Pools []Pool
}

// Pool is the frontends of a Service that share their endpoints. All its addresses are of one family.
type Pool struct {
	Protocol  Protocol
	Frontends []Frontend
	// Endpoints has at most 65,535. Without any, new connections are dropped.
	Endpoints []netip.AddrPort
	// Affinity is for how many seconds after its last new connection a client sticks to its endpoint, or 0.
	Affinity uint16
}

// Frontend is an address and port that pods call. With its protocol, it must be unique on the node.
type Frontend struct {
	Address netip.AddrPort
	// Sources has the clients that may call. If it is empty, all may. No two may overlap.
	Sources []netip.Prefix
}

// poolID is what a packet's metadata holds once it has met a frontend.
type poolID uint64

// forbiddenPool takes the clients that a frontend does not admit.
const forbiddenPool poolID = 1

func (id poolID) term() of.Term { return of.Metadata.Is(uint64(id)) }

func hashText(text string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(text))
	return h.Sum64()
}

// ServiceCookie returns the cookie of the flows for the Service with the given UID.
func ServiceCookie(uid string) of.Cookie { return cookie(KindService, hashText(uid)) }

// Flows returns one flow for each frontend and each endpoint. The switch also needs the SlotFlows of each pool.
func (s Service) Flows() []of.Flow {
	count := 0
	for _, pool := range s.Pools {
		count += len(pool.Frontends) + len(pool.Endpoints)
	}
	r := &rules{cookie: ServiceCookie(s.UID), flows: make([]of.Flow, 0, count)}
	first := poolID(hashText(s.UID))
	for i, pool := range s.Pools {
		pool.addFrontends(r, first+poolID(i))
		pool.addEndpoints(r, first+poolID(i))
	}
	return r.flows
}

func (p Pool) addFrontends(r *rules, id poolID) {
	choose := p.choose(id)
	for _, frontend := range p.Frontends {
		f := familyOf(frontend.Address.Addr())
		packets := f.packets()
		protocol := of.IPProto.Is(uint64(p.Protocol))
		address := f.dst.Addr(frontend.Address.Addr())
		port := portFields[p.Protocol].Is(uint64(frontend.Address.Port()))
		if len(frontend.Sources) == 0 {
			r.add(tableService, priorityNormal, of.Where(packets, protocol, address, port), choose)
			continue
		}
		for _, source := range frontend.Sources {
			r.add(tableService, priorityHigh, of.Where(packets, protocol, address, port, f.src.Prefix(source)), choose)
		}
		forbid := of.Do(of.Set(forbiddenPool.term())).Goto(tableEndpoint)
		r.add(tableService, priorityNormal, of.Where(packets, protocol, address, port), forbid)
	}
}

func (p Pool) addEndpoints(r *rules, id poolID) {
	keys := affinityKeys{}
	// A learned flow keeps its first timeout, so a new timeout needs a new cookie, which deletes the old flows.
	learnedCookie := cookie(KindLearned, uint64(id)+uint64(p.Affinity)<<32)
	for i, endpoint := range p.Endpoints {
		f := familyOf(endpoint.Addr())
		translate := of.CommitThen(Zone, tableRoute, of.DestinationNAT(endpoint), of.Set(marked(originUnjudged)))
		chosen := of.Where(f.packets(), id.term(), regEndpoint.Is(uint64(i)))
		if p.Affinity == 0 {
			r.add(tableEndpoint, priorityNormal, chosen, of.Do(translate))
			continue
		}
		key := regRemembered.Is(keys.next(endpoint))
		remember := of.Learn(of.Learned{
			Table:       tableAffinity,
			Priority:    priorityNormal,
			Cookie:      learnedCookie,
			HardTimeout: p.Affinity,
			Where:       []of.Term{f.packets()},
			Same:        []of.Field{of.Metadata, f.src},
			Set:         key,
		})
		do := of.Do(remember, translate)
		r.add(tableEndpoint, priorityNormal, chosen, do)
		r.add(tableEndpoint, priorityHigh, of.Where(f.packets(), id.term(), key), do)
	}
}

// affinityKeys has the numbers by which a pool's clients remember their endpoints. Unlike
// its index, an endpoint's key stays the same when others come and go.
type affinityKeys map[uint32]bool

func (taken affinityKeys) next(endpoint netip.AddrPort) uint64 {
	key := uint32(hashText(endpoint.String()))
	for key == 0 || taken[key] {
		key++
	}
	taken[key] = true
	return uint64(key)
}

// services adds what the tables of Services hold without any Service.
func (n Node) services(r *rules) {
	r.add(tableService, priorityMiss, everything, of.Goto(tableRoute))
	r.add(tableSlot, priorityMiss, everything, of.Goto(tableEndpoint))
	// A connection that began while Services were kube-proxy's stays with the host, which has
	// translated it. Policy judges it if it comes back into the switch.
	r.add(tableEndpoint, priorityOverride, of.Where(state(0, of.CTNew)), toGateway(tableCommit))
	r.drop(tableEndpoint, priorityLow, of.Where(forbiddenPool.term()), dropSourceRange)
	r.drop(tableEndpoint, priorityMiss, everything, dropNoEndpoint)
}

// FrontendOf recovers a frontend's address and protocol from its flow. It relies on no
// table number or priority, so it reads the pipelines of other releases too.
func FrontendOf(flow of.Flow) (netip.AddrPort, Protocol, bool) {
	protocolTerm, hasProtocol := flow.Match.Get(of.IPProto)
	if KindOf(flow.Cookie) != KindService || !hasProtocol {
		return netip.AddrPort{}, 0, false
	}
	protocol := Protocol(protocolTerm.Uint())
	port, hasPort := flow.Match.Get(portFields[protocol])
	for _, f := range families {
		if address, ok := flow.Match.Get(f.dst); ok && hasPort {
			host, _ := address.Prefix()
			return netip.AddrPortFrom(host.Addr(), uint16(port.Uint())), protocol, true
		}
	}
	return netip.AddrPort{}, 0, false
}
