package flows

import (
	"slices"
	"testing"

	of "github.com/plait-net/plait/ovs/openflow"
)

var peerMAC = of.MAC{2, 0, 0, 0, 1, 0xfe}

var examplePaths = []Path{
	{Peer: Peer{prefix("10.244.3.0/24"), addr("192.0.2.13")}, Wire: WireTunnel + 1, AdmitsEncrypted: true},
	{Peer: Peer{prefix("10.244.4.0/24"), addr("192.0.2.14")}, Wire: WireDirect, MAC: peerMAC, AdmitsDirect: true},
	{Peer: Peer{prefix("10.244.5.0/24"), addr("192.0.2.15")}, MAC: peerMAC, AdmitsDirect: true},
	{Peer: Peer{prefix("fd00:6::/64"), addr("192.0.2.16")}, Wire: WireEncrypted, AdmitsEncrypted: true, RefusesTunnels: true},
	{Peer: Peer{prefix("10.244.7.0/24"), addr("192.0.2.17")}, Wire: WireEncrypted, AdmitsEncrypted: true},
	{Peer: Peer{prefix("fd00:8::/64"), addr("2001:db8::18")}, Wire: WireFlannel, MAC: peerMAC, Source: addr("2001:db8::11")},
}

func flowsOf(paths []Path) (all []of.Flow) {
	for _, path := range paths {
		all = append(all, path.Flows()...)
	}
	return all
}

func TestPathsCanBeReadBackFromTheirFlows(t *testing.T) {
	if read := PathsOf(flowsOf(examplePaths)); !slices.Equal(read, examplePaths) {
		t.Errorf("they read back as\n%v, and were\n%v", read, examplePaths)
	}
}

func TestPlainPathThatHasLostItsGuardDoesNotPassForAnEncryptedOne(t *testing.T) {
	path := Path{Peer: examplePaths[0].Peer}
	if read := PathsOf(path.Flows()[1:]); !slices.Equal(read, []Path{path}) {
		t.Errorf("it reads back as %v", read)
	}
}

func TestSizeLimitCanBeReadBackFromItsFlow(t *testing.T) {
	limit := SizeLimit{Destination: prefix("fd00:2::7/128"), MTU: 1390}
	if read, ok := SizeLimitOf(limit.Flows()[0]); !ok || read != limit {
		t.Errorf("%v reads back as %v", limit, read)
	}
}
