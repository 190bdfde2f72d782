package pods

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/ipam"
	"github.com/plait-net/plait/pkg/internal/podname"
)

// ErrNoLink means that a pod's veth does not exist.
var ErrNoLink = errors.New("its link does not exist")

// ErrNameTooLong means that a pod's link has no room to record both its name and its bandwidth limits.
var ErrNameTooLong = errors.New("its name is too long for a pod with bandwidth limits")

// Registry holds the node's pods. Its methods may be called concurrently.
type Registry struct {
	store   *ipam.Store
	changed func()
	forget  func(context.Context, []netip.Addr) error

	// reclaiming admits one Reclaim at a time.
	reclaiming sync.Mutex

	mu   sync.Mutex
	pods map[string]Pod
	// busy has the links that a call is adding or removing, and closes when it is done.
	busy map[string]chan struct{}
	// leaked has the leases of pods that are gone.
	leaked []netip.Addr
}

// Open finds the pods that exist, and returns what it had to mend. The registry
// calls changed, which must not block, when its pods differ, and forget to drop
// the connections of addresses before it frees them.
func Open(dir string, changed func(), forget func(context.Context, []netip.Addr) error) (_ *Registry, notes []string, err error) {
	store, err := ipam.Open(dir)
	if err != nil {
		return nil, nil, err
	}
	links, err := listLinks()
	if err != nil {
		return nil, nil, err
	}
	r := &Registry{store: store, changed: changed, forget: forget, pods: map[string]Pod{}, busy: map[string]chan struct{}{}}
	leases := store.Leases()
	leased, holders := map[string][]netip.Addr{}, map[string]api.Attachment{}
	for _, addr := range slices.SortedFunc(maps.Keys(leases), netip.Addr.Compare) {
		link := linkOf(leases[addr])
		leased[link], holders[link] = append(leased[link], addr), leases[addr]
	}
	used := map[netip.Addr]bool{}
	isUsed := func(addr netip.Addr) bool { return used[addr] }
	// A link's alias is written after its lease and outlives no reboot, so it is
	// believed first. A link without one gets the addresses that its leases name.
	for _, byAlias := range []bool{true, false} {
		for _, name := range slices.Sorted(maps.Keys(links)) {
			attrs := links[name].Attrs()
			pod, described := FromAlias(name, attrs.Alias)
			if !described {
				pod = Pod{Link: name, Addresses: leased[name], MTU: attrs.MTU}
			}
			if described != byAlias || !onePerFamily(pod.Addresses) || slices.ContainsFunc(pod.Addresses, isUsed) {
				continue
			}
			pod.Index, pod.holder = attrs.Index, cmp.Or(holders[name], pod.holder)
			if err := pod.adoptShapedBandwidth(links[name]); err != nil {
				notes = append(notes, fmt.Sprintf("the bandwidth limits of pod %s may not hold: %v", pod, err))
			}
			r.pods[name] = pod
			for _, addr := range pod.Addresses {
				used[addr] = true
			}
			if written, err := store.Claim(pod.holder, pod.Addresses); err != nil {
				notes = append(notes, fmt.Sprintf("the lease of pod %s is damaged or missing, and the pod keeps its address, but: %v", pod, err))
			} else if written {
				notes = append(notes, fmt.Sprintf("lease file %s was damaged or missing, and is restored from the link of pod %s", store.Path(pod.Addresses[0]), pod))
			}
		}
	}
	for addr, holder := range leases {
		if used[addr] {
			continue
		}
		if r.leaked = append(r.leaked, addr); holder == (api.Attachment{}) {
			notes = append(notes, fmt.Sprintf("lease file %s is damaged; no pod has that address, so it will be freed", store.Path(addr)))
		}
	}
	return r, notes, nil
}

// List returns the pods, by address.
func (r *Registry) List() []Pod {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.SortedFunc(maps.Values(r.pods), func(a, b Pod) int { return a.Addresses[0].Compare(b.Addresses[0]) })
}

// Get returns the pod with the given link.
func (r *Registry) Get(link string) (Pod, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	pod, ok := r.pods[link]
	return pod, ok
}

// Free returns how many more pods the subnets can hold.
func (r *Registry) Free(subnets []netip.Prefix) int { return r.store.Free(subnets) }

// CheckStorage returns an error, with the folder and the cause, if no lease can be written.
// It is cheap, and writes nothing unless a lease has failed.
func (r *Registry) CheckStorage() error { return r.store.CheckStorage() }

// lock waits until no other call works on a link.
func (r *Registry) lock(link string) (unlock func()) {
	for {
		unlock, done := r.tryLock(link)
		if unlock != nil {
			return unlock
		}
		<-done
	}
}

func (r *Registry) tryLock(link string) (unlock func(), done <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if done := r.busy[link]; done != nil {
		return nil, done
	}
	r.busy[link] = make(chan struct{})
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		close(r.busy[link])
		delete(r.busy, link)
	}, nil
}

// Add leases addresses to the attachment's link, unless it has some.
func (r *Registry) Add(ctx context.Context, request api.AddRequest, subnets []netip.Prefix, mtu int) (Pod, error) {
	pod, err := r.add(request, subnets, mtu)
	if errors.As(err, new(ipam.FullError)) {
		if _, failure := r.Reclaim(ctx); failure == nil {
			return r.add(request, subnets, mtu)
		}
	}
	return pod, err
}

