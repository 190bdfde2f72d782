package pods

import (
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Sweep drops the pods whose link is gone, and returns them.
func (r *Registry) Sweep() (gone []Pod, err error) {
	err = r.forEachPod(func(pod Pod, link netlink.Link) error {
		if link != nil {
			return nil
		}
		r.drop(pod.Link)
		r.markOrphaned(pod.Addresses...)
		gone = append(gone, pod)
		return r.deleteShaper(pod)
	})
	return gone, err
}

// Repair puts back what was changed about the pods' links and lease files, and describes it.
func (r *Registry) Repair() (changes []string, err error) {
	err = r.forEachPod(func(pod Pod, link netlink.Link) error {
		if link == nil {
			return nil
		}
		repaired, err := pod.repair(pod.faults(link))
		if err != nil {
			return err
		}
		written, claimErr := r.store.Claim(pod.holder, pod.Addresses)
		if written && claimErr == nil {
			repaired = append(repaired, "lease file")
		}
		for _, what := range repaired {
			changes = append(changes, fmt.Sprintf("restored the %s of pod %s", what, pod))
		}
		bandwidthErr := r.recordAdoptedBandwidth(pod, link)
		return errors.Join(claimErr, bandwidthErr)
	})
	return changes, err
}

// visitor is given a pod and its link, which is nil if the link is gone.
type visitor func(Pod, netlink.Link) error

// forEachPod visits every pod. It waits for one that another call is
// working on: if that pod were skipped, no later event would lead back to it.
func (r *Registry) forEachPod(visit visitor) error {
	pods := r.List()
	links, err := listLinks()
	if err != nil {
		return err
	}
	var errs []error
	for _, pod := range pods {
		errs = append(errs, r.visitPod(pod.Link, links[pod.Link], visit))
	}
	return errors.Join(errs...)
}

// visitPod takes the link as it was listed a moment ago, and reads it again before anything is done about a fault.
func (r *Registry) visitPod(name string, listed netlink.Link, visit visitor) error {
	unlock := r.lock(name)
	defer unlock()
	pod, exists := r.Get(name)
	if !exists {
		return nil
	}
	if listed != nil && len(pod.faults(listed)) == 0 {
		return visit(pod, listed)
	}
	current, err := findLink(name)
	if err != nil && !errors.Is(err, ErrNoLink) {
		return err
	}
	return visit(pod, current)
}

// fault is a way in which a link differs from what its pod needs.
type fault struct {
	what string
	fix  func() error
}

func (p Pod) faults(link netlink.Link) []fault {
	return append(p.settingFaults(link), p.aliasFaults(link)...)
}

func (p Pod) aliasFaults(link netlink.Link) []fault {
	alias := p.alias()
	if link.Attrs().Alias == alias {
		return nil
	}
	setAlias := func() error { return netlink.LinkSetAlias(link, alias) }
	return []fault{{what: "link alias", fix: setAlias}}
}

func (p Pod) settingFaults(link netlink.Link) []fault {
	var faults []fault
	attrs := link.Attrs()
	if attrs.MTU != p.MTU {
		setMTU := func() error { return netlink.LinkSetMTU(link, p.MTU) }
		faults = append(faults, fault{what: "MTU", fix: setMTU})
	}
	// The host hears every port of a userspace bridge, and must not answer.
	if attrs.RawFlags&unix.IFF_NOARP == 0 {
		setARPOff := func() error { return netlink.LinkSetARPOff(link) }
		faults = append(faults, fault{what: "ARP setting", fix: setARPOff})
	}
	if attrs.Flags&net.FlagUp == 0 {
		setUp := func() error { return netlink.LinkSetUp(link) }
		faults = append(faults, fault{what: "link state", fix: setUp})
	}
	return faults
}

// repair fixes the faults in order, and names those that it has fixed.
func (p Pod) repair(faults []fault) (repaired []string, err error) {
	for _, f := range faults {
		if err := f.fix(); err != nil {
			return repaired, fmt.Errorf("set the %s of link %s: %w", f.what, p.Link, err)
		}
		repaired = append(repaired, f.what)
	}
	return repaired, nil
}
