package vswitchd

import "testing"

const translatedSYN = "tcp,orig=(src=fd00:1::2,dst=fd00:96::a,sport=4000,dport=53)," +
	"reply=(src=fd00:2::2,dst=fd00:1::2,sport=5353,dport=4000),zone=28780,mark=3,protoinfo=(state=SYN_SENT)\n"

func TestConnectionIsReadFromTheDump(t *testing.T) {
	entry, ok := parseConnection(translatedSYN)
	if !ok || entry.Answered || entry.Server().String() != "[fd00:2::2]:5353" || entry.Original.Source.Port() != 4000 {
		t.Errorf("it reads as %+v, %t", entry, ok)
	}
}

func FuzzConnection(f *testing.F) {
	f.Add(translatedSYN)
	f.Add("icmp,orig=(src=10.0.0.1,dst=10.0.0.2,id=1,type=8,code=0),reply=(src=10.0.0.2,dst=10.0.0.1,id=1,type=0,code=0)")
	f.Fuzz(func(t *testing.T, line string) {
		if entry, ok := parseConnection(line); ok && (entry.Protocol == 0 || !entry.Server().IsValid()) {
			t.Errorf("it reads as %+v", entry)
		}
	})
}
