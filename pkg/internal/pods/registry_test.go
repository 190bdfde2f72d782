package pods

import (
	"net/netip"
	"testing"
	"testing/synctest"
)

// One netlink event starts both Sweep and Repair.
func TestSweepFindsAPodThatAnotherCallIsLookingAt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &Registry{changed: func() {}, pods: map[string]Pod{}, busy: map[string]chan struct{}{}}
		pod := Pod{Link: "plait0000000000", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.2")}}
		r.put(pod)
		unlock := r.lock(pod.Link)
		go func() {
			synctest.Wait()
			unlock()
		}()
		if gone, err := r.Sweep(); len(gone) != 1 || err != nil {
			t.Errorf("it finds %v: %v", gone, err)
		}
	})
}
