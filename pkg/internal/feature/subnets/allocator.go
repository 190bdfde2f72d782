package subnets

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/kube"
)

var errAllocating = keep.Pending("taking a pod subnet from clusterCIDR")

// allocator makes the writes that choose.go describes. It lives while the Node has no subnet.
type allocator struct {
	client *kube.Client
	name   string
	watch  *kube.SubnetWatch
	stop   context.CancelFunc
	random *rand.Rand

	// outdated is a version of the Node that is known to have a successor.
	outdated string
	// pause is how long the next step waits.
	pause time.Duration
}

// startAllocator calls changed, which must not block, when another step may get further.
func startAllocator(client *kube.Client, name string, changed func()) *allocator {
	ctx, stop := context.WithCancel(context.Background())
	a := &allocator{
		client: client,
		name:   name,
		watch:  client.NewSubnetWatch(name, changed),
		stop:   stop,
		random: rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())),
	}
	go a.watch.Run(ctx)
	return a
}

// step makes at most one write. Its error says why the Node has no subnet yet.
func (a *allocator) step(ctx context.Context, r request, out *keep.Outcome) error {
	if err := a.waitOutPause(ctx); err != nil {
		return err
	}
	if err := a.watch.Trouble(); err != nil {
		return err
	}
	if a.watch.Version() == a.outdated {
		return errAllocating
	}
	all := a.watch.Holders()
	i := slices.IndexFunc(all, func(h kube.Holder) bool { return h.Name == a.name })
	if i < 0 || len(all[i].Subnets) > 0 {
		return errAllocating // the agent's other watch will say the same
	}
	self := all[i]

	r.apiServer = a.client.Servers()
	chosen, full := r.choose(self, all, a.random)
	switch {
	case full != nil && len(self.Claim) == 0:
		return full
	case full != nil:
		// A rival for the last subnet may withdraw too. Pauses of different lengths then let one of them win.
		const pausePerNode, longestPause = 100 * time.Millisecond, 10 * time.Second
		a.pause = rand.N(min(pausePerNode*time.Duration(countWaiting(all)), longestPause))
		return a.afterWrite(self, a.client.ClaimSubnets(ctx, self, nil))
	case !slices.Equal(chosen, self.Claim):
		return a.afterWrite(self, a.client.ClaimSubnets(ctx, self, chosen))
	}
	err := a.client.TakeSubnets(ctx, self)
	if err == nil {
		out.Changed("took %v", chosen)
	}
	return a.afterWrite(self, err)
}

func (a *allocator) waitOutPause(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(a.pause):
		a.pause = 0
		return nil
	}
}

// afterWrite turns the result of a write to self into that of the step.
func (a *allocator) afterWrite(self kube.Holder, err error) error {
	switch {
	case err == nil || apierrors.IsConflict(err):
		a.outdated = self.Version
		return errAllocating
	case apierrors.IsForbidden(err):
		return fmt.Errorf(`%w; allocateSubnets needs the verb "patch" on "nodes" in the agents' ClusterRole`, err)
	}
	return err
}
