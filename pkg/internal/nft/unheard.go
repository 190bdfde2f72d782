package nft

import (
	"errors"

	"golang.org/x/sys/unix"
)

// largeBatch is in bytes. While anybody listens, the kernel makes an event of 8 kB for each element of a transaction, and
// holds them all until its end, whatever the listener's filter. For 10,000 Services that is nearly half a gigabyte.
const largeBatch = 512 << 10

// sendUnheard calls send, which commits one transaction, while the connection does not listen. If the ruleset's
// generation shows that another program has made a change meanwhile, the keepers learn that events were lost.
func (c *Conn) sendUnheard(send func() error) error {
	expected := generationOf(c.requests)
	if err := c.waitForOthers(); err != nil {
		return err
	}
	if err := c.events.LeaveGroup(unix.NFNLGRP_NFTABLES); err != nil {
		return err
	}
	sendErr := send()
	joinErr := c.events.JoinGroup(unix.NFNLGRP_NFTABLES)
	if sendErr == nil {
		expected++
	}
	if generationOf(c.requests) != expected {
		// That causes another large transaction. Were it unheard too, a busy neighbour could keep us at it for ever.
		c.mustListen = true
		c.dispatch(nil, true)
	}
	return errors.Join(sendErr, joinErr)
}

// waitForOthers returns when a transaction that has raised the generation has also sent its events.
// It sends an empty one, which must wait for the same lock.
func (c *Conn) waitForOthers() error {
	var empty batch
	empty.addFrame(unix.NFNL_MSG_BATCH_BEGIN)
	empty.addFrame(unix.NFNL_MSG_BATCH_END)
	_, err := c.send(empty.encoded)
	return err
}
