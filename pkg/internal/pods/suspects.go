package pods

import (
	"maps"
	"sync"
	"time"
)

// suspectAllEvery is how often all links are looked at, although the kernel announces each change.
// It is a little less than the minute after which Sweep and Repair are called in any case.
const suspectAllEvery = 50 * time.Second

// suspects has the links that need a look, so that one pod's events cost nothing for the others.
type suspects struct {
	mu    sync.Mutex
	names map[string]bool
	// allTakenAt is when all links were last handed out.
	allTakenAt time.Time
}

// add takes the name of a link, or "" for all.
func (s *suspects) add(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if name == "" {
		s.allTakenAt = time.Time{}
		return
	}
	if s.names == nil {
		s.names = map[string]bool{}
	}
	s.names[name] = true
}

func (s *suspects) take() (names map[string]bool, all bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	names = map[string]bool{}
	maps.Copy(names, s.names)
	s.names = nil
	all = time.Since(s.allTakenAt) >= suspectAllEvery
	if all {
		s.allTakenAt = time.Now()
	}
	return names, all
}
