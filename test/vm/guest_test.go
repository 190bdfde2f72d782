//go:build vm

package vm

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/plait-net/plait/test/lab"
)

// shellPort is where test-shell.service listens.
const shellPort = 23

// These spare the emulator work.
const kernelOptions = "console=ttyS0 quiet panic=-1 net.ifnames=0 mitigations=off nokaslr tsc=reliable cryptomgr.notests " +
	"init_on_alloc=0 transparent_hugepage=never systemd.show_status=false"

// guest is a node in QEMU. Its name and address must agree with node/etc/systemd/network.
type guest struct {
	shell
	name    string
	address netip.Addr
	control *controlPlane
	qemu    *lab.Process
}

// boot starts a guest, and does not wait for it.
func boot(c *controlPlane, name, address string) *guest {
	g := &guest{name: name, address: netip.MustParseAddr(address), control: c}
	g.shell = shell{t: c.t, try: g.tryScript}
	tap := "tap-" + name
	c.run(fmt.Sprintf("ip tuntap add %s mode tap; ip link set %[1]s master br0 up", tap))
	// With -icount the guest's clock follows the instructions that it has executed, so its
	// timeouts do not depend on how busy this machine is.
	g.qemu = c.host.Start("qemu-system-x86_64", "-accel", "tcg,thread=single,tb-size=1024", "-icount", "shift=1,sleep=on",
		"-cpu", "qemu64", "-m", "2048", "-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", prepared(c.t.T, "vmlinuz"), "-initrd", prepared(c.t.T, "initrd"),
		"-append", kernelOptions+" systemd.hostname="+name,
		"-drive", "format=raw,if=virtio,snapshot=on,file="+prepared(c.t.T, "disk.raw"), "-device", "virtio-rng-pci",
		"-netdev", "tap,id=net,script=no,downscript=no,ifname="+tap,
		"-device", fmt.Sprintf("virtio-net-pci,netdev=net,romfile=,mac=02:00:00:00:01:%02x", g.address.As4()[3]))
	return g
}

// join starts the kubelet and kube-proxy.
func (g *guest) join() {
	g.write("/etc/kubernetes/ca.crt", g.control.run("cat "+g.control.file("ca.crt")))
	g.write("/etc/kubernetes/kubelet.conf", g.control.kubeconfig("system:node:"+g.name, "system:nodes"))
	g.write("/etc/kubernetes/kube-proxy.conf", g.control.kubeconfig("system:kube-proxy", "system:node-proxier"))
	g.run("systemctl start --no-block kubelet kube-proxy")
}

func (g *guest) write(path, text string) {
	g.t.Helper()
	g.run("cat >" + path + " <<'END'\n" + text + "\nEND")
}

func (g *guest) tryScript(script string) (string, error) {
	const succeeded = "the script has succeeded"
	lab.Must(g.t, g.qemu.Running())
	var conn net.Conn
	err := g.control.host.Do(func() (err error) {
		conn, err = net.DialTimeout("tcp", netip.AddrPortFrom(g.address, shellPort).String(), time.Minute)
		return err
	})
	if err != nil {
		return "", err
	}
	defer conn.Close()
	lab.Must(g.t, conn.SetDeadline(time.Now().Add(patience)))
	// bash reads the whole group before it runs any of it. Input left unread would reset the connection.
	_, err = fmt.Fprintf(conn, "set -e -o pipefail\n{\n%s\necho %s\nexit\n} </dev/null\n", script, succeeded)
	if err != nil {
		return "", err
	}
	reply, err := io.ReadAll(conn)
	if err != nil {
		return "", fmt.Errorf("%s: %s: %w", g.name, script, err)
	}
	out, ok := strings.CutSuffix(string(reply), succeeded+"\n")
	if !ok {
		return out, fmt.Errorf("%s: %s: failed: %s", g.name, script, out)
	}
	return strings.TrimSpace(out), nil
}
