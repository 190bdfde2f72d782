package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/plait-net/plait/test/lab"
)

// services is a cluster with kube-proxy, and one Service for each kind of backend:
//
//	client, near ── east ══ tunnel ══ west ── far
type services struct {
	*lab.Lab
	east, west        *lab.Node
	client, near, far *lab.Pod
	to                map[string]lab.Service
}

func startServices(t *testing.T, families lab.Families) services {
	t.Helper()
	s := services{Lab: lab.Start(t, lab.Spec{Kubernetes: true, Families: families}, "east", "west"), to: map[string]lab.Service{}}
	s.east, s.west = s.Nodes[0], s.Nodes[1]
	s.client, s.near, s.far = s.east.Pod("client"), s.east.Pod("near"), s.west.Pod("far")
	for _, pod := range []*lab.Pod{s.client, s.near, s.far} {
		s.to[pod.Name] = s.API.Expose(pod.Name, "Cluster", pod.Node, pod.Addresses)
	}
	for _, n := range s.Nodes {
		n.Serve()
		s.to[n.Name] = s.API.Expose(n.Name, "Cluster", n, n.Addresses[:len(n.Member.Subnets)])
	}
	s.to["local"] = s.API.Expose("local", "Local", s.west, s.far.Addresses)
	s.client.MustReach(s.far.Addresses...)
	return s
}

func TestTrafficThroughServices(t *testing.T) {
	t.Parallel()
	s := startServices(t, lab.DualStack)
	for _, n := range s.Nodes {
		// What a node port passes on to another host never touches Plait, so that is the administrator's to allow.
		n.Run("for p in iptables-nft ip6tables-nft; do $p -P FORWARD DROP; $p -A FORWARD -i %s -o %[1]s -j ACCEPT; done",
			n.Uplink)
	}
	// kube-proxy masquerades more when it knows the cluster's range, so each mode runs one way.
	for i, flags := range []string{
		"--proxy-mode=nftables",
		"--proxy-mode=iptables --cluster-cidr=10.244.0.0/16,fd00:244::/48",
	} {
		t.Log(flags)
		stop := s.StartProxies(strings.Fields(flags)...)
		for _, n := range s.Nodes {
			if tables := n.Run("nft list tables"); strings.Contains(tables, "kube-proxy") != strings.Contains(flags, "nftables") {
				t.Fatalf("the tables of %s do not fit the mode:\n%s", n.Name, tables)
			}
		}
		for family := range 2 {
			s.checkClusterIPs(t, family)
			s.checkNodePorts(t, family)
		}
		s.checkFirstSYNWithTheMasqueradeMark(t)
		s.checkSocketThatSwitchesToAService(t)
		s.checkICMPError(t)
		s.checkAnswerInFlight(t, fmt.Sprint("later-", i))
		stop()
	}
	for _, n := range s.Nodes {
		lab.Must(t, lab.Holds(n.Run("iptables-nft -S FORWARD"), "-P FORWARD DROP"))
	}
}

func (s services) checkClusterIPs(t *testing.T, family int) {
	for _, backend := range []string{"near", "far", "client", "east", "west"} {
		service := s.to[backend].ClusterIPs[family]
		answer := s.client.Call(service)
		keepsSource := backend == "near" || backend == "far"
		if answer.Server != backend || keepsSource && answer.Client != s.client.Addresses[family] {
			t.Errorf("%s calls the Service of %s, and gets %+v", s.client, backend, answer)
		}
		if answer := s.east.Call(service); answer.Server != backend {
			t.Errorf("the host calls the Service of %s, and gets %+v", backend, answer)
		}
	}
}

func (s services) checkNodePorts(t *testing.T, family int) {
	for _, caller := range []*lab.Host{s.Underlay, s.client.Host, s.east.Host, s.west.Host} {
		for _, backend := range []string{"near", "far", "client", "west"} {
			for _, n := range s.Nodes {
				nodePort := netip.AddrPortFrom(n.Addresses[family], s.to[backend].NodePort)
				if answer := caller.Call(nodePort); answer.Server != backend {
					t.Errorf("%s calls the node port of %s on %s, and gets %+v", caller.Name, backend, n.Name, answer)
				}
			}
		}
	}
	want := lab.Answer{Server: "far", Client: []netip.Addr{lab.Router, netip.MustParseAddr("2001:db8::1")}[family]}
	if answer := s.Underlay.Call(netip.AddrPortFrom(s.west.Addresses[family], s.to["local"].NodePort)); answer != want {
		t.Errorf("with externalTrafficPolicy Local, an outside client gets %+v in place of %+v", answer, want)
	}
}

func (s services) checkFirstSYNWithTheMasqueradeMark(t *testing.T) {
	wire := s.Underlay.Tap(s.west.Port("eth0"))
	s.Underlay.WaitPing(s.east.Addresses[0])
	s.client.WaitPing(s.far.Addresses[0])
	for range 5 {
		_, err := s.Underlay.Ask("tcp", netip.AddrPortFrom(s.east.Addresses[0], s.to["far"].NodePort))
		lab.Must(t, err)
	}
	if len(unwrap(wire.Frames())) == 0 {
		t.Error("the calls did not cross the tunnel")
	}
	if entries := s.east.Run("conntrack -L -p udp --dport 4789 2>/dev/null"); entries != "" {
		t.Errorf("outer packets are tracked, and so may be translated:\n%s", entries)
	}
}

