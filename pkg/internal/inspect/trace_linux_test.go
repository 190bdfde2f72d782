package inspect

import (
	"reflect"
	"strings"
	"testing"
)

// Two passes through Plait's bridge, and one through that of the underlay.
const traced = `Flow: tcp,in_port=3

bridge("plait0")
----------------
30. ip, priority 100, cookie 0x7001000000000000
    ct(table=35,zone=28780)
    drop
     -> A clone of the packet is forked to recirculate.

bridge("plait0")
----------------
    thaw
        Resuming from table 35
80. priority 0
    output:NXM_NX_REG2[0..15]
     -> output port is 2

    bridge("uplink")
    ----------------
 0. No match.
    drop
`

func TestTraceIsReadByPassAndBridge(t *testing.T) {
	want := []hit{
		{table: 30, cookie: 0x7001 << 48, match: "ip", actions: []string{"ct(table=35,zone=28780)"}},
		{table: 80, actions: []string{"output:2"}},
	}
	if got := parseTrace(traced); !reflect.DeepEqual(got, want) {
		t.Errorf("read %+v", got)
	}
}

func FuzzParseTrace(f *testing.F) {
	f.Add(traced)
	f.Fuzz(func(t *testing.T, text string) {
		hits := parseTrace(text)
		if len(hits) > strings.Count(text, "\n") {
			t.Fatalf("read more hits than lines: %+v", hits)
		}
		if len(hits) > 0 && !strings.Contains(text, `bridge("plait0")`) {
			t.Fatalf("read hits outside Plait's bridge: %+v", hits)
		}
	})
}
