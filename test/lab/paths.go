package lab

import (
	"errors"
	"fmt"
	"slices"

	"github.com/plait-net/plait/pkg/api"
)

// PathsTo returns the agent's path to each of a peer's subnets.
func (n *Node) PathsTo(peer string) ([]api.Path, error) {
	nodes, err := n.Client.Nodes(Context(n.t))
	i := slices.IndexFunc(nodes, func(node api.Node) bool { return node.Name == peer })
	if i < 0 || len(nodes[i].Paths) == 0 {
		return nil, errors.Join(err, fmt.Errorf("%s has no path to %s", n.Name, peer))
	}
	return nodes[i].Paths, nil
}

// WaitPath waits until all paths to a peer go the given way, and wait for what holds change, or for nothing if that is "".
func (n *Node) WaitPath(peer, via, change string) {
	n.t.Helper()
	Eventually(n.t, fmt.Sprintf("%s reaches %s by %s", n.Name, peer, via), func() error {
		Must(n.t, n.Agent.Running())
		paths, err := n.PathsTo(peer)
		for _, path := range paths {
			rightChange := Holds(path.Change, change) == nil && (change == "") == (path.Change == "")
			err = errors.Join(err, Expect(path.Via == via && rightChange, "a path is %+v", path))
		}
		return err
	})
}

// WaitPaths waits until all nodes reach each other by one way, with no change under way.
func (l *Lab) WaitPaths(via string) {
	l.t.Helper()
	for _, n := range l.Nodes {
		for _, peer := range l.Nodes {
			if peer != n {
				n.WaitPath(peer.Name, via, "")
			}
		}
	}
}

// ListOffers copies each agent's MAC and public key into the nodes file, as an operator would.
func (l *Lab) ListOffers() {
	l.t.Helper()
	for _, n := range l.Nodes {
		status := n.Status()
		n.Member.MAC = status.MAC
		n.Member.PublicKey = status.PublicKey
		l.Register(n.Member)
	}
}
