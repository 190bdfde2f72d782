//go:build vm

package vm

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/plait-net/plait/test/lab"
)

const kubeadmConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.1}
nodeRegistration: {name: control-plane, criSocket: "unix:///run/none.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
encryptionAlgorithm: ECDSA-P256
certificatesDir: %s
`

// controlPlane runs outside the guests, at full speed. Its shell starts in the repository's root,
// and has kubectl and plaitctl.
type controlPlane struct {
	shell
	// host is the network that the guests are plugged into.
	host *lab.Host
	dir  string
}

func startControlPlane(t *testing.T) *controlPlane {
	l := lab.New(t, lab.Spec{})
	c := &controlPlane{host: l.Underlay, dir: l.Dir()}
	c.shell = shell{t: &currentTest{t}, try: c.tryScript}
	t.Setenv("KUBECONFIG", c.file("admin.conf"))
	t.Setenv("KUBECACHEDIR", c.file("cache"))
	t.Setenv("PATH", prepared(t, "")+":"+os.Getenv("PATH"))
	t.Setenv("NO_PROXY", "*")

	lab.Must(t, os.WriteFile(c.file("kubeadm.yaml"), fmt.Appendf(nil, kubeadmConfig, c.dir), 0o600))
	c.run("kubeadm init phase certs all --config " + c.file("kubeadm.yaml"))
	lab.Must(t, os.WriteFile(c.file("admin.conf"), []byte(c.kubeconfig("admin", "system:masters")), 0o600))

	c.host.Start("etcd", "--data-dir="+c.file("etcd-data"), "--logger=zap", "--log-level=warn",
		"--listen-peer-urls=http://127.0.0.1:2380", "--listen-client-urls=http://127.0.0.1:2379",
		"--advertise-client-urls=http://127.0.0.1:2379")
	c.host.Start("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--advertise-address=192.0.2.1",
		"--tls-cert-file="+c.file("apiserver.crt"), "--tls-private-key-file="+c.file("apiserver.key"),
		"--client-ca-file="+c.file("ca.crt"), "--authorization-mode=Node,RBAC",
		"--kubelet-client-certificate="+c.file("apiserver-kubelet-client.crt"),
		"--kubelet-client-key="+c.file("apiserver-kubelet-client.key"), "--kubelet-preferred-address-types=InternalIP",
		"--service-account-key-file="+c.file("sa.pub"), "--service-account-signing-key-file="+c.file("sa.key"),
		"--service-account-issuer=https://kubernetes.default.svc", "--service-cluster-ip-range=10.96.0.0/12")
	c.wait("kubectl get --raw /readyz")
	c.run("kubectl create clusterrolebinding kubelet-api --clusterrole system:kubelet-api-admin " +
		"--user kube-apiserver-kubelet-client")

	common := []string{"--kubeconfig=" + c.file("admin.conf"), "--leader-elect=false", "--secure-port=0"}
	c.host.Start("kube-scheduler", common...)
	// A guest's clock falls behind under load, so its heartbeats come late.
	c.host.Start("kube-controller-manager", append(common, "--node-monitor-grace-period=1h",
		"--allocate-node-cidrs", "--cluster-cidr=10.244.0.0/16,fd00:244::/56", "--root-ca-file="+c.file("ca.crt"))...)
	c.wait("kubectl get serviceaccount default")
	return c
}

func (c *controlPlane) file(name string) string { return filepath.Join(c.dir, name) }

func (c *controlPlane) kubeconfig(user, group string) string {
	config := c.file("kubeadm.yaml")
	return c.run(fmt.Sprintf("kubeadm kubeconfig user --config %s --client-name %s --org %s", config, user, group))
}

// apply creates or changes the objects of a manifest.
func (c *controlPlane) apply(manifest string) {
	c.t.Helper()
	c.run("kubectl apply -f - <<'END'\n" + manifest + "\nEND")
}

func (c *controlPlane) tryScript(script string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "bash", "-e", "-o", "pipefail", "-c", script)
	cmd.Dir = "../.."
	cmd.Stdout = &stdout
	cmd.Stderr = &stderr
	cmd.WaitDelay = time.Minute // for children that hold its output open
	err := c.host.Do(cmd.Run)
	if err != nil {
		err = fmt.Errorf("%s: %w: %s%s", script, err, &stdout, &stderr)
	}
	return strings.TrimSpace(stdout.String()), err
}
