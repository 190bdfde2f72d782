package capture

import (
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// The places of fields in an Ethernet frame.
const (
	offsetEtherType      = 12
	offsetIP             = 14
	offsetIPv4Fragment   = offsetIP + 6
	offsetIPv4Protocol   = offsetIP + 9
	offsetIPv6NextHeader = offsetIP + 6
)

const (
	ipv6HeaderLength   = 40
	fragmentOffsetMask = 0x1fff
)

// portFilter returns a socket filter that does what tcpdump's "port N" does.
// In the kernel, it keeps a pod's other packets from filling the socket's buffer.
func portFilter(port uint16) []bpf.Instruction {
	reject := bpf.RetConstant{Val: 0}
	accept := bpf.RetConstant{Val: ^uint32(0)}

	// This part expects the IP protocol in register A, and the IP header's length in X.
	transport := []bpf.Instruction{
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_TCP, SkipTrue: 3},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_UDP, SkipTrue: 2},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_SCTP, SkipTrue: 1},
		reject,
		bpf.LoadIndirect{Off: offsetIP, Size: 2}, // the source port
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(port), SkipTrue: 3},
		bpf.LoadIndirect{Off: offsetIP + 2, Size: 2}, // the destination port
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(port), SkipTrue: 1},
		reject,
		accept,
	}
	ipv4 := append([]bpf.Instruction{
		// Only the first fragment has ports.
		bpf.LoadAbsolute{Off: offsetIPv4Fragment, Size: 2},
		bpf.JumpIf{Cond: bpf.JumpBitsNotSet, Val: fragmentOffsetMask, SkipTrue: 1},
		reject,
		bpf.LoadMemShift{Off: offsetIP},
		bpf.LoadAbsolute{Off: offsetIPv4Protocol, Size: 1},
	}, transport...)
	ipv6 := append([]bpf.Instruction{
		bpf.LoadConstant{Dst: bpf.RegX, Val: ipv6HeaderLength},
		bpf.LoadAbsolute{Off: offsetIPv6NextHeader, Size: 1},
	}, transport...)

	program := []bpf.Instruction{bpf.LoadAbsolute{Off: offsetEtherType, Size: 2}}
	program = append(program, bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: unix.ETH_P_IP, SkipTrue: uint8(len(ipv4))})
	program = append(program, ipv4...)
	program = append(program, bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: unix.ETH_P_IPV6, SkipTrue: uint8(len(ipv6))})
	program = append(program, ipv6...)
	return append(program, reject)
}
