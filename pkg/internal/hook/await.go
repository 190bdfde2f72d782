package hook

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"
)

const pollEvery = time.Second

// faults has a sentence for each node that is not as it should be.
type faults map[string]string

// Error lists the nodes, one to a line.
func (f faults) Error() string {
	var lines []string
	for _, node := range slices.Sorted(maps.Keys(f)) {
		lines = append(lines, fmt.Sprintf("  %s: %s", node, f[node]))
	}
	return strings.Join(lines, "\n")
}

// await runs check until it finds no fault. It gives up when the faults have not become fewer for as long as
// patience lasts, so a large cluster gets the time that it needs. It then returns what check returned last.
func await(ctx context.Context, patience time.Duration, check func() (faults, error)) error {
	fewest := math.MaxInt
	deadline := time.Now().Add(patience)
	for {
		found, err := check()
		if err == nil && len(found) == 0 {
			return nil
		}
		if err == nil {
			err = found
			if len(found) < fewest {
				fewest = len(found)
				deadline = time.Now().Add(patience)
			}
		}
		if time.Now().After(deadline) {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pollEvery):
		}
	}
}
