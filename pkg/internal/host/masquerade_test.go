package host

import "testing"

func TestMasqueradeUsesTheLongestRunOfPortsWithoutATunnel(t *testing.T) {
	for _, c := range []struct {
		tunnels     []uint16
		first, last uint16
	}{
		{[]uint16{4789}, 4790, 65535},
		{[]uint16{8472, 0, 4789, 6081}, 8473, 65535},
		{[]uint16{51872, 4789}, 4790, 51871},
		{[]uint16{60000, 50000}, 1024, 49999},
		{[]uint16{10000, 20000, 50000, 60000}, 20001, 49999},
		{[]uint16{0, 65535}, 1024, 65534},
		{[]uint16{53}, 1024, 65535},
	} {
		if first, last := (Rules{Ports: c.tunnels}).udpSourcePorts(); first != c.first || last != c.last {
			t.Errorf("beside %v the ports are %d to %d, want %d to %d", c.tunnels, first, last, c.first, c.last)
		}
	}
}
