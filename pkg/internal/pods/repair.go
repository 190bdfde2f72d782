package pods

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Suspect has the next Sweep and Repair look at a link, or at all if its name is "".
func (r *Registry) Suspect(link string) {
	r.mayBeGone.add(link)
	r.mayBeChanged.add(link)
}

// Sweep drops the pods whose link is gone, and returns them.
func (r *Registry) Sweep() (gone []Pod, err error) {
	err = r.visitSuspects(&r.mayBeGone, func(pod Pod, link netlink.Link) error {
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

// Repair puts back what was changed about the pods' links, and describes it.
func (r *Registry) Repair() (changes []string, err error) {
	err = r.visitSuspects(&r.mayBeChanged, func(pod Pod, link netlink.Link) error {
		if link == nil {
			return nil
		}
		repaired, err := pod.repair(pod.faults(link))
		for _, what := range repaired {
			changes = append(changes, pod.restored(what))
		}
		return err
	})
	return changes, err
}

// RepairRecords puts back the pods' leases and limits where those are stored, and describes it. Nothing announces their loss.
func (r *Registry) RepairRecords() (changes []string, err error) {
	var errs []error
	for _, listed := range r.List() {
		errs = append(errs, r.withPod(listed.Link, func(pod Pod) error {
			written, claimErr := r.store.Claim(pod.holder, pod.Addresses)
			if written && claimErr == nil {
				changes = append(changes, pod.restored("lease file"))
			}
			return errors.Join(claimErr, r.recordAdoptedBandwidth(pod))
		}))
	}
	return changes, errors.Join(errs...)
}

func (p Pod) restored(what string) string { return fmt.Sprintf("restored the %s of pod %s", what, p) }

// visitor is given a pod and its link, which is nil if the link is gone.
type visitor func(Pod, netlink.Link) error

// visitSuspects visits the pods whose links may have changed. Those for which that fails stay suspect.
func (r *Registry) visitSuspects(s *suspects, visit visitor) error {
	names, all := s.take()
	if all {
		if err := r.addFaulty(names); err != nil {
			s.add("")
			return err
		}
	}
	var errs []error
	for name := range names {
		err := r.withPod(name, func(pod Pod) error {
			link, err := findLink(name)
			if err != nil && !errors.Is(err, ErrNoLink) {
				return err
			}
			return visit(pod, link)
		})
		if err != nil {
			s.add(name)
			errs = append(errs, err)
		}
	}
	// The text must stay the same while the faults do.
	slices.SortFunc(errs, func(a, b error) int { return cmp.Compare(a.Error(), b.Error()) })
	return errors.Join(errs...)
}

// addFaulty adds the pods whose link is missing or wrong in a list of all links.
func (r *Registry) addFaulty(names map[string]bool) error {
	pods := r.List()
	links, err := listLinks()
	if err != nil {
		return err
	}
	for _, pod := range pods {
		if link := links[pod.Link]; link == nil || len(pod.faults(link)) > 0 {
			names[pod.Link] = true
		}
	}
	return nil
}

// withPod calls f if there is a pod with some link. It waits for one that another call
// is working on: if that pod were skipped, no later event would lead back to it.
func (r *Registry) withPod(link string, f func(Pod) error) error {
	unlock := r.lock(link)
	defer unlock()
	if pod, exists := r.Get(link); exists {
		return f(pod)
	}
	return nil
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
