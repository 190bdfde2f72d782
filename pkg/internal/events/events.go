// Package events tells an operator what happened: in the log, and in Kubernetes Events on a Node.
package events

import (
	"context"
	"fmt"
	"strings"
	"unicode"

	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/kube"
)

// Log is the way to both. Its methods never block, and may be called concurrently.
type Log struct {
	node string
	log  *zap.Logger
	// recorder is nil without an API server.
	recorder *kube.Recorder
}

// NewLog returns the log of the agent on a node. client is nil without an API server.
func NewLog(node string, log *zap.Logger, client *kube.Client) *Log {
	l := &Log{node: node, log: log}
	if client != nil {
		l.recorder = client.NewRecorder(node)
	}
	return l
}

// Run sends Events until ctx ends.
func (l *Log) Run(ctx context.Context) error {
	if l.recorder != nil {
		l.recorder.Run(ctx, func(err error) { l.log.Warn("cannot record an Event", zap.Error(err)) })
	}
	return nil
}

// Warn tells of a fault on this node.
func (l *Log) Warn(reason, message string) { l.WarnAbout(l.node, reason, message) }

// WarnAbout tells of a fault on any node.
func (l *Log) WarnAbout(node, reason, message string) {
	message = OneLine(message)
	l.log.Warn(message, zap.String("reason", reason))
	l.record(kube.Event{Node: node, Reason: reason, Message: message, Warning: true})
}

// Announce records good news about this node, in an Event alone.
func (l *Log) Announce(reason, message string) {
	l.record(kube.Event{Node: l.node, Reason: reason, Message: message})
}

// Repaired tells of an outside change that was undone.
func (l *Log) Repaired(r keep.Repair) {
	changes := strings.Join(keep.Abridge(r.Changes), "; ")
	if r.Hold == 0 {
		l.Warn("Repaired", fmt.Sprintf("repaired the %s: %s", r.Subject, changes))
		return
	}
	l.Warn("RepairFight", fmt.Sprintf(
		"in a fight with another program that keeps changing the %s; repaired once more, and backing off for %s: %s",
		r.Subject, r.Hold, changes))
}

func (l *Log) record(e kube.Event) {
	if l.recorder != nil {
		l.recorder.Record(e)
	}
}

// OneLine keeps text from outside from forging a log line or steering a terminal.
func OneLine(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, text)
}
