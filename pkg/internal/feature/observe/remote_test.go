package observe

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/plait-net/plait/pkg/internal/policy"
)

func TestRemotePodsAreNamedAsOfTheEventAndAtABoundedCost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reused := addr("10.244.2.2")
		lists := 0
		var failure error
		r := newRemotePods(func(context.Context, string) ([]*policy.Pod, error) {
			lists++
			return []*policy.Pod{{Name: "shop/new", Created: 100, Addresses: []netip.Addr{reused}}}, failure
		})
		now := r.nameAt(t.Context(), "west", reused, time.Unix(100, 0))
		before := r.nameAt(t.Context(), "west", reused, time.Unix(99, 0))
		if now != "shop/new" || before != "" || lists != 1 {
			t.Errorf("it is %q now and %q before that pod was made, after %d lists", now, before, lists)
		}
		askMany := func() (cost int) {
			lists = 0
			for i := range 1000 {
				r.nameAt(t.Context(), fmt.Sprint("node-", i), reused, time.Now())
			}
			return lists
		}
		if cost := askMany(); cost != listBurst-1 {
			t.Errorf("many nodes cost %d lists", cost)
		}
		time.Sleep(listLife + time.Second)
		r.forgetOld()
		failure = errors.New("the API server is down")
		if cost := askMany(); cost != 1 || len(r.byNode) != 0 {
			t.Errorf("without the API server they cost %d lists, and %d are kept", cost, len(r.byNode))
		}
	})
}
