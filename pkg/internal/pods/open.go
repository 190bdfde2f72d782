package pods

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/ipam"
)

// Open finds the pods that exist, and returns notes on what was damaged. The registry
// calls changed, which must not block, when its pods differ, and forget to drop
// the connections of addresses before it frees them.
func Open(dir string, changed func(), forget func(context.Context, []netip.Addr) error) (*Registry, []string, error) {
	store, err := ipam.Open(dir)
	if err != nil {
		return nil, nil, err
	}
	links, err := listLinks()
	if err != nil {
		return nil, nil, err
	}
	registry := &Registry{
		store:   store,
		changed: changed,
		forget:  forget,
		pods:    map[string]Pod{},
		busy:    map[string]chan struct{}{},
	}
	leases := store.Leases()
	l := loader{
		registry: registry,
		leases:   groupByLink(leases),
		inUse:    map[netip.Addr]bool{},
	}
	l.loadPods(links)
	registry.list = slices.SortedFunc(maps.Values(registry.pods), byAddress)
	l.collectOrphans(leases)
	return registry, l.notes, nil
}

// linkLeases is what the lease files say about one link.
type linkLeases struct {
	holder api.Attachment
	// addresses is sorted.
	addresses []netip.Addr
}

func groupByLink(leases map[netip.Addr]api.Attachment) map[string]linkLeases {
	byLink := map[string]linkLeases{}
	for _, addr := range slices.SortedFunc(maps.Keys(leases), netip.Addr.Compare) {
		holder := leases[addr]
		link := linkOf(holder)
		byLink[link] = linkLeases{
			holder:    holder,
			addresses: append(byLink[link].addresses, addr),
		}
	}
	return byLink
}

// loader fills a new registry from the links and the leases.
type loader struct {
	registry *Registry
	// leases is by the link's name.
	leases map[string]linkLeases
	// inUse has the addresses of the pods that are loaded so far.
	inUse map[netip.Addr]bool
	notes []string
}

func (l *loader) note(format string, args ...any) {
	l.notes = append(l.notes, fmt.Sprintf(format, args...))
}

// loadPods trusts a link's alias over the leases: the alias is written after the lease, and
// does not outlive a reboot. A link without one gets the addresses that its leases name.
func (l *loader) loadPods(links map[string]netlink.Link) {
	var withoutAlias []string
	for _, name := range slices.Sorted(maps.Keys(links)) {
		link := links[name]
		if pod, ok := FromAlias(name, link.Attrs().Alias); ok {
			l.loadPod(pod, link)
		} else {
			withoutAlias = append(withoutAlias, name)
		}
	}
	for _, name := range withoutAlias {
		link := links[name]
		pod := Pod{Link: name, Addresses: l.leases[name].addresses, MTU: link.Attrs().MTU}
		if onePerFamily(pod.Addresses) {
			l.loadPod(pod, link)
		}
	}
}

// loadPod adds a pod to the registry, unless an earlier pod has one of its addresses.
func (l *loader) loadPod(pod Pod, link netlink.Link) {
	for _, addr := range pod.Addresses {
		if l.inUse[addr] {
			return
		}
	}
	pod.Index = link.Attrs().Index
	pod.holder = cmp.Or(l.leases[pod.Link].holder, pod.holder)
	if err := pod.adoptShapedBandwidth(link); err != nil {
		l.note("the bandwidth limits of pod %s may not hold: %v", pod, err)
	}
	l.registry.pods[pod.Link] = pod
	for _, addr := range pod.Addresses {
		l.inUse[addr] = true
	}
	l.restoreLease(pod)
}

func (l *loader) restoreLease(pod Pod) {
	store := l.registry.store
	written, err := store.Claim(pod.holder, pod.Addresses)
	if err != nil {
		l.note("the lease of pod %s is damaged or missing, and the pod keeps its address, but: %v", pod, err)
	} else if written {
		path := store.Path(pod.Addresses[0])
		l.note("lease file %s was damaged or missing, and is restored from the link of pod %s", path, pod)
	}
}

// collectOrphans leaves the leases that no pod uses for Reclaim.
func (l *loader) collectOrphans(leases map[netip.Addr]api.Attachment) {
	for addr, holder := range leases {
		if l.inUse[addr] {
			continue
		}
		l.registry.markOrphaned(addr)
		if holder == (api.Attachment{}) {
			l.note("lease file %s is damaged; no pod has that address, so it will be freed", l.registry.store.Path(addr))
		}
	}
}
