package lab

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
)

// envFlanneld holds the absolute path of a real flanneld. Without it, the lab sets up what that would.
const envFlanneld = "FLANNELD"

// FlannelConfFile is where flannel's DaemonSet puts its CNI configuration.
const FlannelConfFile = "/etc/cni/net.d/10-flannel.conflist"

const flannelPrefix = "flannel.alpha.coreos.com/"

// FlannelConfig has flannel's settings. The zero value has its defaults, with the VXLAN backend.
type FlannelConfig struct {
	// HostGateway chooses the backend host-gw.
	HostGateway        bool
	VNI, Port          int
	GBP, DirectRouting bool
	NFTables           bool
	// Network holds all IPv4 subnets. The default is 10.244.0.0/16.
	Network netip.Prefix
}

// Flannel is flannel on one node of a lab with Kubernetes.
type Flannel struct {
	node   *Node
	config FlannelConfig
	// daemon is nil for the stand-in.
	daemon *Process
}

func newFlannel(n *Node, config FlannelConfig) *Flannel {
	config.VNI = cmp.Or(config.VNI, 1)
	config.Port = cmp.Or(config.Port, 8472)
	config.Network = cmp.Or(config.Network, netip.MustParsePrefix("10.244.0.0/16"))
	return &Flannel{node: n, config: config}
}

// flannelFamily is what differs between IPv4 and IPv6, for one node.
type flannelFamily struct {
	subnet  netip.Prefix
	public  netip.Addr
	network string
	// device and mac are those of the VXLAN device. Only the stand-in has that MAC.
	device, mac string
	iptables    string
	// table is the family and the name of an nftables table.
	table                     string
	publicKey, backendDataKey string
}

func (f *Flannel) families(n *Node) []flannelFamily {
	var families []flannelFamily
	for _, subnet := range n.Member.Subnets {
		family := flannelFamily{
			subnet: subnet, public: n.Addresses[0], network: f.config.Network.String(),
			device: fmt.Sprint("flannel.", f.config.VNI), mac: fmt.Sprintf("02:f1:00:00:04:%02x", n.index),
			iptables: "iptables", table: "ip flannel-ipv4", publicKey: "public-ip", backendDataKey: "backend-data",
		}
		if subnet.Addr().Is6() {
			family = flannelFamily{
				subnet: subnet, public: n.Addresses[1], network: "fd00:244::/48",
				device: fmt.Sprint("flannel-v6.", f.config.VNI), mac: fmt.Sprintf("02:f1:00:00:06:%02x", n.index),
				iptables: "ip6tables", table: "ip6 flannel-ipv6", publicKey: "public-ipv6", backendDataKey: "backend-v6-data",
			}
		}
		families = append(families, family)
	}
	return families
}

