package pods

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/ifb"
	"github.com/plait-net/plait/pkg/internal/ipam"
)

// formatBandwidth returns limits as an alias holds them.
func formatBandwidth(b api.Bandwidth) string {
	return fmt.Sprintf("%d,%d", b.IngressKbps, b.EgressKbps)
}

// parseBandwidth reads what formatBandwidth wrote. Any other text means no limit, so damage does not cost the pod its network.
func parseBandwidth(text string) api.Bandwidth {
	ingressText, egressText, _ := strings.Cut(text, ",")
	ingress, ingressErr := strconv.ParseUint(ingressText, 10, 32)
	egress, egressErr := strconv.ParseUint(egressText, 10, 32)
	if ingressErr != nil || egressErr != nil {
		return api.Bandwidth{}
	}
	return api.Bandwidth{IngressKbps: uint32(ingress), EgressKbps: uint32(egress)}
}

// adoptShapedBandwidth takes over the limits that the stock bandwidth plugin gave a pod,
// as far as its qdiscs still exist. The qdiscs stay, since that plugin's CHECK fails without them.
func (p *Pod) adoptShapedBandwidth(link netlink.Link) error {
	if p.Bandwidth != (api.Bandwidth{}) {
		return nil
	}
	limits, err := p.shapedBandwidth(link)
	if err != nil {
		return err
	}
	adopted := *p
	adopted.Bandwidth = limits
	if err := adopted.checkAlias(); err != nil {
		return err
	}
	adopted.limitsInQdiscs = limits != (api.Bandwidth{})
	*p = adopted
	return nil
}

// recordAdoptedBandwidth moves a pod's adopted limits into its alias once its qdiscs no longer show them,
// as after a restart of OVS. Doing that at the upgrade could cost other pods packets: when a link
// changes, the userspace datapath reads its routes anew, and may drop tunnel packets meanwhile.
func (r *Registry) recordAdoptedBandwidth(pod Pod) error {
	if !pod.limitsInQdiscs {
		return nil
	}
	link, err := findLink(pod.Link)
	if errors.Is(err, ErrNoLink) {
		return nil // that is for Sweep
	}
	if err != nil {
		return err
	}
	limits, err := pod.shapedBandwidth(link)
	if err != nil || limits == pod.Bandwidth {
		return err
	}
	pod.limitsInQdiscs = false
	if _, err := pod.repair(pod.aliasFaults(link)); err != nil {
		return err
	}
	r.put(pod)
	return nil
}

// shapedBandwidth returns the limits in the stock bandwidth plugin's qdiscs.
func (p Pod) shapedBandwidth(link netlink.Link) (api.Bandwidth, error) {
	ingress, err := shapedRate(link)
	if err != nil {
		return api.Bandwidth{}, err
	}
	device, err := ifb.Find(p.holder.ContainerID)
	if device == nil {
		return api.NewBandwidth(ingress, 0), err
	}
	egress, err := shapedRate(device)
	return api.NewBandwidth(ingress, egress), err
}

// shapedRate returns the rate of the stock plugin's token bucket on a link in bits a second, or 0.
func shapedRate(link netlink.Link) (uint64, error) {
	const bitsPerByte = 8
	pluginHandle := netlink.MakeHandle(1, 0)
	qdiscs, err := netlink.QdiscList(link)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return 0, fmt.Errorf("list the qdiscs of link %s: %w", link.Attrs().Name, err)
	}
	for _, qdisc := range qdiscs {
		bucket, ok := qdisc.(*netlink.Tbf)
		if ok && bucket.Parent == netlink.HANDLE_ROOT && bucket.Handle == pluginHandle {
			return bucket.Rate * bitsPerByte, nil
		}
	}
	return 0, nil
}

// deleteShaper deletes the stock bandwidth plugin's device of a pod that is gone,
// unless another interface of the container may still send through it.
func (r *Registry) deleteShaper(gone Pod) error {
	for _, pod := range r.List() {
		if pod.holder.ContainerID == gone.holder.ContainerID {
			return nil
		}
	}
	return ifb.Delete(gone.holder.ContainerID)
}

// DeleteShapers deletes the stock bandwidth plugin's device of each container that has a lease in dir.
func DeleteShapers(dir string) error {
	store, err := ipam.Open(dir)
	if err != nil {
		return err
	}
	for _, holder := range store.Leases() {
		err = errors.Join(err, ifb.Delete(holder.ContainerID))
	}
	return err
}
