package agent

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"
)

func TestCollectorComesSoonerWhileTheHeapIsLarge(t *testing.T) {
	t.Setenv("GOGC", "")
	await := func(want uint64) {
		t.Helper()
		percent := []metrics.Sample{{Name: "/gc/gogc:percent"}}
		for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
			runtime.GC()
			if metrics.Read(percent); percent[0].Value.Uint64() == want {
				return
			}
		}
		t.Fatalf("GOGC stays %d, and not %d", percent[0].Value.Uint64(), want)
	}
	fitCollector()
	large := make([]byte, 2*smallHeap)
	await(leastGCPercent)
	runtime.KeepAlive(large)
	await(usualGCPercent)
}
