package hostproxy

import (
	"github.com/google/nftables"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// ahead puts a chain before those of kube-proxy, which have the standard priorities. The first translation wins.
const ahead = -10

// The endpoints of a frontend have the indexes from 0 up. No rule knows how many there are, so that a change of their
// number changes no rule. The rules draw an index below highestBound, then below half of that, and so on, until one exists.
// All endpoints have the same chance until the bound falls below their number. With drawsPerBound draws for each bound,
// at worst one connection in fifty gets that far.
const (
	highestBound  = 1 << 16
	drawsPerBound = 4
	// A frontend with at most fewEndpoints starts at usualBound, which spares its connections most of the draws.
	fewEndpoints = 16
	usualBound   = 2 * fewEndpoints
)

// audience has the maps that serve one kind of client, in one family.
type audience struct {
	name string
	// frontends has all. Of those, dropped has the ones that do not answer, and large those with over fewEndpoints.
	frontends, dropped, large nft.Map
	// sticky leads a frontend with session affinity to its chain.
	sticky    nft.Map
	endpoints nft.Map
}

func newAudience(name string, f nft.Family) audience {
	return audience{
		name:      name + "-" + f.String(),
		frontends: nft.Targets(name+"-frontends", f),
		dropped:   nft.Targets(name+"-dropped", f),
		large:     nft.Targets(name+"-large", f),
		sticky:    nft.TargetChains(name+"-sticky", f),
		endpoints: nft.TargetEndpoints(name+"-endpoints", f),
	}
}

// familyMaps has the maps of one family.
type familyMaps struct {
	// fenced leads a frontend with source ranges to the chain that checks them.
	fenced nft.Map
	// outside serves clients from elsewhere under externalTrafficPolicy Local, and all serves the rest.
	all, outside audience
}

func newFamilyMaps(f nft.Family) *familyMaps {
	return &familyMaps{fenced: nft.TargetChains("fenced", f), all: newAudience("all", f), outside: newAudience("outside", f)}
}

var (
	families = []nft.Family{nft.IPv4, nft.IPv6}
	mapsOf   = map[nft.Family]*familyMaps{nft.IPv4: newFamilyMaps(nft.IPv4), nft.IPv6: newFamilyMaps(nft.IPv6)}
)

// addSharedMaps adds the maps that hold the elements of all Services.
func addSharedMaps(t *nft.Transaction) {
	for _, family := range families {
		maps := mapsOf[family]
		t.AddMap(maps.fenced)
		for _, a := range []audience{maps.all, maps.outside} {
			for _, m := range []nft.Map{a.frontends, a.dropped, a.large, a.sticky, a.endpoints} {
				t.AddMap(m)
			}
		}
	}
}

// addSharedChains adds the chains that are the same whatever the Services are. They see only a connection's first packet.
func addSharedChains(t *nft.Transaction) {
	prerouting := natChain("prerouting", nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	output := natChain("output", nftables.ChainHookOutput, nftables.ChainPriorityNATDest)
	postrouting := natChain("postrouting", nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)

	fromPods := nft.InLink(nft.Is, api.Gateway)
	prerouting.Add("the switch serves pods", fromPods, nft.Return())
	postrouting.Add("the switch serves pods", fromPods, nft.Return())
	for _, family := range families {
		maps := mapsOf[family]
		all := maps.all.addChains(t)
		outside := maps.outside.addChains(t)

		prerouting.Add("source ranges", nft.JumpByTarget(maps.fenced))
		prerouting.Add("externalTrafficPolicy Local", nft.TargetIn(maps.outside.frontends), nft.Goto(outside))
		prerouting.Add("", nft.TargetIn(maps.all.frontends), nft.Goto(all))

		output.Add("source ranges", nft.JumpByTarget(maps.fenced))
		output.Add("", nft.TargetIn(maps.all.frontends), nft.Goto(all))

		addMasquerade(postrouting, maps)
	}
	t.AddChain(prerouting)
	t.AddChain(output)
	t.AddChain(postrouting)
}

func natChain(name string, hook *nftables.ChainHook, standard *nftables.ChainPriority) *nft.Chain {
	return &nft.Chain{Name: name, Hook: nft.Hook{Type: nftables.ChainTypeNAT, Number: *hook, Priority: *standard + ahead}}
}

// addMasquerade recognises connections by what they called. A packet mark could clash with another program's.
func addMasquerade(postrouting *nft.Chain, maps *familyMaps) {
	calledAny := nft.All(nft.DestinationTranslated(), nft.OriginalTargetIn(maps.all.frontends))
	calledLocal := nft.OriginalTargetIn(maps.outside.frontends)
	const random = true
	postrouting.Add("this node's own calls", calledAny, nft.LocalSource(), nft.Masquerade(random))
	postrouting.Add("externalTrafficPolicy Local keeps the client's address", calledLocal, nft.Return())
	postrouting.Add("replies must come back through this node", calledAny, nft.Masquerade(random))
}

// addChains adds the chains that translate, drop or refuse a call to one of the frontends, and returns the first.
func (a audience) addChains(t *nft.Transaction) *nft.Chain {
	large := &nft.Chain{Name: "large-" + a.name}
	a.addDraws(large, highestBound, 2*usualBound)
	t.AddChain(large)

	serve := &nft.Chain{Name: "serve-" + a.name}
	serve.Add("only other nodes have endpoints", nft.TargetIn(a.dropped), noLocalEndpoint.Apply())
	serve.Add("session affinity", nft.JumpByTarget(a.sticky))
	serve.Add("many endpoints", nft.TargetIn(a.large), nft.Jump(large))
	a.addDraws(serve, usualBound, 2)
	serve.Add("", nft.RandomDestinationNAT(a.endpoints, 1))
	serve.Add("no endpoints", noEndpoint.Apply())
	t.AddChain(serve)
	return serve
}

// addDraws adds the rules for the bounds from highest down to lowest.
func (a audience) addDraws(chain *nft.Chain, highest, lowest uint32) {
	for bound := highest; bound >= lowest; bound /= 2 {
		for range drawsPerBound {
			chain.Add("", nft.RandomDestinationNAT(a.endpoints, bound))
		}
	}
}
