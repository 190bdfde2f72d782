package lab

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"

	"github.com/plait-net/plait/pkg/api"
)

// The default paths, inside a node.
const (
	ConfFile = "/etc/cni/net.d/10-plait.conflist"
	BinDir   = "/opt/cni/bin"
	LeaseDir = "/var/lib/cni/networks/plait"
)

// ErrNoConf means that the node has no CNI configuration, so a runtime would wait.
var ErrNoConf = errors.New("no CNI configuration")

// Pod is a sandbox, and the container runtime's record of it.
type Pod struct {
	*Host
	api.Attachment
	Node *Node
	// Runtime is what libcni passes to the plugins.
	Runtime libcni.RuntimeConf
	// Conf, if set, takes the place of the node's configuration file.
	Conf   string
	Result types.Result
}

// Sandbox returns a pod without a network. Its name is name or namespace/name.
func (n *Node) Sandbox(name string) *Pod {
	n.t.Helper()
	namespace := "default"
	if before, after, ok := strings.Cut(name, "/"); ok {
		namespace, name = before, after
	}
	host, err := n.lab.newHost(name, nil)
	Must(n.t, err)
	p := &Pod{Host: host, Node: n, Attachment: api.Attachment{ContainerID: strings.ToLower(rand.Text()), IfName: "eth0"}}
	p.Runtime = libcni.RuntimeConf{
		ContainerID: p.ContainerID, IfName: p.IfName, NetNS: host.Path(),
		Args: [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", namespace}, {"K8S_POD_NAME", name}},
	}
	return p
}

// Interface returns another attachment of the same sandbox, as Multus makes one. It has yet to be added.
func (p *Pod) Interface(name string) *Pod {
	other := *p
	other.Host = &Host{Name: p.Name, t: p.t, net: p.net, directory: p.directory}
	p.t.Cleanup(other.Destroy)
	other.IfName = name
	other.Runtime.IfName = name
	return &other
}

// Limit passes bandwidth limits in bits a second to the plugins, with the keys and bursts that containerd uses.
func (p *Pod) Limit(ingress, egress uint64) {
	limits := map[string]uint64{}
	if ingress > 0 {
		limits["IngressRate"] = ingress
		limits["IngressBurst"] = math.MaxUint32
	}
	if egress > 0 {
		limits["EgressRate"] = egress
		limits["EgressBurst"] = math.MaxUint32
	}
	p.Runtime.CapabilityArgs = map[string]any{"bandwidth": limits}
}

// Pod returns a pod that is attached, and answers on EchoPort.
func (n *Node) Pod(name string) *Pod {
	n.t.Helper()
	p := n.Sandbox(name)
	Must(n.t, p.Add())
	p.Serve()
	return p
}

// CNI calls f as a container runtime on the node would: with the given
// configuration, or else the first in the node's directory.
func (n *Node) CNI(conf string, f func(context.Context, *libcni.CNIConfig, *libcni.NetworkConfigList) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*Patience())
	defer cancel()
	return n.Do(func() error {
		text := []byte(conf)
		if conf == "" {
			files, err := libcni.ConfFiles(filepath.Dir(ConfFile), []string{".conflist"})
			if len(files) == 0 {
				return errors.Join(ErrNoConf, err)
			}
			if text, err = os.ReadFile(files[0]); err != nil {
				return err
			}
		}
		list, err := libcni.NetworkConfFromBytes(text)
		if err != nil {
			return err
		}
		return f(ctx, libcni.NewCNIConfig([]string{BinDir}, nil), list)
	})
}

// Add runs ADD.
func (p *Pod) Add() error {
	return p.Node.CNI(p.Conf, func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) (err error) {
		if p.Result, err = cni.AddNetworkList(ctx, list, &p.Runtime); err != nil {
			return err
		}
		result, err := current.NewResultFromResult(p.Result)
		if err != nil {
			return err
		}
		p.Addresses = nil
		for _, ip := range result.IPs {
			addr, _ := netipx.FromStdIP(ip.Address.IP)
			p.Addresses = append(p.Addresses, addr)
		}
		return nil
	})
}

// Del runs DEL.
func (p *Pod) Del() error {
	return p.Node.CNI(p.Conf, func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.DelNetworkList(ctx, list, &p.Runtime)
	})
}

// Check runs CHECK.
func (p *Pod) Check() error {
	return p.Node.CNI(p.Conf, func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.CheckNetworkList(ctx, list, &p.Runtime)
	})
}

// Vanish ends the pod's namespace without a DEL, as a crash of the runtime does.
func (p *Pod) Vanish() {
	p.Destroy()
	p.Runtime.NetNS = ""
}

// StockPlugin returns the path of one of the reference plugins on this machine.
func StockPlugin(t T, name string) string {
	t.Helper()
	for _, dir := range []string{"/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"} {
		if _, err := os.Stat(filepath.Join(dir, name)); err == nil {
			return filepath.Join(dir, name)
		}
	}
	t.Fatalf(`the CNI plugin %s is missing ("make tools" installs what the lab needs)`, name)
	return ""
}

// InstallPlugins copies reference plugins onto the node.
func (n *Node) InstallPlugins(names ...string) {
	n.t.Helper()
	for _, name := range names {
		program, err := os.ReadFile(StockPlugin(n.t, name))
		Must(n.t, err)
		n.WriteFile(filepath.Join(BinDir, ".stock"), string(program))
		n.Run("cd %s; chmod 755 .stock; mv .stock %s", BinDir, name)
	}
}

// Leases returns the addresses that have a lease file.
func (n *Node) Leases() (addrs []string) {
	n.t.Helper()
	Must(n.t, n.Do(func() error {
		entries, _ := os.ReadDir(LeaseDir)
		for _, entry := range entries {
			if !strings.HasPrefix(entry.Name(), "last_reserved_ip") {
				addrs = append(addrs, entry.Name())
			}
		}
		return nil
	}))
	return addrs
}

func (p *Pod) String() string { return fmt.Sprintf("%s %v", p.Name, p.Addresses) }
