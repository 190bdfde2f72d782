package kube

import (
	"bufio"
	"io"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
)

// The types in this file fit our own decoders to the interfaces of client-go's reflector.

// nextEvent reads one from a watch.
type nextEvent func() (watch.EventType, runtime.Object, error)

// events decodes a watch.
type events[T any] struct {
	resource resource[T]
	stream   io.Closer
	next     nextEvent
	closed   sync.Once
}

func (e *events[T]) Close() {
	e.closed.Do(e.resource.health.watchClosed)
	_ = e.stream.Close()
}

func (e *events[T]) Decode() (watch.EventType, runtime.Object, error) {
	kind, object, err := e.next()
	e.resource.noteMalformed(err)
	return kind, object, err
}

// protobufEvents returns a function that reads the next event of a watch.
func (r resource[T]) protobufEvents(stream io.Reader) nextEvent {
	const bufferSize = 32 << 10
	reader := bufio.NewReaderSize(stream, bufferSize)
	var frame []byte
	return func() (_ watch.EventType, _ runtime.Object, err error) {
		frame, err = readFrame(reader, frame)
		if err != nil {
			return "", nil, err
		}
		return r.event(frame)
	}
}

func (r resource[T]) event(frame []byte) (watch.EventType, runtime.Object, error) {
	var d decoder
	kind, extension := d.pair(frame)
	envelope, _ := d.pair(extension)
	raw := d.unwrap(envelope)
	if d.err != nil {
		return "", nil, d.err
	}
	if watch.EventType(kind) == watch.Error {
		status := &metav1.Status{}
		return watch.Error, status, status.Unmarshal(raw)
	}
	o, err := r.object(raw)
	return watch.EventType(kind), o, err
}

// object carries a value through the reflector. It is never changed.
type object[T any] struct {
	namespace, name, version string
	// endsList is true for the bookmark that follows the list with which a watch begins.
	endsList bool
	value    T
}

// GetObjectMeta makes what it returns, which would otherwise be the larger part of a list.
func (o *object[T]) GetObjectMeta() metav1.Object {
	meta := &metav1.ObjectMeta{Namespace: o.namespace, Name: o.name, ResourceVersion: o.version}
	if o.endsList {
		meta.Annotations = map[string]string{metav1.InitialEventsAnnotationKey: "true"}
	}
	return meta
}

func (o *object[T]) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (o *object[T]) DeepCopyObject() runtime.Object   { return o }

type list struct {
	metav1.ListMeta
	Items []runtime.Object
}

func (l *list) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (l *list) DeepCopyObject() runtime.Object   { return l }

// store hands the reflector's objects to a sink, and keeps none.
type store[T any] struct {
	sink    Sink[T]
	replace func([]T) error
}

func (s store[T]) Add(o any) error { return s.Update(o) }
func (s store[T]) Resync() error   { return nil }

func (s store[T]) Update(o any) error {
	s.sink.Put(o.(*object[T]).value)
	return nil
}

func (s store[T]) Delete(o any) error {
	s.sink.Delete(o.(*object[T]).value)
	return nil
}

func (s store[T]) Replace(objects []any, _ string) error {
	values := make([]T, len(objects))
	for i, o := range objects {
		values[i] = o.(*object[T]).value
	}
	return s.replace(values)
}
