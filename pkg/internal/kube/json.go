package kube

import (
	"encoding/json"
	"errors"
	"io"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
)

// The API server has no protobuf for custom resources. This file reads their lists and watches.

var errMalformedJSON = errors.New("malformed JSON from the API server")

// jsonObject is the part of a custom resource that is read.
type jsonObject struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
	Spec     json.RawMessage   `json:"spec"`
}

// blameJSON tells a fault in the text from a stream that has merely ended.
func blameJSON(err error) error {
	var syntax *json.SyntaxError
	var mistyped *json.UnmarshalTypeError
	if errors.As(err, &syntax) || errors.As(err, &mistyped) {
		return errMalformedJSON
	}
	return err
}

func (r resource[T]) readJSONList(stream io.Reader) (*list, error) {
	var written struct {
		Kind     string          `json:"kind"`
		Metadata metav1.ListMeta `json:"metadata"`
		Items    []jsonObject    `json:"items"`
	}
	if err := json.NewDecoder(stream).Decode(&written); err != nil {
		return nil, blameJSON(unexpected(err))
	}
	if !strings.HasSuffix(written.Kind, "List") {
		return nil, errMalformedJSON // it must not pass for an empty one
	}
	result := &list{ListMeta: written.Metadata}
	for _, item := range written.Items {
		result.Items = append(result.Items, r.fromJSON(item))
	}
	return result, nil
}

func (r resource[T]) fromJSON(written jsonObject) *object[T] {
	meta := written.Metadata
	return &object[T]{
		namespace: meta.Namespace,
		name:      meta.Name,
		version:   meta.ResourceVersion,
		endsList:  meta.Annotations[metav1.InitialEventsAnnotationKey] == "true",
		value:     r.decodeJSON(written),
	}
}

// jsonEvents returns a function that reads the next event of a watch.
func (r resource[T]) jsonEvents(stream io.Reader) nextEvent {
	decoder := json.NewDecoder(stream)
	return func() (watch.EventType, runtime.Object, error) {
		var event struct {
			Type   watch.EventType `json:"type"`
			Object json.RawMessage `json:"object"`
		}
		if err := decoder.Decode(&event); err != nil {
			return "", nil, blameJSON(err)
		}
		if event.Type == watch.Error {
			status := &metav1.Status{}
			return watch.Error, status, blameJSON(json.Unmarshal(event.Object, status))
		}
		var written jsonObject
		if err := json.Unmarshal(event.Object, &written); err != nil {
			return "", nil, errMalformedJSON
		}
		return event.Type, r.fromJSON(written), nil
	}
}
