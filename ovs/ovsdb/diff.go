package ovsdb

import (
	"context"
	"encoding/json"
	"fmt"
)

// Diffs holds what one transaction changed about rows, by table.
type Diffs map[string]map[UUID]struct {
	// A row has one of these, or none if it was deleted. They leave out the columns that are empty or unchanged.
	Initial json.RawMessage `json:"initial"`
	Insert  json.RawMessage `json:"insert"`
	Modify  json.RawMessage `json:"modify"`
}

// ApplyDiffs brings a copy of one table up to date, by decoding each diff into its row.
//
// For a column of at most one value, a diff has the new value. For a larger set it has the members that
// have come or gone, and for a map the pairs that have, or whose value is new. R's fields must decode those.
func ApplyDiffs[R any](diffs Diffs, table string, rows map[UUID]R) error {
	for id, diff := range diffs[table] {
		var row R
		var columns json.RawMessage
		switch {
		case diff.Modify != nil:
			row = rows[id]
			columns = diff.Modify
		case diff.Insert != nil:
			columns = diff.Insert
		case diff.Initial != nil:
			columns = diff.Initial
		default:
			delete(rows, id)
			continue
		}
		if err := json.Unmarshal(columns, &row); err != nil {
			return fmt.Errorf("read row %s of %s: %w", id, table, err)
		}
		rows[id] = row
	}
	return nil
}

// MonitorDiffs is Monitor, but a change to a large set costs no more than one to a small set.
// It uses monitor_cond, which is Open vSwitch's addition to the protocol.
func (c *Client) MonitorDiffs(ctx context.Context, database string, columns map[string][]string, apply func(Diffs) error) error {
	return monitor(ctx, c, "monitor_cond", database, columns, apply)
}
