package vswitchd

import (
	"testing"

	"github.com/plait-net/plait/ovs"
)

const banner = "ovs-vswitchd (Open vSwitch) "

func TestFaultEndsWithItsFixInEachSeries(t *testing.T) {
	for number, want := range map[string]bool{
		"2.16.11": true, "2.17.9": true, "2.17.10": false, "3.1.0\nDPDK 22.11.5\n": true, "3.1.5-52.el9": false,
		"3.3.0": true, "3.3.1": false, "3.4.0": false, "4.0.0": false, "next": true, "3.5": true, "": true,
	} {
		if got := partialFlush.Affects(ParseVersion(banner+number), ovs.Userspace); got != want {
			t.Errorf("version %q: affected is %t", number, got)
		}
	}
}

func TestUnknownVersionHasEveryFaultOfItsDatapath(t *testing.T) {
	for _, fault := range []Fault{staleFlows, partialFlush, ICMPv6FlushAborts, SCTPPortsIgnored} {
		if !fault.Affects(Version{}, ovs.Userspace) || fault.Affects(Version{}, ovs.Kernel) {
			t.Errorf("the fault that is fixed in %v is not the userspace datapath's alone", fault.fixedIn)
		}
	}
}

func FuzzParseVersion(f *testing.F) {
	f.Add(banner + "3.1.0\n")
	f.Add(banner + "2.17.9-4.el9")
	f.Fuzz(func(t *testing.T, text string) {
		version := ParseVersion(text)
		if again := ParseVersion(banner + version.String()); again != version {
			t.Errorf("%q gives %v, which reads back as %v", text, version, again)
		}
	})
}
