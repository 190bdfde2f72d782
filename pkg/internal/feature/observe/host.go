package observe

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/beat"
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
	unlogged := unloggedCounts{}
	unlogged.increases()
	defer o.host.following.Store(false)
	var reading sync.WaitGroup
	defer reading.Wait()
	ctx, stopReading := context.WithCancel(ctx)
	defer stopReading()
	reading.Go(func() { o.readHost(ctx) })

	readAt := time.Now()
	for {
		select {
		case <-ctx.Done():
			return
		case <-beat.Next(tickEvery):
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

// readHost reads the copies until ctx ends, and listens again after a failure.
func (o *observe) readHost(ctx context.Context) {
	if !o.deps.NFT.CanLog() {
		o.noteListening(nil) // the agent has said why at its start, and the tables count each packet as unlogged
		return
	}
	for {
		err := o.listenToHost(ctx)
		if ctx.Err() != nil {
			return
		}
		o.noteListening(err)
		select {
		case <-ctx.Done():
			return
		case <-time.After(idleReadEvery):
		}
	}
}

// noteListening takes the outcome of an attempt to listen.
func (o *observe) noteListening(err error) {
	o.recorder.setOutage("what nftables drops", err)
	o.host.following.Store(true)
	o.deps.Engine.Wake() // a new watch may wait for this
}

func (o *observe) listenToHost(ctx context.Context) error {
	reader, err := nflog.Listen()
	if err != nil {
		return err
	}
	defer reader.Close()
	stop := context.AfterFunc(ctx, reader.Close)
	defer stop()
	o.noteListening(nil)
	for {
		packets, err := reader.Read()
		switch {
		case errors.Is(err, nflog.ErrOverrun):
			o.recordGap(api.Gap{Cause: "nftables has copied packets faster than the agent could read them"})
		case err != nil:
			return err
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
		// A counter falls when its table is lost, or rewritten with a reading from a moment before.
		if now > last[cause] {
			increases[cause] = now - last[cause]
		}
		last[cause] = now
	}
	return increases
}
