package lab

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/mdlayher/genetlink"
)

// Families says which address families pods get.
type Families int

// The choices.
const (
	IPv4 Families = iota
	IPv6
	DualStack
)

// Spec describes a cluster.
type Spec struct {
	// Kubernetes runs an API server. Otherwise the agents follow a nodes file.
	Kubernetes bool
	// ServicesForbidden turns RBAC on, and gives the agents the first release's role, which lacks Services.
	ServicesForbidden bool
	// RecordRequests makes the API server record the agents' requests. It needs ServicesForbidden.
	RecordRequests bool
	Families       Families
	IPv6Underlay   bool
	// ProbePeers leaves the agents' probe on. Otherwise it is off, so that tests can count packets and flows.
	ProbePeers bool
	// Flags go to every agent.
	Flags []string
}

// Member is a node as the cluster lists it. It need not exist.
type Member struct {
	Name    string         `json:"name"`
	Address netip.Addr     `json:"address,omitzero"`
	Subnets []netip.Prefix `json:"subnets"`
	// These are for a nodes file.
	Tunnels   []string `json:"tunnels,omitempty"`
	MAC       string   `json:"mac,omitempty"`
	PublicKey string   `json:"publicKey,omitempty"`
}

// Lab is one cluster. Its nodes hang on a bridge in the underlay, which is their
// default gateway at 192.0.2.1 and 2001:db8::1 and has the API server.
type Lab struct {
	Spec
	// Underlay's Addresses lie beyond the nodes' own network.
	Underlay *Host
	API      *API
	Nodes    []*Node
	// NodesFile is the path that the agents follow without Kubernetes.
	NodesFile string

	t         T
	dir       string
	members   []Member
	directory directory
}

// Router is the underlay's address on the nodes' network.
var Router = netip.MustParseAddr("192.0.2.1")

// HasModule reports whether the kernel has the openvswitch module.
var HasModule = sync.OnceValue(func() bool {
	conn, err := genetlink.Dial(nil)
	if err != nil {
		return false
	}
	defer conn.Close()
	_, err = conn.GetFamily("ovs_datapath")
	return err == nil
})

// KernelDatapath reports whether the lab runs OVS on the kernel's datapath.
func KernelDatapath() bool { return HasModule() && os.Getenv(envDatapath) != "netdev" }

// New returns a cluster without nodes.
func New(t T, spec Spec) *Lab {
	t.Helper()
	if os.Getenv(envDatapath) == "system" && !KernelDatapath() {
		t.Fatalf("%s is system, but the kernel has no openvswitch module", envDatapath)
	}
	dir, err := os.MkdirTemp(scratch(), "")
	Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	l := &Lab{Spec: spec, t: t, dir: dir, NodesFile: filepath.Join(dir, "nodes", "nodes.yaml")}
	l.directory.backends = map[netip.AddrPort]netip.AddrPort{}
	l.Underlay, err = l.newHost("underlay", nil)
	Must(t, err)
	l.Underlay.Addresses = []netip.Addr{netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("2001:db8:ffff::1")}
	l.Underlay.ip(`link add br0 address 02:00:00:00:00:01 type bridge mcast_snooping 0
		address add 192.0.2.1/24 dev br0
		address add 2001:db8::1/64 dev br0 nodad
		address add 198.51.100.1/32 dev lo
		address add 2001:db8:ffff::1/128 dev lo
		link set br0 up`)
	Must(t, os.Mkdir(filepath.Dir(l.NodesFile), 0o755))
	if spec.Kubernetes {
		l.API = startAPI(l)
	}
	l.Underlay.Serve()
	return l
}

// ip runs a batch of ip commands.
func (h *Host) ip(format string, args ...any) {
	h.t.Helper()
	_, err := h.Feed(fmt.Sprintf(format, args...), "ip", "-batch", "-")
	Must(h.t, err)
}

// Start returns a cluster whose agents are ready and know each other.
func Start(t T, spec Spec, names ...string) *Lab {
	t.Helper()
	l := New(t, spec)
	for _, name := range names {
		l.Register(l.AddNode(name).Member)
	}
	for _, n := range l.Nodes {
		n.StartAgent()
	}
	for _, n := range l.Nodes {
		n.WaitReady()
	}
	return l
}

// Dir returns a directory that every node sees.
func (l *Lab) Dir() string { return l.dir }

// Register adds members to the cluster, or changes them.
func (l *Lab) Register(members ...Member) {
	l.t.Helper()
	if l.API != nil {
		l.API.register(members)
		return
	}
	for _, m := range members {
		if i := slices.IndexFunc(l.members, func(old Member) bool { return old.Name == m.Name }); i >= 0 {
			l.members[i] = m
		} else {
			l.members = append(l.members, m)
		}
	}
	l.writeNodesFile()
}

// Unregister removes members from the cluster.
func (l *Lab) Unregister(names ...string) {
	l.t.Helper()
	if l.API != nil {
		for _, name := range names {
			l.API.Delete("/api/v1/nodes/" + name)
		}
		return
	}
	l.members = slices.DeleteFunc(l.members, func(m Member) bool { return slices.Contains(names, m.Name) })
	l.writeNodesFile()
}

// Replace writes the nodes file anew.
func (l *Lab) Replace(members ...Member) {
	l.t.Helper()
	l.members = members
	l.writeNodesFile()
}

func (l *Lab) writeNodesFile() {
	l.t.Helper()
	text, err := json.Marshal(l.members)
	Must(l.t, err)
	Must(l.t, replaceFile(l.NodesFile, string(text)))
}

// Phantom returns the i-th of up to 65,536 members that no machine stands behind.
// Their subnets do not touch, so no two routes merge.
func Phantom(i int) Member {
	return Member{
		Name:    fmt.Sprintf("phantom-%05d", i),
		Address: netip.AddrFrom4([4]byte{172, 16, byte(i >> 8), byte(i)}),
		Subnets: []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(i >> 9), byte(i >> 1), byte(i << 7)}), 26)},
	}
}

// Phantoms returns n of them, starting at the given one.
func Phantoms(first, n int) []Member {
	members := make([]Member, n)
	for i := range members {
		members[i] = Phantom(first + i)
	}
	return members
}
