package observe

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/hostproxy"
	"github.com/plait-net/plait/pkg/internal/nflog"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// hostCauses has all that Plait's nftables tables drop or audit packets for.
var hostCauses = slices.Concat(host.Causes(), hostproxy.Causes())

// hostCopies is the state of the copies that nftables makes.
type hostCopies struct {
	// following is true while they are read, or else counted.
	following atomic.Bool
	// arrivedAt is when the last one came, in nanoseconds since 1970.
	arrivedAt atomic.Int64
}

// followHost records what nftables drops, whenever the history or a watcher wants that.
func (o *observe) followHost(ctx context.Context) {
	isWanted := func(*engine.State) bool { return o.recorder.wanted() != noCopies }
	for {
		o.deps.Engine.Await(ctx, isWanted)
		if ctx.Err() != nil {
			return
		}
		o.followHostWhileWanted(ctx)
	}
}

func (o *observe) followHostWhileWanted(ctx context.Context) {
	var reading sync.WaitGroup
	defer reading.Wait()
	unlogged := unloggedCounts{}
	unlogged.increases()
	if reader := o.listenToHost(); reader != nil {
		defer reader.Close()
		reading.Go(func() { o.readHost(reader) })
	}
	o.host.following.Store(true)
	defer o.host.following.Store(false)
	o.deps.Engine.Wake() // a new watch may wait for this

	ticker := time.NewTicker(tickEvery)
	defer ticker.Stop()
	readAt := time.Now()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		wanted := o.recorder.wanted()
		if wanted == noCopies {
			return
		}
		busy := time.Since(time.Unix(0, o.host.arrivedAt.Load())) < idleReadEvery
		if wanted > pastDrops || busy || time.Since(readAt) >= idleReadEvery {
			readAt = time.Now()
			o.recordUnlogged(unlogged.increases())
		}
	}
}

// listenToHost returns nil if there will be no copies.
func (o *observe) listenToHost() *nflog.Reader {
	if !o.deps.NFT.CanLog() {
		return nil // the agent has said why at its start, and the tables count each packet as unlogged
	}
	reader, err := nflog.Listen()
	if err != nil {
		o.deps.Log.Warn("plaitctl watch cannot show what nftables drops", zap.Error(err))
		o.recordGap(api.Gap{Cause: fmt.Sprintf("the agent cannot see what nftables drops: %v", err)})
	}
	return reader
}

// readHost returns when the reader is closed.
func (o *observe) readHost(reader *nflog.Reader) {
	for {
		packets, err := reader.Read()
		switch {
		case errors.Is(err, nflog.ErrOverrun):
			o.recordGap(api.Gap{Cause: "nftables has copied packets faster than the agent could read them"})
		case err != nil:
			return
		}
		o.host.arrivedAt.Store(time.Now().UnixNano())
		for _, packet := range packets {
			o.recordLogged(packet)
		}
	}
}

func (o *observe) recordLogged(packet nflog.Packet) {
	i := slices.IndexFunc(hostCauses, func(cause host.Cause) bool { return cause.Name == packet.Prefix })
	if i < 0 {
		return // another program's rule logs to the group
	}
	cause := hostCauses[i]
	if cause.Ongoing && o.recorder.wanted() < liveDrops {
		return
	}
	o.recordPacket(verdictFor(cause), cause.Reason, cause.Meaning, packet.Data)
}

func verdictFor(cause host.Cause) api.Verdict {
	if cause.Audited {
		return api.VerdictAudited
	}
	return api.VerdictDropped
}

func (o *observe) recordUnlogged(increases map[host.Cause]uint64) {
	why := "more than the agent takes copies of"
	if !o.deps.NFT.CanLog() {
		why = "but cannot copy them on this node; the agent's log says why"
	}
	for cause, packets := range increases {
		o.metrics.leftOut.Add(float64(packets))
		o.recordGap(api.Gap{
			LeftOut:   packets,
			OnlyDrops: !cause.Audited,
			Cause:     fmt.Sprintf("nftables has %s packets as %s, %s", verdictFor(cause), cause.Reason, why),
		})
	}
}

// unloggedCounts has the last reading of each cause's counter of the packets that were not logged.
type unloggedCounts map[host.Cause]uint64

// increases reads the counters, and returns those that have risen since the last reading.
func (last unloggedCounts) increases() map[host.Cause]uint64 {
	increases := map[host.Cause]uint64{}
	tables := map[string]map[string]uint64{}
	for _, cause := range hostCauses {
		if tables[cause.Table] == nil {
			tables[cause.Table], _ = nft.Counts(cause.Table) // a missing table has none
		}
		now, exists := tables[cause.Table][cause.UnloggedCounter()]
		if !exists || cause.Ongoing {
			continue
		}
		if now < last[cause] {
			last[cause] = 0 // the table was lost, and has started again
		}
		if now > last[cause] {
			increases[cause] = now - last[cause]
		}
		last[cause] = now
	}
	return increases
}
