package inspect

import (
	"errors"
	"hash/fnv"
	"slices"
	"strconv"
	"time"

	"github.com/plait-net/plait/ovs/openflow"
)

const (
	// watchTimeout is how long one request of a watch waits for a change.
	watchTimeout = 20 * time.Second
	// pollInterval takes its place with an OVS that cannot report changes.
	pollInterval = time.Second
)

// awaitChange returns the flows and their version. If that is still the known one, it first waits a while for a change.
func (n *node) awaitChange(knownVersion string) ([]openflow.Entry, string, error) {
	conn, err := n.bridge()
	if err != nil {
		return nil, "", err
	}
	changed := make(chan struct{}, 1)
	err = conn.MonitorExcept(n.ctx, isLearned, func() {
		select {
		case changed <- struct{}{}:
		default: // a change is already noted
		}
	})
	// An old OVS refuses to monitor. Any other error ends the connection, and the dump below reports it.
	timeout := watchTimeout
	if errors.As(err, new(openflow.Error)) {
		timeout = pollInterval
	}

	entries, err := n.dumpWatchedFlows()
	if err != nil {
		return nil, "", err
	}
	if version := versionOf(entries); version != knownVersion {
		return entries, version, nil
	}

	select {
	case <-changed:
	case <-conn.Done():
	case <-time.After(timeout):
	case <-n.ctx.Done():
	}
	entries, err = n.dumpWatchedFlows()
	if err != nil {
		return nil, "", err
	}
	return entries, versionOf(entries), nil
}

// dumpWatchedFlows leaves out the learned flows, which come and go with the clients of Services.
func (n *node) dumpWatchedFlows() ([]openflow.Entry, error) {
	entries, err := n.dumpFlows()
	return slices.DeleteFunc(entries, func(entry openflow.Entry) bool { return isLearned(entry.Cookie) }), err
}

// versionOf returns a hash of flows that depends on neither their order nor their counters.
func versionOf(entries []openflow.Entry) string {
	var sum uint64
	for _, entry := range entries {
		encoded, _ := entry.AppendBinary(nil)
		hash := fnv.New64a()
		hash.Write(encoded)
		sum += hash.Sum64()
	}
	return strconv.FormatUint(sum, 16)
}
