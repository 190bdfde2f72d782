package service

import (
	"cmp"
	"reflect"
	"slices"
)

// Services takes the events of Services for a store.
type Services struct{ store *Store }

// Slices takes the events of EndpointSlices for a store.
type Slices struct{ store *Store }

// Services returns the sink for Services.
func (s *Store) Services() Services { return Services{s} }

// Slices returns the sink for EndpointSlices.
func (s *Store) Slices() Slices { return Slices{s} }

// Put records that a Service exists.
func (k Services) Put(service *Service) { k.store.record(func() { k.put(service) }) }

// Delete records that it is gone.
func (k Services) Delete(service *Service) {
	k.store.record(func() { k.store.touch(service.name).service = nil })
}

// Replace records all that exist.
func (k Services) Replace(all []*Service) {
	k.store.record(func() {
		k.store.servicesListed = true
		listed := make(map[string]bool, len(all))
		for _, service := range all {
			listed[service.name] = true
			k.put(service)
		}
		for name, e := range k.store.entries {
			if e.service != nil && !listed[name] {
				k.store.touch(name).service = nil
			}
		}
	})
}

func (k Services) put(service *Service) {
	if e := k.store.entries[service.name]; e == nil || !reflect.DeepEqual(e.service, service) {
		k.store.touch(service.name).service = service
	}
}

// Put records that a slice exists.
func (k Slices) Put(slice *Slice) { k.store.record(func() { k.put(slice) }) }

// Delete records that it is gone.
func (k Slices) Delete(slice *Slice) { k.store.record(func() { k.remove(slice.name) }) }

// Replace records all that exist.
func (k Slices) Replace(all []*Slice) {
	k.store.record(func() {
		k.store.slicesListed = true
		listed := make(map[string]bool, len(all))
		for _, slice := range all {
			listed[slice.name] = true
			k.put(slice)
		}
		for name := range k.store.slices {
			if !listed[name] {
				k.remove(name)
			}
		}
	})
}

func (k Slices) put(slice *Slice) {
	if reflect.DeepEqual(k.store.slices[slice.name], slice) {
		return
	}
	// Its label may name another Service than before.
	k.remove(slice.name)
	k.store.slices[slice.name] = slice
	e := k.store.touch(slice.service)
	at, _ := slices.BinarySearchFunc(e.slices, slice, bySliceName)
	e.slices = slices.Insert(e.slices, at, slice)
}

func (k Slices) remove(name string) {
	old := k.store.slices[name]
	if old == nil {
		return
	}
	delete(k.store.slices, name)
	e := k.store.touch(old.service)
	at, _ := slices.BinarySearchFunc(e.slices, old, bySliceName)
	e.slices = slices.Delete(e.slices, at, at+1)
}

func bySliceName(a, b *Slice) int { return cmp.Compare(a.name, b.name) }
