package api

import "math"

// Bandwidth limits what a pod receives and sends, in kilobits a second. 0 is no limit.
type Bandwidth struct {
	IngressKbps uint32 `json:"ingressKbps,omitempty"`
	EgressKbps  uint32 `json:"egressKbps,omitempty"`
}

// NewBandwidth returns the limits nearest to two rates in bits a second. Only 0 becomes no limit.
func NewBandwidth(ingress, egress uint64) Bandwidth {
	return Bandwidth{IngressKbps: kilobits(ingress), EgressKbps: kilobits(egress)}
}

func kilobits(bits uint64) uint32 {
	if bits == 0 {
		return 0
	}
	return uint32(min(max(bits/1000, 1), math.MaxUint32))
}
