package kube

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/resourceversion"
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
	client *Client
	// node is the name of the agent's own.
	node       string
	kind, path string
	// selector is about fields, and labels about labels. Both may be empty.
	selector, labels string
	// A custom resource has decodeJSON, and any other decode.
	decode     func(*decoder, []byte) T
	decodeJSON func(jsonObject) T
	health     *health
	// mustBeCurrent reports whether someone needs to know that the sink is up to date. It may be nil.
	mustBeCurrent func() bool
	// vouch may refuse a list before the sink gets it. It may be nil.
	vouch func(context.Context, *health) error
	// whileForbidden may be nil. Otherwise it is called after each such refusal, and the request is repeated unless it fails.
	whileForbidden func(context.Context) error
}

func always() bool { return true }

// follow feeds sink until ctx ends. client-go's reflector does the retries and relists.
func (r resource[T]) follow(ctx context.Context, sink Sink[T]) {
	backoff := wait.Backoff{Duration: 400 * time.Millisecond, Factor: 2, Jitter: 1, Steps: 10, Cap: 10 * time.Second}
	var latest watch.Interface
	openWatch := func(ctx context.Context, options metav1.ListOptions) (_ watch.Interface, err error) {
		latest, err = r.watch(ctx, options)
		return latest, err
	}
	source := &cache.ListWatch{ListWithContextFunc: r.list, WatchFuncWithContext: openWatch}
	options := cache.ReflectorOptions{Name: r.path, TypeDescription: r.path, Backoff: &backoff}
	replace := func(all []T) error {
		if r.vouch != nil {
			if err := r.vouch(ctx, r.health); err != nil {
				// The reflector would leave open the watch that began with this list.
				if latest != nil {
					latest.Stop()
				}
				return err
			}
		}
		r.health.setContentErr(nil)
		sink.Replace(all)
		r.health.listArrived()
		return nil
	}
	cache.NewReflectorWithOptions(source, &object[T]{}, store[T]{sink, replace}, options).RunWithContext(ctx)
}

func wantsList(o metav1.ListOptions) bool { return o.SendInitialEvents != nil && *o.SendInitialEvents }

func (r resource[T]) open(ctx context.Context, o metav1.ListOptions) (io.ReadCloser, error) {
	// The reflector must see each refusal at once. A server whose etcd has gone back in time
	// asks for a retry of what can never succeed, and the reflector knows to start afresh.
	request := r.client.rest.Get().AbsPath(r.path).MaxRetries(0)
	param := func(name, value string, given bool) {
		if given {
			request.Param(name, value)
		}
	}
	param("watch", "true", o.Watch)
	param("fieldSelector", r.selector, r.selector != "")
	param("labelSelector", r.labels, r.labels != "")
	param("resourceVersion", o.ResourceVersion, o.ResourceVersion != "")
	param("resourceVersionMatch", string(o.ResourceVersionMatch), o.ResourceVersionMatch != "")
	param("allowWatchBookmarks", "true", o.AllowWatchBookmarks)
	param("sendInitialEvents", "true", wantsList(o))
	param("limit", strconv.FormatInt(o.Limit, 10), o.Limit > 0)
	param("continue", o.Continue, o.Continue != "")
	if o.TimeoutSeconds != nil {
		request.Param("timeoutSeconds", strconv.FormatInt(*o.TimeoutSeconds, 10))
	}
	stream, err := request.Stream(ctx)
	for r.whileForbidden != nil && apierrors.IsForbidden(err) {
		if err = r.whileForbidden(ctx); err != nil {
			break
		}
		stream, err = request.Stream(ctx)
	}
	// A server that cannot begin a watch with a list is asked for a plain list next.
	lacksWatchList := apierrors.IsInvalid(err) && wantsList(o)
	if !lacksWatchList && ctx.Err() == nil {
		r.health.setRequestErr(r.explain(err))
	}
	return stream, err
}