func (r *Registry) add(request api.AddRequest, subnets []netip.Prefix, mtu int) (Pod, error) {
	name := request.Link()
	defer r.lock(name)()
	link, err := findLink(name)
	if err != nil {
		return Pod{}, err
	}
	pod, known := r.Get(name)
	if !known {
		pod = Pod{Link: name, holder: request.Attachment}
		if pod.Addresses, err = r.store.Reserve(pod.holder, subnets); err != nil {
			return Pod{}, err
		}
	}
	pod.Index, pod.MTU, pod.Name, pod.UID = link.Attrs().Index, mtu, podname.Of(request.Namespace, request.Name), request.UID
	pod.Bandwidth = request.Bandwidth
	pod.shaped = false
	err = pod.checkAlias()
	if err == nil {
		_, err = pod.mend(pod.settingFaults(link))
	}
	// The switch adds the port while the disk takes the lease. The alias comes last, since it vouches for that.
	if err == nil {
		r.put(pod)
		if !known {
			err = r.store.Save(pod.holder, pod.Addresses)
		}
	}
	if err == nil {
		_, err = pod.mend(pod.aliasFaults(link))
	}
	if err != nil && !known {
		r.drop(name)
		err = errors.Join(err, r.store.Release(pod.Addresses...))
	}
	return pod, err
}

func (r *Registry) put(pod Pod) {
	r.mu.Lock()
	r.pods[pod.Link] = pod
	r.mu.Unlock()
	r.changed()
}

// Remove takes a pod off the list, calls detached to wait until the switch has
// let go of it, and deletes its link. Its addresses are left for Reclaim.
func (r *Registry) Remove(link string, detached func()) error {
	defer r.lock(link)()
	pod, known := r.drop(link)
	if known {
		detached()
	}
	if err := DeleteLink(link); err != nil {
		if known { // it can still send, so it keeps its addresses
			r.put(pod)
		}
		return err
	}
	if !known {
		return nil
	}
	r.leak(pod.Addresses)
	return r.deleteShaper(pod)
}

func (r *Registry) drop(link string) (Pod, bool) {
	r.mu.Lock()
	pod, known := r.pods[link]
	delete(r.pods, link)
	r.mu.Unlock()
	if known {
		r.changed()
	}
	return pod, known
}

func (r *Registry) leak(addrs []netip.Addr) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.leaked = append(r.leaked, addrs...)
}

// Reclaim frees the addresses of pods that are gone, and returns them.
func (r *Registry) Reclaim(ctx context.Context) ([]netip.Addr, error) {
	r.reclaiming.Lock()
	defer r.reclaiming.Unlock()
	r.mu.Lock()
	addrs := r.leaked
	r.leaked = nil
	r.mu.Unlock()
	if len(addrs) == 0 {
		return nil, nil
	}
	if err := r.forget(ctx, addrs); err != nil {
		r.leak(addrs)
		return nil, err
	}
	var failures error
	freed := slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
		err := r.store.Release(addr)
		if err != nil {
			r.leak([]netip.Addr{addr})
			failures = errors.Join(failures, err)
		}
		return err != nil
	})
	return freed, failures
}

// Sweep drops the pods whose link is gone, and returns them.
func (r *Registry) Sweep() (gone []Pod, err error) {
	err = r.each(func(pod Pod, link netlink.Link) error {
		if link != nil {
			return nil
		}
		r.drop(pod.Link)
		r.leak(pod.Addresses)
		gone = append(gone, pod)
		return r.deleteShaper(pod)
	})
	return gone, err
}

// Repair puts back what was changed about the pods' links and lease files, and describes it.
func (r *Registry) Repair() (changes []string, err error) {
	err = r.each(func(pod Pod, link netlink.Link) error {
		if link == nil {
			return nil
		}
		mended, err := pod.mend(pod.faults(link))
		if err != nil {
			return err
		}
		written, err := r.store.Claim(pod.holder, pod.Addresses)
		if written && err == nil {
			mended = append(mended, "lease file")
		}
		for _, what := range mended {
			changes = append(changes, fmt.Sprintf("restored the %s of pod %s", what, pod))
		}
		return errors.Join(err, r.recordUnshaped(pod, link))
	})
	return changes, err
}

// each visits every pod with its link or nil. It waits for one that is busy: no later event would bring it back.
func (r *Registry) each(visit func(Pod, netlink.Link) error) error {
	pods := r.List()
	links, err := listLinks()
	if err != nil {
		return err
	}
	for _, listed := range pods {
		unlock := r.lock(listed.Link)
		if pod, ok := r.Get(listed.Link); ok {
			link, failure := links[pod.Link], error(nil)
			if link == nil || len(pod.faults(link)) > 0 { // the list may be out of date
				link, failure = findLink(pod.Link)
			}
			if failure == nil || errors.Is(failure, ErrNoLink) {
				failure = visit(pod, link)
			}
			err = errors.Join(err, failure)
		}
		unlock()
	}
	return err
}
