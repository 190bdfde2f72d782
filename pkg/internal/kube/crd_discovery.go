package kube

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// An agent under an older role may not watch the CRD. So that it goes on working in a cluster without
// one, it asks the API server's discovery, which anyone may.

const (
	discoverEvery = 10 * time.Second
	// A server that has just started may refuse any role, and leave a CRD out of its discovery. So the CRD must stay
	// missing for a while, and for longer if it was there. Meanwhile the agent asks more often.
	missingAtFirst = time.Second
	missingLater   = 30 * time.Second
	confirmEvery   = 500 * time.Millisecond
)

// discover stands in for the CRD's watch for a while.
func (s *definitionSink) discover(ctx context.Context) error {
	w := s.watch
	state := definitionServed
	err := w.client.rest.Get().AbsPath(clusterPolicyAPI).MaxRetries(0).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		state = definitionAbsent
		switch known, certain := s.noteMissing(); {
		case known:
			err = nil
		case certain:
			err = w.client.requireNode(ctx, w.node, definitionKind, &w.definition)
		default:
			return sleep(ctx, confirmEvery)
		}
	}
	if err != nil {
		return err
	}
	w.definition.setRequestErr(nil)
	w.definition.setContentErr(nil)
	s.Put(state)

	w.discovered.Store(true)
	defer w.discovered.Store(false)
	return sleep(ctx, discoverEvery)
}

// noteMissing reports whether the CRD is known to be absent, and if not, whether it has been missing for long enough.
func (s *definitionSink) noteMissing() (known, certain bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.missedAt) >= discoverEvery {
		s.missingSince = time.Now()
	}
	s.missedAt = time.Now()
	if policies := s.watch.policies.Load(); policies != nil {
		return false, time.Since(s.missingSince) >= missingLater && !policies.current()
	}
	return s.state == definitionAbsent, time.Since(s.missingSince) >= missingAtFirst
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
