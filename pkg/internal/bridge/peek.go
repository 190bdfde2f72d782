package bridge

import (
	"context"

	"github.com/plait-net/plait/ovs"
)

// HasTunnelPort reports whether Plait's bridge has a tunnel on a UDP port. It is false if the database cannot be read.
func HasTunnelPort(ctx context.Context, runDir string, port int) bool {
	ctx, cancel := context.WithTimeout(ctx, AnswerTime)
	defer cancel()
	db, err := ovs.OpenDatabase(ctx, runDir, func() {})
	if err != nil {
		return false
	}
	defer db.Close()
	for _, tunnel := range readConfig(db).Tunnels {
		if int(tunnel.Port) == port {
			return true
		}
	}
	return false
}
