package cni

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// sandbox is a pod's network namespace.
type sandbox struct {
	ns netns.NsHandle
	// inside sends netlink requests within the namespace.
	inside *netlink.Handle
}

func openSandbox(path string) (*sandbox, error) {
	ns, err := netns.GetFromPath(path)
	if err != nil {
		return nil, invalidNamespace(path, err)
	}
	inside, err := dialNamespace(ns)
	if err != nil {
		_ = ns.Close()
		return nil, invalidNamespace(path, err)
	}
	return &sandbox{ns: ns, inside: inside}, nil
}

// dialNamespace opens a netlink socket in a namespace, unless that is the host's.
func dialNamespace(ns netns.NsHandle) (*netlink.Handle, error) {
	host, err := netns.Get()
	if err != nil {
		return nil, err
	}
	defer host.Close()
	if host.Equal(ns) {
		return nil, errors.New("it is the host's own")
	}
	return netlink.NewHandleAt(ns, unix.NETLINK_ROUTE)
}

func invalidNamespace(path string, cause error) error {
	return types.NewError(types.ErrInvalidNetNS, fmt.Sprintf("cannot use network namespace %q", path), cause.Error())
}

func (s *sandbox) close() {
	s.inside.Close()
	_ = s.ns.Close()
}

// run calls f on a thread that is inside the namespace.
func (s *sandbox) run(f func() error) error {
	result := make(chan error)
	go func() {
		// The thread stays locked, so it ends with this goroutine, and nothing else runs in the namespace.
		runtime.LockOSThread()
		if err := netns.Set(s.ns); err != nil {
			result <- err
			return
		}
		result <- f()
	}()
	return <-result
}
