package kube

import (
	"fmt"
	"maps"
	"slices"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/nearest"
)

// nodeView is where Nodes go, as a *cluster.View is.
type nodeView interface {
	Put(cluster.Node)
	Delete(name string)
	Replace([]cluster.Node)
}

// nodeSink passes Nodes on to a view. A list that lacks this node changes nothing there:
// it is another cluster's, or that of a server which has lost its data.
type nodeSink struct {
	self string
	view nodeView
	// own takes each version of this node's Node, before the view does.
	own func(*Self)
	// listed is called when a whole list has arrived, before the view gets it.
	listed     func()
	setTrouble func(error)

	// withheld has such a list, kept up to date until this node appears in it. Otherwise it is nil.
	withheld map[string]node
}

func (s *nodeSink) Delete(n node) {
	if s.withheld != nil {
		delete(s.withheld, n.Name)
		return
	}
	s.view.Delete(n.Name)
}

func (s *nodeSink) Put(n node) {
	if s.withheld != nil {
		s.withheld[n.Name] = n
		if n.self != nil {
			s.Replace(slices.Collect(maps.Values(s.withheld)))
		}
		return
	}
	if n.self != nil {
		s.own(n.self)
	}
	if n.otherOS {
		s.view.Delete(n.Name)
	} else {
		s.view.Put(n.Node)
	}
}

func (s *nodeSink) Replace(nodes []node) {
	i := slices.IndexFunc(nodes, func(n node) bool { return n.self != nil })
	if i < 0 {
		s.withhold(nodes)
		return
	}
	s.withheld = nil
	s.setTrouble(nil)
	s.own(nodes[i].self)
	all := make([]cluster.Node, 0, len(nodes))
	for _, n := range nodes {
		if !n.otherOS {
			all = append(all, n.Node)
		}
	}
	s.listed()
	s.view.Replace(all)
}

func (s *nodeSink) withhold(nodes []node) {
	const suggestions = 3
	s.withheld = make(map[string]node, len(nodes))
	for _, n := range nodes {
		s.withheld[n.Name] = n
	}
	if len(nodes) == 0 {
		s.setTrouble(fmt.Errorf("no node is named %q: the cluster had none when it was listed", s.self))
		return
	}
	closest := nearest.Names(s.self, slices.Collect(maps.Keys(s.withheld)), suggestions)
	s.setTrouble(fmt.Errorf("no node is named %q; the closest names are %s", s.self, closest))
}
