package conntrack

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"
)

// The requests for statistics, and the attributes of their answers, from linux/netfilter/nfnetlink_conntrack.h.
// Not every kernel has the same figures in /proc.
const (
	getStatsOfCPUs    = 4
	statsInsertFailed = 9
	statsDrop         = 10

	getStats        = 5
	statsEntries    = 1
	statsMaxEntries = 2
)

// Kernel is the kernel's table for this network namespace.
type Kernel struct{}

// Name implements Table.
func (Kernel) Name() string { return KernelName }

// Each implements Table.
func (Kernel) Each(_ context.Context, visit func(Entry)) error { return Each(visit) }

// Fill implements Table.
func (Kernel) Fill(context.Context) (Fill, error) {
	table, err := sumStats(getStats, unix.NLM_F_ACK)
	if err != nil {
		return Fill{}, fmt.Errorf("read the size of the kernel's conntrack table: %w", err)
	}
	counters, err := sumStats(getStatsOfCPUs, unix.NLM_F_DUMP)
	if err != nil {
		return Fill{}, fmt.Errorf("read the counters of the kernel's conntrack table: %w", err)
	}
	return Fill{
		Entries: int(table[statsEntries]),
		Limit:   int(table[statsMaxEntries]),
		// A packet that loses a race for an entry counts in both, and has nothing to do with room.
		Refused: counters[statsDrop] - counters[statsInsertFailed],
	}, nil
}

// sumStats adds up each attribute over the messages of an answer.
func sumStats(operation, flags int) (map[uint16]int64, error) {
	messages, err := newRequest(unix.AF_UNSPEC, operation, flags).Execute(unix.NETLINK_NETFILTER, 0)
	if err != nil {
		return nil, err
	}
	sums := map[uint16]int64{}
	for _, message := range messages {
		attributes, err := attributesOf(message)
		if err != nil {
			return nil, err
		}
		for attributes.Next() {
			sums[attributes.Type()] += int64(attributes.Uint32())
		}
		if err := attributes.Err(); err != nil {
			return nil, err
		}
	}
	return sums, nil
}
