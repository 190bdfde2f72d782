package agent

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// By default, Go lets the heap grow to twice what is in use before it collects. In a large cluster nearly all of the
// agent's heap lives long, and it runs on every node. So once that would be more than smallHeap, it collects sooner.
const (
	smallHeap      = 8 << 20
	usualGCPercent = 100
	leastGCPercent = 20
)

// gcPercent returns the GOGC for so many bytes in use.
func gcPercent(live uint64) int {
	percent := int(100*smallHeap/max(live, 1)) - 100
	return min(max(percent, leastGCPercent), usualGCPercent)
}

// fitCollector sets GOGC now and after each collection, unless the operator has set it.
func fitCollector() {
	if os.Getenv("GOGC") != "" {
		return
	}
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(gcPercent(live[0].Value.Uint64()))
	// The next collection finds this unused. It holds a pointer, so that it shares its memory with nothing.
	runtime.AddCleanup(new(*byte), func(struct{}) { fitCollector() }, struct{}{})
}
