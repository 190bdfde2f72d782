package kube

import (
	"context"
	"encoding/json"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	conditionUnavailable = "NetworkUnavailable"
	// reasonUp marks that condition as Plait's.
	reasonUp = "PlaitIsUp"
)

type nodePatch struct {
	Metadata struct {
		// Annotations has nil for one that is to be removed.
		Annotations map[string]*string `json:"annotations"`
	} `json:"metadata"`
	Status struct {
		Conditions []nodeCondition `json:"conditions,omitempty"`
	} `json:"status"`
}

type nodeCondition struct {
	Type       string      `json:"type"`
	Status     string      `json:"status"`
	Reason     string      `json:"reason"`
	Message    string      `json:"message"`
	Heartbeat  metav1.Time `json:"lastHeartbeatTime"`
	Transition metav1.Time `json:"lastTransitionTime"`
}

// Announce sets annotations of a Node, removing those with an empty value, and
// if asked to, marks its network as available. The status subresource takes both.
func (c *Client) Announce(ctx context.Context, name string, annotations map[string]string, available bool) error {
	var patch nodePatch
	patch.Metadata.Annotations = map[string]*string{}
	for key, value := range annotations {
		if value == "" {
			patch.Metadata.Annotations[key] = nil
		} else {
			patch.Metadata.Annotations[key] = &value
		}
	}
	if available {
		now := metav1.Now()
		patch.Status.Conditions = []nodeCondition{{
			Type:       conditionUnavailable,
			Status:     "False",
			Reason:     reasonUp,
			Message:    "Plait serves pods on this node",
			Heartbeat:  now,
			Transition: now,
		}}
	}
	body, err := json.Marshal(patch)
	if err == nil {
		err = c.rest.Patch(types.StrategicMergePatchType).AbsPath(nodesPath, name, "status").Body(body).Do(ctx).Error()
	}
	if err != nil {
		return fmt.Errorf("update Node %s: %w", name, err)
	}
	return nil
}