func (s services) checkSocketThatSwitchesToAService(t *testing.T) {
	for _, backend := range []*lab.Pod{s.near, s.far} {
		port := 0
		for _, to := range []netip.AddrPort{lab.Echo(backend.Addresses[0]), s.to[backend.Name].ClusterIPs[0]} {
			conn, err := s.client.Dial("udp", port, to)
			lab.Must(t, err)
			port = conn.LocalAddr().(*net.UDPAddr).Port
			if _, err = lab.Exchange(conn, 10); err != nil {
				t.Errorf("one UDP port talks to %s directly and then through its Service; at %s: %v", backend.Name, to, err)
			}
			lab.Must(t, conn.Close())
		}
	}
}

func (s services) checkICMPError(t *testing.T) {
	for _, backend := range []string{"near", "far"} {
		conn, err := s.client.Dial("udp", 0, netip.AddrPortFrom(s.to[backend].ClusterIPs[0].Addr(), lab.ClosedPort))
		lab.Must(t, err)
		if _, err := lab.Exchange(conn, 10); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("a closed port of %s, through its Service: %v, where the ICMP error should arrive", backend, err)
		}
		lab.Must(t, conn.Close())
	}
}

// At each sync, kube-proxy deletes the kernel's UDP entries that lead to no endpoint, in every zone.
func (s services) checkAnswerInFlight(t *testing.T, newName string) {
	// On an emulated processor, the syncs can outlast the 30 seconds for which conntrack waits for an answer.
	for _, n := range s.Nodes {
		n.Run("echo 600 >/proc/sys/net/netfilter/nf_conntrack_udp_timeout")
	}
	var server net.PacketConn
	lab.Must(t, s.far.Do(func() (err error) {
		server, err = net.ListenPacket("udp4", fmt.Sprint(":", lab.ClosedPort))
		return err
	}))
	defer server.Close()
	client, err := s.client.Dial("udp", 0, netip.AddrPortFrom(s.to["far"].ClusterIPs[0].Addr(), lab.ClosedPort))
	lab.Must(t, err)
	defer client.Close()
	deadline := time.Now().Add(lab.Patience())
	_, err = client.Write([]byte("?"))
	lab.Must(t, errors.Join(err, server.SetDeadline(deadline)))
	_, asker, err := server.ReadFrom(make([]byte, 1))
	lab.Must(t, err)

	// The sync that brings the second Service begins after the first one's has ended.
	for _, name := range []string{newName + "-a", newName + "-b"} {
		s.east.Call(s.API.Expose(name, "Cluster", s.east, s.near.Addresses).ClusterIPs[0])
	}
	_, err = server.WriteTo([]byte("!"), asker)
	lab.Must(t, errors.Join(err, client.SetDeadline(time.Now().Add(lab.Patience()))))
	if _, err := client.Read(make([]byte, 1)); err != nil {
		t.Errorf("an answer that was on its way during kube-proxy's sync: %v", err)
	}
}

// In IPVS mode, kube-proxy puts every Service's address on the host. Only the kernels that have the
// openvswitch module are sure to have IPVS, so on others the test puts the addresses there itself.
func TestTrafficBesideKubeProxyInIPVSModeIsJudgedByItsBackend(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	web, db, cache := east.Schedule("default/web", app("web")), east.Schedule("default/db", app("db")), east.Pod("cache")
	toDB := l.API.Expose("db", "Cluster", east, db.Addresses).ClusterIPs[0]
	toCache := l.API.Expose("cache", "Cluster", east, cache.Addresses).ClusterIPs[0]
	if lab.KernelDatapath() {
		east.StartKubeProxy("--proxy-mode=ipvs")
		// IPVS serves before kube-proxy has its masquerade rule in, so the source that a pod sees is not settled yet.
		expect(t, "IPVS serves the host", allowed(east.Host, toCache), allowed(east.Host, toDB))
	} else {
		east.Run("ip link add kube-ipvs0 type veth; for a in %s %s; do ip address add $a dev kube-ipvs0; done",
			toDB.Addr(), toCache.Addr())
	}
	lab.Must(t, lab.Holds(east.Run("ip address show kube-ipvs0"), toDB.Addr().String(), toCache.Addr().String()))
	east.RestartAgent(syscall.SIGTERM) // so that it has seen those
	l.API.Policy("default/web", fmt.Sprintf(`{podSelector: {matchLabels: {app: web}}, policyTypes: [Egress],
  egress: [{to: [{podSelector: {matchLabels: {app: db}}}, {ipBlock: {cidr: %s/32}}]}]}`, toCache.Addr()))
	expect(t, "the backend counts, and not the address", allowed(web.Host, toDB), denied(web.Host, toCache))
}

func TestServiceStreamOfAnotherProxySurvivesARestartOfTheSwitchWhenTheServerSpeaksNext(t *testing.T) {
	_, east := single(t, lab.Spec{})
	client, server := east.Pod("client"), east.Pod("server")
	east.Run(`nft 'table ip proxy { chain c { type nat hook prerouting priority dstnat; ip daddr 10.96.0.9 dnat to %s; }; }'`,
		server.Addresses[0])
	var listener net.Listener
	lab.Must(t, server.Do(func() (err error) {
		listener, err = net.Listen("tcp4", ":80")
		return err
	}))
	defer listener.Close()
	near, err := client.Dial("tcp", 0, netip.MustParseAddrPort("10.96.0.9:80"))
	lab.Must(t, err)
	defer near.Close()
	far, err := lab.Accept(listener)
	lab.Must(t, err)
	defer far.Close()

	east.Vswitchd.Stop(syscall.SIGKILL)
	east.WaitUnready("ovs-vswitchd")
	east.StartVswitchd()
	east.WaitReady()
	for _, ends := range [][2]net.Conn{{far, near}, {near, far}, {far, near}} {
		_, err := fmt.Fprint(ends[0], "x")
		lab.Must(t, errors.Join(err, ends[1].SetDeadline(time.Now().Add(lab.Patience()))))
		_, err = ends[1].Read(make([]byte, 1))
		lab.Must(t, err)
	}
}
