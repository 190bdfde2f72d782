package policy

import "maps"

// Sink receives the objects of one kind.
type Sink[T any] interface {
	Put(T)
	Delete(T)
	Replace([]T)
}

// collection is the objects of one kind. It is a sink for their watch.
type collection[T any] struct {
	store *Store
	key   func(T) string
	equal func(a, b T) bool
	// swap is told of each change. An object that does not exist is zero.
	swap func(old, next T)

	// objects is nil until the first list.
	objects map[string]T
	// closed is true once the store has let go of it. Its watch may still be ending.
	closed bool
}

func (c *collection[T]) record(event func() (changed bool)) {
	c.store.record(func() bool { return !c.closed && event() })
}

func (c *collection[T]) Put(next T) { c.record(func() bool { return c.put(next) }) }

func (c *collection[T]) Delete(old T) { c.record(func() bool { return c.remove(c.key(old)) }) }

func (c *collection[T]) Replace(all []T) {
	c.record(func() bool {
		gone := maps.Clone(c.objects)
		if c.objects == nil {
			c.objects = make(map[string]T, len(all))
			c.store.rulesStale = true
			c.store.membersStale = true
		}
		for _, next := range all {
			delete(gone, c.key(next))
			c.put(next)
		}
		for key := range gone {
			c.remove(key)
		}
		return true
	})
}

func (c *collection[T]) put(next T) (changed bool) {
	old, exists := c.objects[c.key(next)]
	if exists && c.equal(old, next) {
		return false
	}
	c.objects[c.key(next)] = next
	c.swap(old, next)
	return true
}

func (c *collection[T]) remove(key string) (changed bool) {
	old, exists := c.objects[key]
	if !exists {
		return false
	}
	delete(c.objects, key)
	var none T
	c.swap(old, none)
	return true
}
