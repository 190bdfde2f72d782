package openflow

// maxFlow is how many bytes of match and instructions fit into a bundled flow mod.
const maxFlow = maxMessage - bundleHeaderLen - flowModLen - matchOverhead

const (
	bundleHeaderLen = 24
	flowModLen      = 48
	// matchOverhead is a match's header, and the most padding that it can need.
	matchOverhead = 4 + 7
)

func appendBundleHeader(b []byte, xid, subtype, bundle uint32, control uint16) []byte {
	const atomic, ordered = 1, 2
	b = appendVendorHeader(b, xid, vendorONF, subtype)
	b = be.AppendUint32(b, bundle)
	b = be.AppendUint16(b, control)
	return be.AppendUint16(b, atomic|ordered)
}

func appendBundleControl(b []byte, xid, bundle uint32, control uint16) []byte {
	start := len(b)
	b = appendBundleHeader(b, xid, onfBundleControl, bundle, control)
	return seal(b, start)
}

func appendBundleAdd(b []byte, xid, bundle uint32, f Flow, cmd command) []byte {
	start := len(b)
	b = appendBundleHeader(b, xid, onfBundleAdd, bundle, 0)
	b = appendFlowMod(b, xid, f, cmd)
	return seal(b, start)
}

// appendFlowMod writes an ofp_flow_mod.
func appendFlowMod(b []byte, xid uint32, f Flow, cmd command) []byte {
	start := len(b)
	b = appendHeader(b, typeFlowMod, xid)
	b = be.AppendUint64(b, uint64(f.Cookie))
	b = be.AppendUint64(b, 0) // cookie mask
	b = append(b, byte(f.Table), byte(cmd))
	b = be.AppendUint16(b, f.IdleTimeout)
	b = be.AppendUint16(b, f.HardTimeout)
	b = be.AppendUint16(b, f.Priority)
	b = be.AppendUint32(b, noBuffer)
	b = be.AppendUint32(b, anyPort)
	b = be.AppendUint32(b, anyGroup)
	b = be.AppendUint32(b, 0) // flags and padding
	b = f.Match.append(b)
	if cmd == commandAdd {
		b = append(b, f.Instructions.wire...)
	}
	return seal(b, start)
}

// AppendBinary appends the message that adds the flow, which "ovs-ofctl ofp-parse" can put into words.
func (f Flow) AppendBinary(b []byte) ([]byte, error) { return appendFlowMod(b, 0, f, commandAdd), nil }
