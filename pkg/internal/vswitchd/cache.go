package vswitchd

import (
	"context"

	"github.com/plait-net/plait/ovs"
)

// DropStaleFlows must follow each change to a userspace bridge's flow table. In the versions that need it,
// it empties the flow cache of every datapath, and the next packets fill that again.
// It must not be called while flow-restore-wait is set, because then the cache is all that forwards.
func (c Control) DropStaleFlows(ctx context.Context) error {
	version, err := c.Version(ctx)
	if err != nil {
		return err
	}
	if !staleFlows.Affects(version, ovs.Userspace) {
		return nil
	}
	// Megaflows are on by default, so all that this command does is to empty the cache, with the
	// revalidator threads stopped. "revalidator/purge" races with those threads in the releases
	// that need this, and "dpctl/del-flows" leaves records behind that keep flows from being cached again.
	_, err = c.Run(ctx, "upcall/enable-megaflows")
	return err
}
