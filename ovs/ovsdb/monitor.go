package ovsdb

import (
	"context"
	"encoding/json"
	"fmt"
)

// Changes holds the rows that one transaction changed, by table.
type Changes map[string]map[UUID]struct {
	// New is the whole row, or nil if the row was deleted.
	New json.RawMessage `json:"new"`
}

// Apply brings a copy of one table up to date.
func Apply[R any](changes Changes, table string, rows map[UUID]R) error {
	for id, change := range changes[table] {
		if change.New == nil {
			delete(rows, id)
			continue
		}
		var row R
		if err := json.Unmarshal(change.New, &row); err != nil {
			return fmt.Errorf("read row %s of %s: %w", id, table, err)
		}
		rows[id] = row
	}
	return nil
}

// Monitor passes the present content of the given columns to apply, and then
// every change, in order. apply must not use the client; an error from it ends
// the connection. A client has at most one monitor.
func (c *Client) Monitor(ctx context.Context, database string, columns map[string][]string, apply func(Changes) error) error {
	return monitor(ctx, c, "monitor", database, columns, apply)
}

func monitor[C Changes | Diffs](
	ctx context.Context, c *Client, method, database string, columns map[string][]string, apply func(C) error,
) error {
	requests := map[string]map[string][]string{}
	for table, names := range columns {
		requests[table] = map[string][]string{"columns": names}
	}
	update := func(raw json.RawMessage) error {
		var changes C
		if err := json.Unmarshal(raw, &changes); err != nil {
			return fmt.Errorf("read update: %w", err)
		}
		return apply(changes)
	}
	c.mu.Lock()
	c.update = update
	c.mu.Unlock()
	// The reply holds the present rows, in the same form as an update.
	const monitorID = "monitor"
	return c.call(ctx, method, []any{database, monitorID, requests}, update)
}
