package ovsdb

import (
	"context"
	"encoding/json"
	"fmt"
)

// MaxValues returns how many values the server's schema allows in a column that holds a bounded set.
func (c *Client) MaxValues(ctx context.Context, database, table, column string) (int, error) {
	var schema struct {
		Tables map[string]struct {
			Columns map[string]json.RawMessage
		}
	}
	err := c.call(ctx, "get_schema", []any{database}, func(result json.RawMessage) error {
		return json.Unmarshal(result, &schema)
	})
	if err != nil {
		return 0, fmt.Errorf("read the schema of %s: %w", database, err)
	}
	var definition struct {
		Type struct{ Max int }
	}
	if err := json.Unmarshal(schema.Tables[table].Columns[column], &definition); err != nil {
		return 0, fmt.Errorf("read the size of column %s in table %s: %w", column, table, err)
	}
	return definition.Type.Max, nil
}
