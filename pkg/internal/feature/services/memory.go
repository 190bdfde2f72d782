package services

import (
	"runtime/debug"
	"sync"
)

// By default, Go lets the heap grow to twice what is in use. With thousands of Services most of that is theirs,
// and lives long. Collecting sooner then saves a fifth of the agent's memory. In a smaller cluster it would
// save little, and would slow the agent when many nodes join.
const (
	manyServices = 2000
	// thriftyGCPercent takes the place of GOGC from then on.
	thriftyGCPercent = 30
)

var collectSooner = sync.OnceFunc(func() { debug.SetGCPercent(thriftyGCPercent) })

func fitMemoryTo(services int) {
	if services >= manyServices {
		collectSooner()
	}
}
