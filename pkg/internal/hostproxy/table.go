// Package hostproxy does kube-proxy's work in the host: it serves Services to the node's own
// processes and to clients from outside the cluster, and answers the health checks of load balancers.
package hostproxy

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
	"github.com/plait-net/plait/pkg/internal/service"
)

// TableName is that of the nftables table, in the inet family.
const TableName = "plait-services"

// mostSticky limits the endpoints of all Services with session affinity. Each has a set of its own, and
// the kernel's time to write the table grows with the square of their number.
const mostSticky = 10_000

// Table keeps the nftables table that translates Services. It is not safe for concurrent use.
type Table struct {
	editor *nft.Editor
	// wanted is what was Set, by name.
	wanted map[string]*service.Served
	// outdated has, for each Service that was Set since the last transaction, what the kernel holds of it. That may be nil.
	outdated map[string]*service.Served
	// rejected says why some of the wanted Services are left out. They are tried again at each rewrite.
	rejected map[string]error
	// sticky counts the endpoints of those that have affinity, and unstuck has those for which there was no room.
	sticky  int
	unstuck map[string]bool
}

// NewTable returns an empty table. It calls changed, which must not block, when another program has touched the kernel's.
func NewTable(conn *nft.Conn, changed func()) *Table {
	t := &Table{editor: conn.Editor(TableName, changed)}
	t.forget()
	return t
}

func (t *Table) forget() {
	t.wanted = map[string]*service.Served{}
	t.outdated = map[string]*service.Served{}
	t.sticky = 0
	t.unstuck = map[string]bool{}
	t.rejected = map[string]error{}
}

// Set records what a Service is now, or with nil that it is gone. It does no I/O.
func (t *Table) Set(name string, served *service.Served) {
	if _, noted := t.outdated[name]; !noted {
		t.outdated[name] = t.admitted(name)
	}
	t.sticky -= countSticky(t.wanted[name])
	delete(t.unstuck, name)
	delete(t.rejected, name)
	if served == nil {
		delete(t.wanted, name)
		return
	}
	if t.sticky+countSticky(served) > mostSticky {
		withoutAffinity := *served
		withoutAffinity.Affinity = 0
		served = &withoutAffinity
		t.unstuck[name] = true
	}
	t.sticky += countSticky(served)
	t.wanted[name] = served
}

// countSticky returns how many sets a Service, which may be nil, needs at most.
func countSticky(served *service.Served) (count int) {
	if served == nil || served.Affinity == 0 {
		return 0
	}
	counted := map[*service.Backends]bool{nil: true}
	for _, frontend := range served.Frontends {
		for _, backends := range []*service.Backends{frontend.Backends, frontend.Outside} {
			if !counted[backends] {
				counted[backends] = true
				count += len(backends.Endpoints)
			}
		}
	}
	return count
}

// admitted returns what the kernel should hold of a Service, or nil.
func (t *Table) admitted(name string) *service.Served {
	if t.rejected[name] != nil {
		return nil
	}
	return t.wanted[name]
}

func countEndpoints(served *service.Served) (count int) {
	for _, frontend := range served.Frontends {
		count += len(frontend.Backends.Endpoints)
		if frontend.Outside != nil {
			count += len(frontend.Outside.Endpoints)
		}
	}
	return count
}

// Keep makes the kernel's table hold all that was Set, in one transaction. It sends only what has changed, unless it does
// not know what the kernel holds: then it writes the table whole, and says so. It warns of each Service that it leaves out.
func (t *Table) Keep(out *keep.Outcome) (rewritten bool, err error) {
	result, err := t.write()
	if err != nil {
		return false, err
	}
	t.outdated = map[string]*service.Served{}
	host.ReportTable(TableName, t.editor.Touched(), result, out)
	t.warn(out)
	return result != nft.Updated, nil
}

func (t *Table) write() (nft.Result, error) {
	if t.editor.Intact() {
		if err := t.editor.Edit(t.addChanges); err == nil {
			return nft.Updated, nil
		}
		// Only a rewrite shows whether a Service is at fault, or a change of which no event has told yet.
	}
	clear(t.rejected)
	for {
		// A Service's number as an owner is its place in this list, counted from 1.
		names := slices.Sorted(maps.Keys(t.wanted))
		result, err := t.editor.Rewrite(func(tx *nft.Transaction) { t.addAll(tx, names) })
		rejection, isRejection := errors.AsType[*nft.Rejection](err)
		if !isRejection || rejection.Owners[0] != nil {
			return result, err
		}
		for owner, reason := range rejection.Owners {
			t.rejected[names[owner-1]] = fmt.Errorf("the kernel rejects it: %w", reason)
		}
	}
}

// addChanges deletes first, since a frontend may have passed from one Service to another.
func (t *Table) addChanges(tx *nft.Transaction) {
	old, next := newParts(), newParts()
	for name, held := range t.outdated {
		if held == nil {
			continue
		}
		old.read(held)
		next.read(t.admitted(name))
		old.deleteBeyond(next, tx)
	}
	for name, held := range t.outdated {
		old.read(held)
		next.read(t.admitted(name))
		next.addBeyond(old, tx)
	}
}

// addAll adds the shared chains first, since the kernel walks all of a map for each new rule that uses it.
func (t *Table) addAll(tx *nft.Transaction, names []string) {
	tx.Grow(t.estimateSize())
	addSharedMaps(tx)
	addCauses(tx)
	addSharedChains(tx)
	none, next := newParts(), newParts()
	for i, name := range names {
		tx.SetOwner(uint32(i + 1))
		next.read(t.admitted(name))
		next.addBeyond(none, tx)
	}
}

// estimateSize returns how many bytes a rewrite takes at most, if no Service has chains.
func (t *Table) estimateSize() int {
	const (
		sharedBytes   = 256 << 10
		frontendBytes = 200
		endpointBytes = 68
	)
	size := sharedBytes
	for name := range t.wanted {
		if served := t.admitted(name); served != nil {
			size += frontendBytes*len(served.Frontends) + endpointBytes*countEndpoints(served)
		}
	}
	return size
}

// warn names the Services that the table does not hold as they are wanted.
func (t *Table) warn(out *keep.Outcome) {
	var warnings []string
	for name, reason := range t.rejected {
		warnings = append(warnings, fmt.Sprintf("Service %s is served to pods alone, since %v", name, reason))
	}
	for name := range t.unstuck {
		warnings = append(warnings, fmt.Sprintf(
			"Service %s has session affinity for pods alone, since the host has that for at most %d endpoints", name, mostSticky))
	}
	slices.Sort(warnings)
	out.Warnings = append(out.Warnings, keep.Abridge(warnings)...)
}

// Remove deletes the table if it exists, and forgets all that was Set.
func (t *Table) Remove(out *keep.Outcome) error {
	t.forget()
	existed, err := t.editor.Remove()
	if existed {
		out.Changed("removed nftables table inet %s", TableName)
	}
	return err
}
