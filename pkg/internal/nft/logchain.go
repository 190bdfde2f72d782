package nft

import (
	"fmt"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/nflog"
)

// The limits on the packets that one LogChain logs in each family. One source can use only a tenth of the whole.
const (
	logsPerSourcePerSecond = 10
	logsPerSecond          = 100
	// burstSeconds says how many seconds' worth may come at once.
	burstSeconds = 2
	// mostSources have a limit at one time. A source is forgotten after sourceTimeout without a packet.
	mostSources   = 1024
	sourceTimeout = 2 * burstSeconds * time.Second
)

// LogChain is a chain that gives each packet the same verdict, and logs some of them for package nflog.
// The verdict never depends on whether a packet is logged.
type LogChain struct {
	// Name is also the prefix of its packets in the log.
	Name    string
	Verdict Expr
}

// Goto is "goto CHAIN".
func (l LogChain) Goto() Expr { return Goto(&Chain{Name: l.Name}) }

// UnloggedCounter returns the name of the counter of the packets that the chain has not logged.
func (l LogChain) UnloggedCounter() string { return l.Name + "-unlogged" }

// parts returns the chain, and the sets that it needs. Without canLog it only counts.
func (l LogChain) parts(canLog bool) (chain *Chain, sets []Map) {
	chain = &Chain{Name: l.Name}
	if canLog {
		for _, family := range []Family{IPv4, IPv6} {
			sources := newMap(l.Name+"-sources", family, kindSources)
			sets = append(sets, sources)
			chain.Add("", limitEachSource(sources), encode(limit(logsPerSecond)), logAs(l.Name), l.Verdict)
		}
	}
	chain.Add("", Count(l.UnloggedCounter()), l.Verdict)
	return chain, sets
}

// limit is "limit rate RATE/second burst PACKETS packets".
func limit(perSecond uint32) expr.Any {
	burst := perSecond * burstSeconds
	return &expr.Limit{Type: expr.LimitTypePkts, Unit: expr.LimitTimeSecond, Rate: uint64(perSecond), Burst: burst}
}

// limitEachSource is "update @SET { ip saddr timeout TIME limit rate RATE/second }". It does not match if the set is full.
// The kernel makes no event of such elements, so no Keeper takes them for another program's change.
func limitEachSource(sources Map) Expr {
	update := &expr.Dynset{
		SrcRegKey: firstRegister,
		SetName:   sources.name,
		Operation: unix.NFT_DYNSET_OP_UPDATE,
		Timeout:   sourceTimeout,
		Exprs:     []expr.Any{limit(logsPerSourcePerSecond)},
	}
	return sources.family.packets() + encode(Source.load(sources.family, firstRegister), update)
}

// logAs is "log prefix PREFIX group GROUP snaplen LENGTH".
func logAs(prefix string) Expr {
	const given = 1<<unix.NFTA_LOG_PREFIX | 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_SNAPLEN
	return encode(&expr.Log{Key: given, Data: []byte(prefix), Group: nflog.Group, Snaplen: nflog.SnapLength})
}

// EnableLog has the LogChains of later transactions log, if the kernel has all that they
// need and no other program listens to the group. Otherwise it says why they will only count.
func (c *Conn) EnableLog() error {
	reader, err := nflog.Listen()
	if err != nil {
		return err
	}
	reader.Close()

	// The table comes and goes in one transaction, so no packet and no listing meets it.
	probe := &batch{table: "plait-probe", canLog: true}
	probe.addTable(&Table{LogChains: []LogChain{{Name: "probe", Verdict: Drop()}}}, nil)
	probe.deleteTable()
	if err := c.commit(probe); err != nil {
		return fmt.Errorf("the kernel rejects a rule that needs the modules nft_log and nft_limit: %w", err)
	}
	c.canLog.Store(true)
	return nil
}

// CanLog reports whether EnableLog has succeeded.
func (c *Conn) CanLog() bool { return c.canLog.Load() }
