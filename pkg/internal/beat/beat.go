// Package beat puts the agent's periodic work on one clock. Waking the process costs more than most
// of that work does, and this way it wakes once a second for all of it.
package beat

import "time"

// origin is the second in which the process began, so that the agents of a cluster do not share their longer beats.
// Unlike Truncate, Add keeps the monotonic clock.
var origin = func() time.Time {
	now := time.Now()
	return now.Add(-time.Duration(now.Nanosecond()))
}()

// Until returns how long it is to the next multiple of an interval. That is above zero, and at most the interval.
func Until(interval time.Duration) time.Duration {
	elapsed := time.Since(origin) % interval
	if elapsed < 0 {
		elapsed += interval // under testing/synctest, the clock begins in the past
	}
	return interval - elapsed
}

// Next returns a channel that gets the time at that multiple.
func Next(interval time.Duration) <-chan time.Time { return time.After(Until(interval)) }