// explain leaves out the URL, which differs with every attempt.
func (r resource[T]) explain(err error) error {
	if err == nil {
		return nil
	}
	if wrapper := new(url.Error); errors.As(err, &wrapper) {
		err = wrapper.Err
	}
	if network := new(net.OpError); errors.As(err, &network) {
		err = fmt.Errorf("%s: %w", network.Addr, network.Err)
	}
	return fmt.Errorf("cannot read %s from the API server: %w", r.kind, err)
}

// noteMalformed keeps an error in decoding from passing for a connection that has merely ended.
func (r resource[T]) noteMalformed(err error) {
	for _, malformed := range []error{errMalformed, errMalformedJSON} {
		if errors.Is(err, malformed) {
			r.health.setContentErr(r.explain(malformed))
		}
	}
}

func (r resource[T]) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	stream, err := r.open(ctx, options)
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	read := r.readProtobufList
	if r.decodeJSON != nil {
		read = r.readJSONList
	}
	result, err := read(stream)
	r.noteMalformed(err)
	if err != nil {
		return nil, err
	}
	return result, nil
}

func (r resource[T]) readProtobufList(stream io.Reader) (*list, error) {
	result := &list{}
	err := readList(stream, func(number protowire.Number, b []byte) error {
		if number == listMetadata {
			return result.Unmarshal(b)
		}
		item, err := r.object(b)
		result.Items = append(result.Items, item)
		return err
	})
	return result, err
}

func (r resource[T]) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.Watch = true
	stream, err := r.open(ctx, options)
	if err != nil {
		return nil, err
	}
	// The request itself may have taken long, so the gap is judged after it.
	if !wantsList(options) && r.health.hadGap() {
		if err := r.checkResume(ctx, options.ResourceVersion); err != nil {
			_ = stream.Close()
			return nil, err
		}
	}
	r.health.watchOpened(wantsList(options))
	read := r.protobufEvents
	if r.decodeJSON != nil {
		read = r.jsonEvents
	}
	events := &events[T]{resource: r, stream: stream, next: read(stream)}
	reporter := apierrors.NewClientErrorReporter(http.StatusInternalServerError, http.MethodGet, "ClientWatchDecoding")
	return watch.NewStreamWatcher(events, reporter), nil
}

// checkResume returns an error unless a watch may go on after a gap. If etcd has lost data
// meanwhile, the watch's version lies in the future, and it would hear nothing without any error.
// A sink that must be current gets a new list, or else time for the watch to catch up.
func (r resource[T]) checkResume(ctx context.Context, version string) error {
	mustBeCurrent := r.mustBeCurrent != nil && r.mustBeCurrent()
	// Straight after a list, another would not help: a slow server opens the next watch just as late.
	if mustBeCurrent && !r.health.followsList() {
		return apierrors.NewResourceExpired("the watch has had a gap")
	}
	fresh, err := r.client.listNode(ctx, r.node, r.health)
	if err != nil {
		return err
	}
	if order, err := resourceversion.CompareResourceVersion(version, fresh.ResourceVersion); err == nil && order > 0 {
		return apierrors.NewResourceExpired("the API server has gone back in time")
	}
	if mustBeCurrent {
		r.health.beginReplay()
	}
	return nil
}

// object decodes a value, and the part of its metadata that the reflector needs.
func (r resource[T]) object(b []byte) (*object[T], error) {
	var d decoder
	o := &object[T]{value: r.decode(&d, b)}
	meta, _ := d.pair(b)
	for number, value := range d.fields(meta) {
		switch number {
		case metaName:
			o.name = string(value)
		case metaNamespace:
			o.namespace = shared(value)
		case metaResourceVersion:
			o.version = string(value)
		case metaAnnotations:
			if key, value := d.pair(value); string(key) == metav1.InitialEventsAnnotationKey {
				o.endsList = string(value) == "true"
			}
		}
	}
	return o, d.err
}
