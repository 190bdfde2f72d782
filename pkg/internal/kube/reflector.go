package kube

import (
	"io"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
)

// The types in this file fit our own decoders to the interfaces of client-go's reflector.

// events decodes a watch.
type events[T any] struct {
	resource resource[T]
	stream   io.Closer
	reader   io.Reader
	buffer   []byte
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

func (e *events[T]) next() (_ watch.EventType, _ runtime.Object, err error) {
	e.buffer, err = readFrame(e.reader, e.buffer)
	if err != nil {
		return "", nil, err
	}
	var d decoder
	kind, extension := d.pair(e.buffer)
	envelope, _ := d.pair(extension)
	raw := d.unwrap(envelope)
	if d.err != nil {
		return "", nil, d.err
	}
	if watch.EventType(kind) == watch.Error {
		status := &metav1.Status{}
		return watch.Error, status, status.Unmarshal(raw)
	}
	o, err := e.resource.object(raw)
	return watch.EventType(kind), o, err
}

// object carries a value through the reflector. It is never changed.
type object[T any] struct {
	metav1.ObjectMeta
	value T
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
