package local

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/pods"
	"github.com/plait-net/plait/pkg/internal/server"
)

// detachTime is how long a DEL waits for the pod's flows and port to go. It succeeds either way.
const detachTime = 3 * time.Second

func (l *local) deletePod(r *http.Request) (struct{}, error) {
	link := r.PathValue("link")
	if !pods.IsLink(link) {
		return struct{}{}, server.Errorf(api.CodeInvalid, "%.40q is not the name of a pod's link", link)
	}
	return struct{}{}, l.remove(r.Context(), link)
}

func (l *local) remove(ctx context.Context, link string) error {
	pod, existed := l.registry.Get(link)
	if err := l.registry.Remove(link, func() { l.awaitDetached(ctx, link) }); err != nil {
		return err
	}
	if existed {
		l.deps.Log.Info("deleted a pod", zap.Stringer("pod", pod), zap.String("link", link))
	}
	if _, err := l.registry.Reclaim(ctx); err != nil {
		l.leases.Trigger() // it tries until the address is free
	}
	return nil
}

func (l *local) awaitDetached(ctx context.Context, link string) {
	ctx, cancel := context.WithTimeout(ctx, detachTime)
	defer cancel()
	l.deps.Engine.Await(ctx, func(state *engine.State) bool {
		_, hasFlows := state.Attachment(link)
		_, hasPort := state.Config.Ports[link]
		return state.SwitchDown || !hasFlows && !hasPort
	})
}

// collectGarbage serves CNI's GC: it removes every pod and link but those that the request lists.
func (l *local) collectGarbage(r *http.Request) (struct{}, error) {
	valid, err := server.Decode[[]api.Attachment](r)
	if err != nil {
		return struct{}{}, err
	}
	stale := map[string]bool{}
	links, err := pods.Links()
	for _, link := range links {
		stale[link] = true
	}
	for _, pod := range l.registry.List() {
		stale[pod.Link] = true
	}
	for _, attachment := range valid {
		delete(stale, attachment.Link())
	}
	var removals sync.WaitGroup
	failures := make(chan error, len(stale))
	for link := range stale {
		removals.Go(func() { failures <- l.remove(r.Context(), link) })
	}
	removals.Wait()
	for range stale {
		err = errors.Join(err, <-failures)
	}
	return struct{}{}, err
}
