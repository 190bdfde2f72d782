package conntrack

import "context"

// The names of the tables.
const (
	// KernelName is that of the table which the host shares with the kernel datapath.
	KernelName = "kernel"
	// UserspaceName is that of the table inside ovs-vswitchd.
	UserspaceName = "userspace"
)

// Table is a connection tracker's table. All of its zones count against one limit.
type Table interface {
	Name() string
	// Fill is cheap, however many entries there are.
	Fill(context.Context) (Fill, error)
	// Each calls visit with every entry as it arrives, so that the table is never in memory as a whole.
	Each(ctx context.Context, visit func(Entry)) error
}

// Fill says how full a table is.
type Fill struct {
	// Limit is 0 if there is none.
	Entries, Limit int
	// Refused rises by one for each packet that finds no room for its connection.
	// It may also fall, so only its increases mean anything.
	Refused int64
}

// nearlyFullPercent is also in the alert PlaitConntrackNearlyFull.
const nearlyFullPercent = 90

// NearlyFull reports whether new connections fail, or soon may.
func (f Fill) NearlyFull() bool { return f.Limit > 0 && f.Entries*100 >= f.Limit*nearlyFullPercent }
