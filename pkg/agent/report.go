package agent

import (
	"fmt"
	"strings"
	"unicode"

	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/kube"
)

func (a *agent) record(e kube.Event) {
	if a.events != nil {
		a.events.Record(e)
	}
}

// warn tells of a fault in the log, and in an Event on the node that it concerns.
func (a *agent) warn(node, reason, message string) {
	message = oneLine(message)
	a.log.Warn(message, zap.String("reason", reason))
	a.record(kube.Event{Node: node, Reason: reason, Message: message, Warning: true})
}

// oneLine keeps text from outside from forging a log line or steering a terminal.
func oneLine(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, text)
}

func (a *agent) reportRepair(r keep.Repair) {
	a.metrics.repairs.WithLabelValues(r.Subject).Inc()
	changes := strings.Join(keep.Abridge(r.Changes), "; ")
	if r.Hold == 0 {
		a.warn(a.flags.NodeName, "Repaired", fmt.Sprintf("repaired the %s: %s", r.Subject, changes))
		return
	}
	a.warn(a.flags.NodeName, "RepairFight", fmt.Sprintf("in a fight with another program that keeps changing the %s; repaired once more, and backing off for %s: %s", r.Subject, r.Hold, changes))
}
