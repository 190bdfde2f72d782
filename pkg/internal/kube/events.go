package kube

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

const (
	queueLength = 64
	// A reason may have a burst of Events, and then one a minute.
	burstOfEvents  = 10
	longestMessage = 1024
	sendTime       = 10 * time.Second
)

// Event is news about a Node.
type Event struct {
	Node, Reason, Message string
	Warning               bool
}

// Recorder sends Events, at a limited rate for each reason.
type Recorder struct {
	client *Client
	host   string
	queue  chan Event
}

// NewRecorder returns the recorder of the agent on the given node.
func (c *Client) NewRecorder(host string) *Recorder {
	return &Recorder{client: c, host: host, queue: make(chan Event, queueLength)}
}

// Record never blocks. The log has all that the recorder drops.
func (r *Recorder) Record(e Event) {
	select {
	case r.queue <- e:
	default:
	}
}

// Run sends Events until ctx ends, and reports the ones that fail.
func (r *Recorder) Run(ctx context.Context, failed func(error)) {
	limits := map[string]*rate.Limiter{}
	for {
		select {
		case <-ctx.Done():
			return
		case e := <-r.queue:
			if limits[e.Reason] == nil {
				limits[e.Reason] = rate.NewLimiter(rate.Every(time.Minute), burstOfEvents)
			}
			if !limits[e.Reason].Allow() {
				continue
			}
			if err := r.send(ctx, e); err != nil && ctx.Err() == nil {
				failed(err)
			}
		}
	}
}

func (r *Recorder) send(ctx context.Context, e Event) error {
	ctx, cancel := context.WithTimeout(ctx, sendTime)
	defer cancel()
	now := metav1.Now()
	// The name follows from the content, so that what every agent notices in the
	// same minute makes one Event.
	sum := sha256.Sum256(fmt.Append(nil, e, now.Unix()/60))
	kind := "Normal"
	if e.Warning {
		kind = "Warning"
	}
	body, err := json.Marshal(map[string]any{
		"apiVersion": "v1",
		"kind":       "Event",
		"type":       kind,
		"reason":     e.Reason,
		"metadata":   map[string]string{"name": fmt.Sprintf("plait.%x", sum[:10])},
		// kubectl describe finds a Node's Events by its name in place of the uid.
		"involvedObject": map[string]string{"apiVersion": "v1", "kind": "Node", "name": e.Node, "uid": e.Node},
		"message":        strings.ToValidUTF8(e.Message[:min(len(e.Message), longestMessage)], ""),
		"source":         map[string]string{"component": "plait", "host": r.host},
		"firstTimestamp": now,
		"lastTimestamp":  now,
		"count":          1,
	})
	if err != nil {
		return err
	}
	err = r.client.rest.Post().AbsPath("/api/v1/namespaces/default/events").
		SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Do(ctx).Error()
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}