// StartFlannel does what flannel's DaemonSet does, and waits until the Node has flannel's annotations.
// It logs whether that is by a real flanneld. The stand-in knows only the peers that the lab has by now.
func (n *Node) StartFlannel(config FlannelConfig) *Flannel {
	n.t.Helper()
	if !KernelDatapath() {
		// The userspace bridge under the node would not finish the checksums inside the kernel's tunnel packets.
		Must(n.t, n.finishChecksums(n.Uplink))
	}
	f := newFlannel(n, config)
	n.Run("sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
	n.WriteFile(FlannelConfFile, `{"name": "cbr0", "cniVersion": "0.3.1", "plugins": [{"type": "flannel"}, {"type": "portmap"}]}`)
	if HasFlanneld() {
		n.t.Logf("%s runs the real flanneld, %s", n.Name, os.Getenv(envFlanneld))
		f.daemon = n.StartFlanneld(config)
		Eventually(n.t, "flanneld on "+n.Name+" is ready", func() error {
			Must(n.t, f.daemon.Running())
			return Holds(f.daemon.Log(), "Running backend")
		})
	} else {
		n.t.Logf("%s runs a stand-in for flanneld, since %s names none", n.Name, envFlanneld)
		f.standIn()
	}
	return f
}

func (f *Flannel) backend() string {
	if f.config.HostGateway {
		return "host-gw"
	}
	return "vxlan"
}

// HasFlanneld reports whether FLANNELD names a real flanneld.
func HasFlanneld() bool { return os.Getenv(envFlanneld) != "" }

// StartFlanneld starts that program, and does not wait for it.
func (n *Node) StartFlanneld(settings FlannelConfig) *Process {
	n.t.Helper()
	f := newFlannel(n, settings)
	const configFile = "/etc/kube-flannel/net-conf.json"
	config := map[string]any{
		"EnableIPv4":     false,
		"EnableNFTables": f.config.NFTables,
		"Backend": map[string]any{
			"Type": f.backend(), "VNI": f.config.VNI, "Port": f.config.Port,
			"GBP": f.config.GBP, "DirectRouting": f.config.DirectRouting,
		},
	}
	for _, family := range f.families(n) {
		if family.public.Is4() {
			config["EnableIPv4"] = true
			config["Network"] = family.network
		} else {
			config["EnableIPv6"] = true
			config["IPv6Network"] = family.network
		}
	}
	n.WriteFile(configFile, jsonText(config))
	return n.Start("env", "NODE_NAME="+n.Name, os.Getenv(envFlanneld), "--kube-subnet-mgr", "--ip-masq", "--iface", n.Uplink,
		"--kubeconfig-file", n.lab.API.Kubeconfig, "--net-config-path", configFile)
}

func (f *Flannel) standIn() {
	n := f.node
	n.t.Helper()
	annotations := map[string]string{flannelPrefix + "backend-type": f.backend(), flannelPrefix + "kube-subnet-manager": "true"}
	for i, family := range f.families(n) {
		annotations[flannelPrefix+family.publicKey] = family.public.String()
		annotations[flannelPrefix+family.backendDataKey] = "null"
		if !f.config.HostGateway {
			f.addDevice(family)
			annotations[flannelPrefix+family.backendDataKey] = fmt.Sprintf(`{"VNI":%d,"VtepMAC":%q}`, f.config.VNI, family.mac)
		}
		for _, peer := range n.lab.Nodes {
			if peer != n {
				f.addPeer(family, f.families(peer)[i])
			}
		}
		f.addRules(family)
	}
	n.lab.API.Patch("/api/v1/nodes/"+n.Name, `{"metadata": {"annotations": %s}}`, jsonText(annotations))
}

func (f *Flannel) addDevice(own flannelFamily) {
	f.node.t.Helper()
	options := "nolearning"
	if f.config.GBP {
		options += " gbp"
	}
	f.node.ip("link add %s address %s up type vxlan id %d dstport %d local %s dev %s %s",
		own.device, own.mac, f.config.VNI, f.config.Port, own.public, f.node.Uplink, options)
	f.node.ip("address add %s dev %s", own.subnet.Addr(), own.device)
}

func (f *Flannel) addPeer(own, peer flannelFamily) {
	f.node.t.Helper()
	if f.config.HostGateway || f.config.DirectRouting {
		f.node.ip("route add %s via %s", peer.subnet, peer.public)
		return
	}
	f.node.Run(`ip neighbour add %[3]s lladdr %[4]s dev %[1]s
		bridge fdb add %[4]s dev %[1]s dst %[5]s
		ip route add %[2]s via %[3]s dev %[1]s onlink`, own.device, peer.subnet, peer.subnet.Addr(), peer.mac, peer.public)
}

// addRules masquerades what leaves the pods' network, and accepts what is forwarded to or from it.
func (f *Flannel) addRules(own flannelFamily) {
	f.node.t.Helper()
	if f.config.NFTables {
		protocol, _, _ := strings.Cut(own.table, " ")
		_, err := f.node.Feed(fmt.Sprintf(`table %[1]s {
			chain postrtg { type nat hook postrouting priority srcnat; %[2]s saddr %[3]s %[2]s daddr != %[3]s masquerade; }
			chain forward { type filter hook forward priority filter; %[2]s saddr %[3]s accept; %[2]s daddr %[3]s accept; }
		}`, own.table, protocol, own.network), "nft", "-f", "-")
		Must(f.node.t, err)
		return
	}
	_, err := f.node.Feed(fmt.Sprintf(`*nat
:FLANNEL-POSTRTG -
-A POSTROUTING -m comment --comment "flanneld masq" -j FLANNEL-POSTRTG
-A FLANNEL-POSTRTG -s %[1]s ! -d %[1]s -m comment --comment "flanneld masq" -j MASQUERADE
COMMIT
*filter
:FLANNEL-FWD -
-A FORWARD -m comment --comment "flanneld forward" -j FLANNEL-FWD
-A FLANNEL-FWD -s %[1]s -m comment --comment "flanneld forward" -j ACCEPT
-A FLANNEL-FWD -d %[1]s -m comment --comment "flanneld forward" -j ACCEPT
COMMIT
`, own.network), own.iptables+"-restore", "--noflush")
	Must(f.node.t, err)
}

// WaitRoutes waits until the node has a route to each of a peer's subnets.
func (f *Flannel) WaitRoutes(peer *Node) {
	n := f.node
	n.t.Helper()
	for _, subnet := range peer.Member.Subnets {
		Eventually(n.t, fmt.Sprintf("flannel on %s has a route to %s", n.Name, subnet), func() error {
			return Holds(n.Run("ip -4 route; ip -6 route"), subnet.String()+" via")
		})
	}
}

// Stop ends flanneld, which leaves all that it has made.
func (f *Flannel) Stop() {
	f.node.t.Helper()
	if f.daemon != nil {
		f.daemon.Stop(syscall.SIGTERM)
	}
}

// Pod returns a pod on cni0, which answers on EchoPort. flannel's CNI plugin only
// passes the node's subnets to the bridge plugin, so the lab calls that itself.
func (f *Flannel) Pod(name string) *Pod {
	n := f.node
	n.t.Helper()
	n.InstallPlugins("bridge", "host-local")
	var ranges [][]map[string]string
	for _, subnet := range n.Member.Subnets {
		ranges = append(ranges, []map[string]string{{"subnet": subnet.String()}})
	}
	p := n.Sandbox(name)
	p.Conf = fmt.Sprintf(`{"name": "cbr0", "cniVersion": "0.3.1", "plugins": [{"type": "bridge", "mtu": 1450,
		"isDefaultGateway": true, "hairpinMode": true, "ipam": {"type": "host-local", "ranges": %s}}]}`, jsonText(ranges))
	Must(n.t, p.Add())
	p.Serve()
	return p
}
