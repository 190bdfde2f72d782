package bridge

import (
	"github.com/plait-net/plait/pkg/internal/conntrack"
)

// ConntrackTables returns the tables that pods' connections are in. The first is the switch's own.
func (b *Bridge) ConntrackTables() []conntrack.Table {
	return b.control().ConntrackTables(b.currentConfig().Datapath)
}
