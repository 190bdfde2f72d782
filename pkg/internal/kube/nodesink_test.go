package kube

import (
	"slices"
	"strings"
	"testing"

	"github.com/plait-net/plait/pkg/internal/cluster"
)

// names is a view that keeps only the nodes' names, in order.
type names []string

func (v *names) Put(n cluster.Node) {
	*v = slices.Compact(slices.Sorted(slices.Values(append(*v, n.Name))))
}
func (v *names) Delete(name string) {
	*v = slices.DeleteFunc(*v, func(have string) bool { return have == name })
}

func (v *names) Replace(nodes []cluster.Node) {
	*v = nil
	for _, n := range nodes {
		v.Put(n)
	}
}

func TestListThatLacksThisNodeChangesNothingUntilItAppears(t *testing.T) {
	var view names
	var trouble error
	sink := &nodeSink{self: "east", view: &view, own: func(*Self) {}, listed: func() {}}
	sink.setTrouble = func(err error) { trouble = err }
	peer := func(name string) node { return node{Node: cluster.Node{Name: name}} }
	east := node{Node: cluster.Node{Name: "east"}, self: &Self{}}
	expect := func(want string, troubled bool) {
		t.Helper()
		if have := strings.Join(view, " "); have != want || (trouble != nil) != troubled {
			t.Errorf("the view has %q and the trouble is %v; want %q", have, trouble, want)
		}
	}

	sink.Replace([]node{east, peer("west")})
	expect("east west", false)
	sink.Replace([]node{peer("north")})
	sink.Put(peer("south"))
	sink.Put(peer("far"))
	sink.Delete(peer("far"))
	expect("east west", true)
	sink.Put(east)
	expect("east north south", false)
}
