package inspect

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/flows"
)

const hairpinNote = "the pod is its own backend: it sees the gateway's address, and no policy applies"

// rememberedRegister holds the key of the endpoint that a client had last, as in package flows.
const rememberedRegister = "reg7"

// The parts of a ct action that hold an endpoint, and a connection's mark.
var (
	backendAction = regexp.MustCompile(`\bnat\(dst=([^)]+)\)`)
	markAction    = regexp.MustCompile(fmt.Sprintf(`zone=%d,.*set_field:(\w+)->ct_mark`, flows.Zone))
)

// translation returns nil unless the packet has met a Service's frontend.
func (n *node) translation(g *glossary, p Packet, hits []hit) *Translation {
	frontend := slices.IndexFunc(hits, hit.ofService)
	if frontend < 0 {
		return nil
	}
	t := &Translation{Service: g.owners[hits[frontend].cookie], Frontend: p.Destination}
	for _, h := range hits[frontend:] {
		actions := strings.Join(h.actions, ",")
		if groups := backendAction.FindStringSubmatch(actions); groups != nil {
			t.Backend, _ = netip.ParseAddrPort(groups[1])
			// A learned flow alone does not tell, since the endpoint that it names may be gone.
			t.Remembered = strings.Contains(h.match, rememberedRegister+"=")
		}
		if groups := markAction.FindStringSubmatch(actions); groups != nil {
			mark, _ := strconv.ParseUint(groups[1], 0, 32)
			if len(t.Marks) > 0 && !h.tracksAnew() {
				t.Marks = t.Marks[:len(t.Marks)-1] // the same connection is marked again
			}
			t.Marks = append(t.Marks, uint32(mark))
		}
	}
	t.Refused = slices.ContainsFunc(n.subnets(), func(subnet netip.Prefix) bool {
		return t.Backend == netip.AddrPortFrom(flows.Gateway(subnet), flows.RefusingPort)
	})
	return t
}
