package kube

import (
	"context"
	"encoding/json"
	"fmt"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// patchOperation is a step of a JSON patch.
type patchOperation struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value string `json:"value,omitempty"`
}

// RemoveCondition takes the NetworkUnavailable condition off a Node, if Announce has set it.
// One that another network or a cloud has set stays.
func (c *Client) RemoveCondition(ctx context.Context, name string) error {
	conditions, err := c.conditions(ctx, name)
	if err != nil {
		return fmt.Errorf("read Node %s: %w", name, err)
	}
	for i, condition := range conditions {
		if condition.Type != conditionUnavailable || condition.Reason != reasonUp {
			continue
		}
		// The test fails the patch if the conditions have changed since they were read.
		path := fmt.Sprint("/status/conditions/", i)
		body, err := json.Marshal([]patchOperation{
			{Op: "test", Path: path + "/reason", Value: reasonUp},
			{Op: "remove", Path: path},
		})
		if err == nil {
			err = c.rest.Patch(types.JSONPatchType).AbsPath(nodesPath, name, "status").Body(body).Do(ctx).Error()
		}
		if err != nil {
			return fmt.Errorf("update Node %s: %w", name, err)
		}
	}
	return nil
}

// conditions returns those of a Node, or none if there is no such Node. It lists, since the agent may not get.
func (c *Client) conditions(ctx context.Context, name string) ([]nodeCondition, error) {
	body, err := c.rest.Get().AbsPath(nodesPath).
		Param("fieldSelector", fields.OneTermEqualSelector("metadata.name", name).String()).
		SetHeader("Accept", runtime.ContentTypeJSON).
		DoRaw(ctx)
	if err != nil {
		return nil, err
	}
	var list struct {
		Items []struct {
			Status struct{ Conditions []nodeCondition }
		}
	}
	if err := json.Unmarshal(body, &list); err != nil || len(list.Items) == 0 {
		return nil, err
	}
	return list.Items[0].Status.Conditions, nil
}
