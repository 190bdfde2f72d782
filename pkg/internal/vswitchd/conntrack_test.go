package vswitchd

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const translatedSYN = "tcp,orig=(src=fd00:1::2,dst=fd00:96::a,sport=4000,dport=53)," +
	"reply=(src=fd00:2::2,dst=fd00:1::2,sport=5353,dport=4000),zone=28780,mark=3,protoinfo=(state=SYN_SENT)"

const ping = "icmp,orig=(src=10.0.0.1,dst=10.0.0.2,id=1,type=8,code=0),reply=(src=10.0.0.2,dst=10.0.0.1,id=1,type=0,code=0)"

func TestConnectionIsReadFromTheDump(t *testing.T) {
	entry, ok := parseConnection(translatedSYN)
	if !ok || entry.Answered || entry.Server().String() != "[fd00:2::2]:5353" || entry.Original.Source.Port() != 4000 {
		t.Errorf("it reads as %+v, %t", entry, ok)
	}
}

func TestZoneMarkAndEndOfAConnectionAreRead(t *testing.T) {
	for state, closed := range map[string]bool{"ESTABLISHED": false, "CLOSING": false, "TIME_WAIT": true} {
		entry, _ := parseConnection(strings.Replace(translatedSYN, "SYN_SENT", state, 1))
		if entry.Zone != 28780 || entry.Mark != 3 || entry.Closed != closed || !entry.Answered {
			t.Errorf("in %s it reads as %+v", state, entry)
		}
	}
}

func TestProtocolsWithoutPortsAreRead(t *testing.T) {
	for name, number := range map[string]uint8{"icmp": unix.IPPROTO_ICMP, "47": unix.IPPROTO_GRE} {
		entry, ok := parseConnection(strings.Replace(ping, "icmp", name, 1))
		if !ok || entry.Protocol != number || entry.Server().String() != "10.0.0.2:0" {
			t.Errorf("%s reads as %+v, %t", name, entry, ok)
		}
	}
}

func FuzzConnection(f *testing.F) {
	f.Add(translatedSYN)
	f.Add(ping)
	f.Fuzz(func(t *testing.T, line string) {
		if entry, ok := parseConnection(line); ok && (entry.Protocol == 0 || !entry.Server().IsValid()) {
			t.Errorf("it reads as %+v", entry)
		}
	})
}
