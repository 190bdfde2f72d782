package config

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// Paths are the places on the node that Plait uses.
type Paths struct {
	OVSRunDir string
	RunDir    string
	StateDir  string
	CNIConf   string
	CNIBinDir string
	LeaseDir  string
	// HostRoot is where the host's /etc, /run/dbus and /proc/sys/net are found.
	HostRoot string
}

// Flags is the agent's command line.
type Flags struct {
	Paths
	NodeName      string
	Kubeconfig    string
	APIServer     string
	NodesFile     string
	ConfigFile    string
	HealthAddress string
	// StockPlugins is a directory of CNI plugins to install where the node lacks them.
	StockPlugins string
	// BridgeHasPort reports whether the node's bridge has a tunnel on a UDP port. While it is nil, nothing on the node is read.
	BridgeHasPort func(port int) bool

	// settings has the options that the command line gives.
	settings layer
}

// RegisterShared adds the flags that uninstalling needs as well.
func (f *Flags) RegisterShared(set *pflag.FlagSet) {
	set.StringVar(&f.NodeName, "node-name", "",
		"`name` of this node (default $NODE_NAME, or else the host name)")
	set.StringVar(&f.Kubeconfig, "kubeconfig", "",
		"kubeconfig `file` (default the pod's service account, or else $KUBECONFIG)")
	set.StringVar(&f.APIServer, "api-server", "",
		"`URL` of the API server, in place of the usual one")
	set.StringVar(&f.HealthAddress, "health-address", "127.0.0.1:9795",
		"`host:port` for /healthz, /readyz and /metrics; empty for none")
	set.StringVar(&f.OVSRunDir, "ovs-run-dir", "/run/openvswitch",
		"`directory` of Open vSwitch's sockets")
	set.StringVar(&f.RunDir, "run-dir", "/run/plait",
		"`directory` for the agent's socket and lock")
	set.StringVar(&f.StateDir, "state-dir", "/var/lib/plait",
		"`directory` for the last good settings")
	set.StringVar(&f.CNIConf, "cni-conf", "/etc/cni/net.d/10-plait.conflist",
		"CNI configuration `file` to write")
	set.StringVar(&f.CNIBinDir, "cni-bin-dir", "/opt/cni/bin",
		"`directory` of the CNI plugins")
	set.StringVar(&f.LeaseDir, "lease-dir", "/var/lib/cni/networks/plait",
		"`directory` for address leases")
	set.StringVar(&f.HostRoot, "host-root", "/",
		"`directory` under which the host's /etc, /run/dbus and /proc/sys/net are mounted")
}

// Register adds the other flags.
func (f *Flags) Register(set *pflag.FlagSet) {
	set.StringVar(&f.NodesFile, "nodes-file", "",
		"YAML `file` that lists the nodes, in place of Kubernetes")
	set.StringVar(&f.ConfigFile, "config", "",
		"settings `file`, followed as it changes; flags override it")
	set.StringVar(&f.StockPlugins, "stock-plugins", "",
		"`directory` of CNI plugins to install where the node lacks them")
	f.settings = layer{}
	for _, o := range options {
		flag := set.VarPF(flagValue{option: o, given: f.settings}, o.flag, "", o.usage)
		if o.kind() == kindBool {
			flag.NoOptDefVal = "true" // so that the flag works without a value
		}
	}
}

// Complete fills in the node's name, and validates the flags.
func (f *Flags) Complete() error {
	if f.NodeName == "" {
		f.NodeName = os.Getenv("NODE_NAME")
	}
	if f.NodeName == "" {
		name, err := os.Hostname()
		if err != nil {
			return fmt.Errorf("give --node-name: %w", err)
		}
		f.NodeName = strings.ToLower(name)
	}
	return f.Validate()
}

// Validate checks that the flags fit together.
func (f *Flags) Validate() error {
	namesKubernetes := f.Kubeconfig != "" || f.APIServer != ""
	if f.NodesFile != "" && namesKubernetes {
		return errors.New("--nodes-file takes the place of Kubernetes, so it cannot go with --kubeconfig or --api-server")
	}
	isLeftToTheFile := func(key string) bool {
		_, given := f.settings[key]
		return !given && f.ConfigFile != ""
	}
	for _, c := range f.conflicts(f.layOver(file{})) {
		if !slices.ContainsFunc(c.keys, isLeftToTheFile) {
			return c
		}
	}
	return nil
}

// flagValue is the pflag.Value of an option. It records the option in a layer, if the command line gives it.
type flagValue struct {
	option option
	given  layer
}

func (v flagValue) Type() string { return v.option.kind() }

func (v flagValue) String() string {
	s := defaults()
	v.given.applyTo(&s)
	return v.option.value(&s).get()
}

func (v flagValue) Set(text string) error {
	earlier, repeated := v.given[v.option.key]
	if repeated && v.option.kind() == kindList {
		text = earlier + "," + text
	}
	v.given[v.option.key] = text
	return v.option.check(text)
}
