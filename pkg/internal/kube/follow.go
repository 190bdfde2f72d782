package kube

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"strconv"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// Sink receives the objects of one kind, in the order of their events.
type Sink[T any] interface {
	Put(T)
	Delete(T)
	// Replace has all that exist. It is the first call, and follows each gap in the watch.
	Replace([]T)
}

// resource is a collection of objects, and the way to read one.
type resource[T any] struct {
	client     *Client
	kind, path string
	selector   string
	decode     func(*decoder, []byte) T
	// progress is set if someone needs to know that the sink is up to date.
	progress *progress
}

// follow feeds sink until ctx ends. client-go's reflector does the retries and relists.
func (r resource[T]) follow(ctx context.Context, sink Sink[T]) {
	defer r.client.setTrouble(r.path+r.selector, nil)
	backoff := wait.Backoff{Duration: 400 * time.Millisecond, Factor: 2, Jitter: 1, Steps: 10, Cap: 10 * time.Second}
	source := &cache.ListWatch{ListWithContextFunc: r.list, WatchFuncWithContext: r.watch}
	options := cache.ReflectorOptions{Name: r.path, TypeDescription: r.path, Backoff: &backoff}
	cache.NewReflectorWithOptions(source, &object[T]{}, store[T]{sink, r.progress}, options).RunWithContext(ctx)
}

func (r resource[T]) open(ctx context.Context, o metav1.ListOptions, watching bool) (io.ReadCloser, error) {
	request := r.client.rest.Get().AbsPath(r.path)
	param := func(name, value string, given bool) {
		if given {
			request.Param(name, value)
		}
	}
	param("watch", "true", watching)
	param("fieldSelector", r.selector, r.selector != "")
	param("resourceVersion", o.ResourceVersion, o.ResourceVersion != "")
	param("resourceVersionMatch", string(o.ResourceVersionMatch), o.ResourceVersionMatch != "")
	param("allowWatchBookmarks", "true", o.AllowWatchBookmarks)
	param("sendInitialEvents", "true", o.SendInitialEvents != nil && *o.SendInitialEvents)
	param("limit", strconv.FormatInt(o.Limit, 10), o.Limit > 0)
	param("continue", o.Continue, o.Continue != "")
	if o.TimeoutSeconds != nil {
		request.Param("timeoutSeconds", strconv.FormatInt(*o.TimeoutSeconds, 10))
	}
	stream, err := request.Stream(ctx)
	if refused := apierrors.IsInvalid(err) && o.SendInitialEvents != nil; !refused && ctx.Err() == nil {
		r.client.setTrouble(r.path+r.selector, r.explain(err))
	}
	return stream, err
}

// explain leaves out the URL, which differs with every attempt.
func (r resource[T]) explain(err error) error {
	if wrapper := new(url.Error); errors.As(err, &wrapper) {
		err = wrapper.Err
	}
	if network := new(net.OpError); errors.As(err, &network) {
		err = fmt.Errorf("%s: %w", network.Addr, network.Err)
	}
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot read %s from the API server: %w", r.kind, err)
}

func (r resource[T]) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	stream, err := r.open(ctx, options, false)
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	result := &list{}
	return result, readList(stream, func(number protowire.Number, b []byte) error {
		if number == 1 {
			return result.Unmarshal(b)
		}
		item, err := r.object(b)
		result.Items = append(result.Items, item)
		return err
	})
}

func (r resource[T]) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	withList := options.SendInitialEvents != nil && *options.SendInitialEvents
	if !withList && r.progress.needsList() {
		return nil, apierrors.NewResourceExpired("the watch was closed for too long")
	}
	stream, err := r.open(ctx, options, true)
	if err != nil {
		return nil, err
	}
	r.progress.watchOpened(withList)
	events := &events[T]{resource: r, stream: stream, reader: bufio.NewReaderSize(stream, 32<<10)}
	return watch.NewStreamWatcher(events, apierrors.NewClientErrorReporter(500, "GET", "ClientWatchDecoding")), nil
}

func (r resource[T]) object(b []byte) (*object[T], error) {
	var d decoder
	o := &object[T]{value: r.decode(&d, b)}
	meta, _ := d.pair(b)
	for number, value := range d.fields(meta) {
		switch number {
		case 1:
			o.Name = string(value)
		case 3:
			o.Namespace = string(value)
		case 6:
			o.ResourceVersion = string(value)
		case 12:
			if key, value := d.pair(value); string(key) == metav1.InitialEventsAnnotationKey {
				o.Annotations = map[string]string{metav1.InitialEventsAnnotationKey: string(value)}
			}
		}
	}
	return o, d.err
}

// events decodes a watch.
type events[T any] struct {
	resource resource[T]
	stream   io.Closer
	reader   io.Reader
	buffer   []byte
	closed   sync.Once
}

func (e *events[T]) Close() {
	e.closed.Do(e.resource.progress.watchClosed)
	_ = e.stream.Close()
}

func (e *events[T]) Decode() (_ watch.EventType, _ runtime.Object, err error) {
	if e.buffer, err = readFrame(e.reader, e.buffer); err != nil {
		return "", nil, err
	}
	var d decoder
	kind, extension := d.pair(e.buffer)
	envelope, _ := d.pair(extension)
	raw := d.unwrap(envelope)
	switch {
	case d.err != nil:
		return "", nil, d.err
	case watch.EventType(kind) == watch.Error:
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
	sink     Sink[T]
	progress *progress
}

func (s store[T]) Add(o any) error    { return s.Update(o) }
func (s store[T]) Update(o any) error { s.sink.Put(o.(*object[T]).value); return nil }
func (s store[T]) Delete(o any) error { s.sink.Delete(o.(*object[T]).value); return nil }
func (s store[T]) Resync() error      { return nil }

func (s store[T]) Replace(objects []any, _ string) error {
	values := make([]T, len(objects))
	for i, o := range objects {
		values[i] = o.(*object[T]).value
	}
	s.sink.Replace(values)
	s.progress.listArrived()
	return nil
}
