package ovsdb

import (
	"context"
	"encoding/json"
	"fmt"
)

// Row holds values by column name: atoms, UUIDs, Refs, Sets and Maps.
type Row map[string]any

// Operation is one step of a transaction.
type Operation struct {
	wire operation
}

// clause is a condition or a mutation: a column, an operator and a value.
type clause [3]any

// operation is an Operation as it is sent.
type operation struct {
	Op        string   `json:"op"`
	Table     string   `json:"table"`
	Where     []clause `json:"where,omitempty"`
	Row       Row      `json:"row,omitzero"`
	UUIDName  string   `json:"uuid-name,omitempty"`
	Mutations []clause `json:"mutations,omitempty"`
}

func byID(id UUID) []clause { return []clause{{"_uuid", "==", id}} }

// Insert adds a row. Unless its table is a root, the same transaction must
// refer to it by ref, or the server drops it.
func Insert(table string, ref Ref, row Row) Operation {
	return Operation{wire: operation{Op: "insert", Table: table, UUIDName: string(ref), Row: row}}
}

// Update sets the given columns of a row.
func Update(table string, id UUID, row Row) Operation {
	return Operation{wire: operation{Op: "update", Table: table, Where: byID(id), Row: row}}
}

// Mutator is a way to change a column without replacing it.
type Mutator string

// The mutators.
const (
	Add      Mutator = "insert" // members to a set or map
	Remove   Mutator = "delete" // members from a set, or keys from a map
	Increase Mutator = "+="
)

// Mutate changes one column of a row in place.
func Mutate[V any](table string, id UUID, column string, how Mutator, value V) Operation {
	mutations := []clause{{column, how, value}}
	return Operation{wire: operation{Op: "mutate", Table: table, Where: byID(id), Mutations: mutations}}
}

// Transact runs operations atomically. A monitor on the same client has seen
// their effect by the time it returns.
func (c *Client) Transact(ctx context.Context, database string, operations ...Operation) error {
	params := []any{database}
	for _, op := range operations {
		params = append(params, op.wire)
	}
	return c.call(ctx, "transact", params, func(result json.RawMessage) error {
		return checkResults(operations, result)
	})
}

// checkResults finds the failure that the server reports inside a successful reply.
func checkResults(operations []Operation, result json.RawMessage) error {
	var results []struct{ Error, Details string }
	if err := json.Unmarshal(result, &results); err != nil {
		return fmt.Errorf("read transaction result: %w", err)
	}
	for i, r := range results {
		if r.Error == "" {
			continue
		}
		step := "commit" // a failed commit adds one result of its own
		if i < len(operations) {
			step = operations[i].wire.Op + " in " + operations[i].wire.Table
		}
		return fmt.Errorf("%s: %s: %s", step, r.Error, r.Details)
	}
	if len(results) < len(operations) {
		return fmt.Errorf("%d results for %d operations", len(results), len(operations))
	}
	return nil
}
