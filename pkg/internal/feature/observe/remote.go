package observe

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/plait-net/plait/pkg/internal/policy"
)

const (
	// listsPerSecond and listBurst bound what watches cost the API server.
	listsPerSecond = 5
	listBurst      = 30
	// listTime is how long an event may wait for a name.
	listTime = 2 * time.Second
	// A node's list serves for listLife. If it lacks an address, it is read again after relistAfter.
	listLife    = 30 * time.Second
	relistAfter = time.Second
	// failureRest is how long no list is asked for after one has failed, so that events do not queue up behind them.
	failureRest = 5 * time.Second
)

// podLister lists the Pods of a node.
type podLister func(ctx context.Context, node string) ([]*policy.Pod, error)

// remotePods names the pods of other nodes for whoever asks. It reads nothing unasked.
type remotePods struct {
	list    podLister
	limiter *rate.Limiter

	mu       sync.Mutex
	byNode   map[string]podList
	failedAt time.Time
}

type podList struct {
	pods   []*policy.Pod
	readAt time.Time
}

func newRemotePods(list podLister) *remotePods {
	return &remotePods{list: list, limiter: rate.NewLimiter(listsPerSecond, listBurst), byNode: map[string]podList{}}
}

// nameAt returns the name of the pod that had an address at some time, or "" if it cannot tell.
func (r *remotePods) nameAt(ctx context.Context, node string, addr netip.Addr, at time.Time) string {
	r.mu.Lock()
	known := r.byNode[node]
	resting := time.Since(r.failedAt) < failureRest
	r.mu.Unlock()

	name := known.holder(addr, at)
	if name != "" || r.list == nil || resting || time.Since(known.readAt) < relistAfter || !r.limiter.Allow() {
		return name
	}
	ctx, cancel := context.WithTimeout(ctx, listTime)
	defer cancel()
	pods, err := r.list(ctx, node)

	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil {
		r.failedAt = time.Now()
		return ""
	}
	r.byNode[node] = podList{pods: pods, readAt: time.Now()}
	return r.byNode[node].holder(addr, at)
}

// holder passes over a pod that was made after the time, since another had its address then.
func (l podList) holder(addr netip.Addr, at time.Time) string {
	var newest policy.Pod
	for _, pod := range l.pods {
		if slices.Contains(pod.Addresses, addr) && pod.Created <= at.Unix() && pod.Created >= newest.Created {
			newest = *pod
		}
	}
	return newest.Name
}

func (r *remotePods) forgetOld() {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.byNode, func(_ string, l podList) bool { return time.Since(l.readAt) > listLife })
}
