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

// The lookup of a resubmit is indented, since further actions follow it. A ct action is followed by its parts.
const tracedService = `bridge("plait0")
----------------
36. tcp, priority 100, cookie 0x7007000000000001
    resubmit(,37)
    37. ip, priority 100, cookie 0x7008000000000001
            load:0x5->NXM_NX_REG7[]
    goto_table:39
39. ip,reg7=0x5, priority 150, cookie 0x7007000000000001
    ct(commit,table=40,zone=28780,nat(dst=10.244.2.2:8080),exec(set_field:0x3->ct_mark))
    nat(dst=10.244.2.2:8080)
    set_field:0x3->ct_mark
     -> A clone of the packet is forked to recirculate.
`

func TestTraceGivesEachActionToItsOwnFlowOnce(t *testing.T) {
	const translate = "ct(commit,table=40,zone=28780,nat(dst=10.244.2.2:8080),exec(set_field:0x3->ct_mark))"
	want := []hit{
		{table: 36, cookie: 0x7007<<48 | 1, match: "tcp", actions: []string{"resubmit(,37)", "goto_table:39"}},
		{table: 37, cookie: 0x7008<<48 | 1, match: "ip", actions: []string{"load:0x5->NXM_NX_REG7[]"}},
		{table: 39, cookie: 0x7007<<48 | 1, match: "ip,reg7=0x5", actions: []string{translate}},
	}
	if got := parseTrace(tracedService); !reflect.DeepEqual(got, want) {
		t.Errorf("read %+v", got)
	}
}

func FuzzParseTrace(f *testing.F) {
	f.Add(traced)
	f.Add(tracedService)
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
