package config

import (
	"math"

	"github.com/plait-net/plait/ovs"
)

const (
	maxMTU = 65000
	// narrowestIPv4 and narrowestIPv6 are the longest prefixes with room for a gateway and a pod.
	narrowestIPv4 = 30
	narrowestIPv6 = 126
)

// option describes one of the Settings.
type option struct {
	// key is its name in the file, and flag on the command line.
	key   string
	flag  string
	usage string
	// clusterWide settings must be the same on all nodes, so no profile may hold them.
	clusterWide bool
	// disruptive is true if a change cuts the node off from its peers or its pods.
	disruptive bool
	// negotiated is true of a disruptive setting whose change is safe where agents can announce it: with an API server.
	negotiated bool
	// value gives access to the option's field in some Settings.
	value func(*Settings) value
}

var options = []option{
	{
		key:         "tunnel",
		flag:        "tunnel",
		usage:       "encapsulation: `vxlan|gre|geneve`",
		clusterWide: true,
		disruptive:  true,
		negotiated:  true,
		value:       func(s *Settings) value { return oneOf(&s.Tunnel, VXLAN, GRE, Geneve) },
	},
	{
		key:         "tunnelPort",
		flag:        "tunnel-port",
		usage:       "UDP `port` of the tunnel; 0 means 4789 for VXLAN and 6081 for Geneve",
		clusterWide: true,
		disruptive:  true,
		negotiated:  true,
		value:       func(s *Settings) value { return numberOrZero(&s.TunnelPort, 1, math.MaxUint16) },
	},
	{
		key:   "encryption",
		flag:  "encryption",
		usage: "how pods' packets are protected between nodes: `none|wireguard`",
		value: func(s *Settings) value { return oneOf(&s.Encryption, NoEncryption, WireGuard) },
	},
	{
		key:   "directRouting",
		flag:  "direct-routing",
		usage: "use no tunnel to the peers on this node's own link",
		value: func(s *Settings) value { return boolean(&s.DirectRouting) },
	},
	{
		key:         "migrateFrom",
		flag:        "migrate-from",
		usage:       "the network that other nodes still run, and that this one is cleaned of: `none|flannel`",
		clusterWide: true,
		value:       func(s *Settings) value { return oneOf(&s.MigrateFrom, NoNetwork, Flannel) },
	},
	{
		key:         "clusterCIDR",
		flag:        "cluster-cidr",
		usage:       "`CIDRs` that must hold every node's subnets, separated by commas",
		clusterWide: true,
		disruptive:  true,
		value:       func(s *Settings) value { return prefixes(&s.ClusterCIDRs) },
	},
	{
		key:         "widestSubnetIPv4",
		flag:        "widest-subnet-ipv4",
		usage:       "shortest prefix `length` that a node's IPv4 subnet may have",
		clusterWide: true,
		disruptive:  true,
		value:       func(s *Settings) value { return number(&s.WidestIPv4, 1, narrowestIPv4) },
	},
	{
		key:         "widestSubnetIPv6",
		flag:        "widest-subnet-ipv6",
		usage:       "shortest prefix `length` that a node's IPv6 subnet may have",
		clusterWide: true,
		disruptive:  true,
		value:       func(s *Settings) value { return number(&s.WidestIPv6, 1, narrowestIPv6) },
	},
	{
		key:   "allocateSubnets",
		flag:  "allocate-subnets",
		usage: "take a subnet from the cluster CIDR if the Node has none",
		value: func(s *Settings) value { return boolean(&s.AllocateSubnets) },
	},
	{
		key:   "subnetLengthIPv4",
		flag:  "subnet-length-ipv4",
		usage: "prefix `length` of the IPv4 subnet that --allocate-subnets takes",
		value: func(s *Settings) value { return number(&s.SubnetLengthIPv4, 1, narrowestIPv4) },
	},
	{
		key:   "subnetLengthIPv6",
		flag:  "subnet-length-ipv6",
		usage: "prefix `length` of the IPv6 subnet that --allocate-subnets takes",
		value: func(s *Settings) value { return number(&s.SubnetLengthIPv6, 1, narrowestIPv6) },
	},
	{
		key:        "underlay",
		flag:       "underlay",
		usage:      "`interface or CIDR` that picks the tunnel's address, in place of the Node's",
		disruptive: true,
		value:      func(s *Settings) value { return underlay(&s.Underlay) },
	},
	{
		key:        "datapath",
		flag:       "datapath",
		usage:      "OVS datapath: `auto|system|netdev`",
		disruptive: true,
		value:      func(s *Settings) value { return oneOf(&s.Datapath, AutoDatapath, ovs.Kernel, ovs.Userspace) },
	},
	{
		key:        "userspaceUplink",
		flag:       "userspace-uplink",
		usage:      "put the node's uplink on a userspace bridge, for kernels without the openvswitch module",
		disruptive: true,
		value:      func(s *Settings) value { return boolean(&s.UserspaceUplink) },
	},
	{
		key:   "mtu",
		flag:  "mtu",
		usage: "MTU of pods in `bytes`; 0 derives it from the underlay",
		value: func(s *Settings) value { return numberOrZero(&s.MTU, MinIPv4MTU, maxMTU) },
	},
	{
		key:   "masquerade",
		flag:  "masquerade",
		usage: "give traffic that leaves the cluster the node's address",
		value: func(s *Settings) value { return boolean(&s.Masquerade) },
	},
	{
		key:   "masqueradeExempt",
		flag:  "masquerade-exempt",
		usage: "`CIDRs` that pods reach under their own address, separated by commas",
		value: func(s *Settings) value { return prefixes(&s.MasqueradeExempt) },
	},
	{
		key:  "masqueradeRandomPorts",
		flag: "masquerade-random-ports",
		usage: "give each masqueraded connection a random port; " +
			"false keeps one port for each socket, as UDP hole punching needs",
		value: func(s *Settings) value { return boolean(&s.MasqueradeRandomPorts) },
	},
	{
		key:   "networkPolicy",
		flag:  "network-policy",
		usage: "what becomes of NetworkPolicies: `enforce|audit|off`; audit only counts",
		value: func(s *Settings) value { return oneOf(&s.NetworkPolicy, PolicyEnforce, PolicyAudit, PolicyOff) },
	},
	{
		key:   "auditNamespaces",
		flag:  "audit-namespaces",
		usage: "`namespaces` whose NetworkPolicies only count while the others are enforced, separated by commas",
		value: func(s *Settings) value { return namespaces(&s.AuditNamespaces) },
	},
	{
		key:   "replaceKubeProxy",
		flag:  "replace-kube-proxy",
		usage: "serve Services to the node itself and to outside clients too, in kube-proxy's place",
		value: func(s *Settings) value { return boolean(&s.ReplaceKubeProxy) },
	},
	{
		key:   "dropHistory",
		flag:  "drop-history",
		usage: "keep recent drops for plaitctl watch --since; false copies none to the agent while nobody watches",
		value: func(s *Settings) value { return boolean(&s.DropHistory) },
	},
	{
		key:   "probePeers",
		flag:  "probe-peers",
		usage: "ping one peer through the tunnel every three seconds, for the metrics",
		value: func(s *Settings) value { return boolean(&s.ProbePeers) },
	},
	{
		key:   "logLevel",
		flag:  "log-level",
		usage: "least `level` that is logged: debug, info, warn or error",
		value: func(s *Settings) value { return level(&s.LogLevel) },
	},
}

// optionFor returns the zero option for an unknown key.
func optionFor(key string) option {
	for _, o := range options {
		if o.key == key {
			return o
		}
	}
	return option{}
}

func (o option) kind() string {
	return o.value(new(Settings)).kind
}

// check returns an error unless the option can be set to a text.
func (o option) check(text string) error {
	return o.value(new(Settings)).set(text)
}

// layer holds the checked text of some options, by key. The file, each profile and the flags are a layer each.
type layer map[string]string

func (l layer) applyTo(s *Settings) {
	for _, o := range options {
		if text, ok := l[o.key]; ok {
			_ = o.value(s).set(text) // the text is checked already
		}
	}
}
