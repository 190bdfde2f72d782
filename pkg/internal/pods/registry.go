package pods

import (
	"cmp"
	"context"
	"errors"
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

	// These are for Sweep and for Repair.
	mayBeGone, mayBeChanged suspects

	// reclaimMu lets only one Reclaim run at a time.
	reclaimMu sync.Mutex

	mu sync.Mutex
	// pods is by the link's name.
	pods map[string]Pod
	// list has the same in order. It is replaced rather than changed.
	list []Pod
	// busy has a channel for each link that a call is working on. It is closed when the call is done.
	busy map[string]chan struct{}
	// orphaned has the addresses that are still leased to pods that are gone.
	orphaned []netip.Addr
}

// List returns the pods, by address. The slice must not be changed.
func (r *Registry) List() []Pod {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.list
}

// byAddress also orders two pods that damage has given one address.
func byAddress(a, b Pod) int {
	return cmp.Or(a.Addresses[0].Compare(b.Addresses[0]), cmp.Compare(a.Link, b.Link))
}

// listWithout needs the lock. It returns a copy, with room for one more pod.
func (r *Registry) listWithout(link string) []Pod {
	list := append(make([]Pod, 0, len(r.list)+1), r.list...)
	return slices.DeleteFunc(list, func(pod Pod) bool { return pod.Link == link })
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

// Add leases addresses to the attachment's link, unless it has some.
// If a subnet is full, it frees the addresses of pods that are gone, and tries again.
func (r *Registry) Add(ctx context.Context, request api.AddRequest, subnets []netip.Prefix, mtu int) (Pod, error) {
	pod, err := r.add(request, subnets, mtu)
	if !errors.As(err, new(ipam.FullError)) {
		return pod, err
	}
	if _, reclaimErr := r.Reclaim(ctx); reclaimErr != nil {
		return pod, err
	}
	return r.add(request, subnets, mtu)
}

func (r *Registry) add(request api.AddRequest, subnets []netip.Prefix, mtu int) (Pod, error) {
	name := request.Link()
	unlock := r.lock(name)
	defer unlock()
	link, err := findLink(name)
	if err != nil {
		return Pod{}, err
	}

	pod, exists := r.Get(name)
	isNew := !exists
	if isNew {
		addrs, err := r.store.Reserve(request.Attachment, subnets)
		if err != nil {
			return Pod{}, err
		}
		pod = Pod{Link: name, Addresses: addrs, holder: request.Attachment}
	}
	pod.Index = link.Attrs().Index
	pod.MTU = mtu
	pod.Name = podname.Of(request.Namespace, request.Name)
	pod.UID = request.UID
	pod.Bandwidth = request.Bandwidth
	pod.limitsInQdiscs = false

	err = r.install(pod, link, isNew)
	if err != nil && isNew {
		r.drop(name)
		releaseErr := r.store.Release(pod.Addresses...)
		return pod, errors.Join(err, releaseErr)
	}
	return pod, err
}

// install configures a pod's link, lists the pod, and stores it.
func (r *Registry) install(pod Pod, link netlink.Link, isNew bool) error {
	if err := pod.checkAlias(); err != nil {
		return err
	}
	if _, err := pod.repair(pod.settingFaults(link)); err != nil {
		return err
	}
	// The pod is listed before it is saved, so that the switch adds the port while the disk takes the lease.
	r.put(pod)
	if isNew {
		if err := r.store.Save(pod.holder, pod.Addresses); err != nil {
			return err
		}
	}
	// The alias comes last, since a link that has one is taken to have a lease.
	_, err := pod.repair(pod.aliasFaults(link))
	return err
}

// Remove takes a pod off the list, calls waitDetached to wait until the switch has
// let go of it, and deletes its link. Its addresses are left for Reclaim.
func (r *Registry) Remove(link string, waitDetached func()) error {
	unlock := r.lock(link)
	defer unlock()
	pod, existed := r.drop(link)
	if !existed {
		return DeleteLink(link)
	}
	waitDetached()
	if err := DeleteLink(link); err != nil {
		r.put(pod) // it can still send, so it keeps its addresses
		return err
	}
	r.markOrphaned(pod.Addresses...)
	return r.deleteShaper(pod)
}

// Reclaim frees the addresses of pods that are gone, and returns them.
func (r *Registry) Reclaim(ctx context.Context) ([]netip.Addr, error) {
	r.reclaimMu.Lock()
	defer r.reclaimMu.Unlock()
	addrs := r.takeOrphaned()
	if len(addrs) == 0 {
		return nil, nil
	}
	if err := r.forget(ctx, addrs); err != nil {
		r.markOrphaned(addrs...)
		return nil, err
	}
	var freed []netip.Addr
	var errs []error
	for _, addr := range addrs {
		if err := r.store.Release(addr); err != nil {
			r.markOrphaned(addr)
			errs = append(errs, err)
			continue
		}
		freed = append(freed, addr)
	}
	return freed, errors.Join(errs...)
}

func (r *Registry) put(pod Pod) {
	r.mu.Lock()
	r.pods[pod.Link] = pod
	others := r.listWithout(pod.Link)
	place, _ := slices.BinarySearchFunc(others, pod, byAddress)
	r.list = slices.Insert(others, place, pod)
	r.mu.Unlock()
	r.changed()
}

// drop takes a pod off the list, and returns it if it was there.
func (r *Registry) drop(link string) (Pod, bool) {
	r.mu.Lock()
	pod, existed := r.pods[link]
	delete(r.pods, link)
	r.list = r.listWithout(link)
	r.mu.Unlock()
	if existed {
		r.changed()
	}
	return pod, existed
}

// markOrphaned leaves addresses for Reclaim.
func (r *Registry) markOrphaned(addrs ...netip.Addr) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.orphaned = append(r.orphaned, addrs...)
}

func (r *Registry) takeOrphaned() []netip.Addr {
	r.mu.Lock()
	defer r.mu.Unlock()
	addrs := r.orphaned
	r.orphaned = nil
	return addrs
}

// lock waits until no other call works on a link.
func (r *Registry) lock(link string) (unlock func()) {
	for {
		otherDone, locked := r.tryLock(link)
		if locked {
			return func() { r.unlock(link) }
		}
		<-otherDone
	}
}

// tryLock marks a link as busy. If it is busy already, it returns a channel that is closed when that ends.
func (r *Registry) tryLock(link string) (otherDone <-chan struct{}, locked bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if done, isBusy := r.busy[link]; isBusy {
		return done, false
	}
	r.busy[link] = make(chan struct{})
	return nil, true
}

func (r *Registry) unlock(link string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	close(r.busy[link])
	delete(r.busy, link)
}
