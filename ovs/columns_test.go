package ovs

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/plait-net/plait/ovs/ovsdb"
)

// The lab's tests show that a real server sends its differences in this form.
func TestRowsFollowTheirDifferences(t *testing.T) {
	rows := map[ovsdb.UUID]bridgeRow{}
	for _, step := range []struct{ diff, want string }{
		{
			`{"initial": {"name": "br", "fail_mode": "secure", "ports": ["uuid", "a"],
				"external_ids": ["map", [["k", "1"], ["l", "2"]]]}}`,
			"br [secure] [a] map[k:1 l:2]",
		},
		{`{"modify": {"ports": ["set", [["uuid", "b"], ["uuid", "c"]]]}}`, "br [secure] [a b c] map[k:1 l:2]"},
		{`{"modify": {"ports": ["set", [["uuid", "a"], ["uuid", "d"]]]}}`, "br [secure] [b c d] map[k:1 l:2]"},
		{`{"modify": {"external_ids": ["map", [["k", "1"], ["l", "3"], ["m", ""]]]}}`, "br [secure] [b c d] map[l:3 m:]"},
		{`{"modify": {"fail_mode": "standalone"}}`, "br [standalone] [b c d] map[l:3 m:]"},
		{`{"modify": {"fail_mode": ["set", []]}}`, "br [] [b c d] map[l:3 m:]"},
		{`{"delete": null}`, " [] [] map[]"},
	} {
		var diffs ovsdb.Diffs
		if err := json.Unmarshal(fmt.Appendf(nil, `{"Bridge": {"id": %s}}`, step.diff), &diffs); err != nil {
			t.Fatal(err)
		}
		err := ovsdb.ApplyDiffs(diffs, bridgeTable, rows)
		row := rows["id"]
		if got := fmt.Sprint(row.Name, " ", row.FailMode, row.Ports, row.ExternalIDs); got != step.want || err != nil {
			t.Errorf("after %s, the row is %q, want %q: %v", step.diff, got, step.want, err)
		}
	}
}

// A difference names the members that have come or gone, so the same one twice brings back those from before.
func FuzzMembers(f *testing.F) {
	f.Add([]byte(`["set", [["uuid", "b"], ["uuid", "c"]]]`))
	f.Add([]byte(`["uuid", "a"]`))
	f.Fuzz(func(t *testing.T, diff []byte) {
		var changed ovsdb.Set[ovsdb.UUID]
		ports := members[ovsdb.UUID]{"a", "b"}
		if json.Unmarshal(diff, &ports) != nil || json.Unmarshal(diff, &changed) != nil {
			return
		}
		err := json.Unmarshal(diff, &ports)
		slices.Sort(ports)
		noneTwice := len(slices.Compact(slices.Sorted(slices.Values(changed)))) == len(changed)
		if err != nil || noneTwice && fmt.Sprint(ports) != "[a b]" {
			t.Errorf("%s twice leaves %v: %v", diff, ports, err)
		}
	})
}
