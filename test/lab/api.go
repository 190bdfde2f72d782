package lab

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// API is etcd and kube-apiserver, in the underlay.
type API struct {
	Kubeconfig string
	Server     *Process
	// Client reaches the server from the test.
	Client *rest.RESTClient

	lab   *Lab
	etcd  *Process
	dir   string
	token string
	// agentToken is that of the agents' user, who is the admin unless RBAC is on.
	agentToken string
	services   uint16
}

const apiPort = 6443

func startAPI(l *Lab) *API {
	l.t.Helper()
	a := &API{lab: l, dir: filepath.Join(l.dir, "api"), token: rand.Text()}
	a.agentToken = a.token
	if l.ServicesForbidden {
		a.agentToken = rand.Text()
	}
	Must(l.t, errors.Join(os.Mkdir(a.dir, 0o700), a.writeCredentials()))
	a.Kubeconfig = a.writeKubeconfig("admin", apiPort, a.token)
	a.startEtcd()

	config, err := clientcmd.BuildConfigFromFlags("", a.Kubeconfig)
	Must(l.t, err)
	scheme := runtime.NewScheme()
	Must(l.t, corev1.AddToScheme(scheme))
	config.GroupVersion, config.QPS, config.DisableCompression = &corev1.SchemeGroupVersion, -1, true
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.WarningHandler = rest.NoWarnings{}
	config.Dial = func(_ context.Context, _, address string) (net.Conn, error) {
		return l.Underlay.Dial("tcp", 0, netip.MustParseAddrPort(address))
	}
	a.Client, err = rest.RESTClientFor(config)
	Must(l.t, err)
	a.Start()
	if l.ServicesForbidden {
		a.AllowServices(false)
	}
	return a
}

func (a *API) writeCredentials() error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		IPAddresses: []net.IP{Router.AsSlice()}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(0, 1, 0),
		IsCA: true, BasicConstraintsValid: true,
	}
	certificate, certificateErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, keyErr := x509.MarshalECPrivateKey(key)
	write := func(name string, content []byte) error {
		return os.WriteFile(filepath.Join(a.dir, name), content, 0o600)
	}
	return errors.Join(certificateErr, keyErr,
		write("server.crt", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})),
		write("server.key", pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: private})),
		write("tokens.csv", []byte(a.agentToken+",agent,2\n"+a.token+",admin,1,system:masters\n")))
}

func (a *API) writeKubeconfig(name string, port int, token string) string {
	path := filepath.Join(a.dir, "kubeconfig-"+name)
	Must(a.lab.t, os.WriteFile(path, fmt.Appendf(nil, `apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: admin}}]
clusters: [{name: lab, cluster: {server: "https://%s:%d", certificate-authority: %s/server.crt}}]
users: [{name: admin, user: {token: %s}}]
`, Router, port, a.dir, token), 0o600))
	return path
}

// Start starts the API server, and waits until it is ready.
func (a *API) Start(flags ...string) {
	t := a.lab.t
	t.Helper()
	key := filepath.Join(a.dir, "server.key")
	authorization := "--authorization-mode=AlwaysAllow"
	if a.lab.ServicesForbidden {
		authorization = "--authorization-mode=RBAC"
	}
	if a.lab.RecordRequests {
		flags = append(a.auditFlags(), flags...)
	}
	a.Server = a.lab.Underlay.Start("kube-apiserver", append([]string{
		"--etcd-servers=http://127.0.0.1:2379", "--advertise-address=" + Router.String(), "--cert-dir=" + a.dir,
		"--tls-cert-file=" + filepath.Join(a.dir, "server.crt"), "--tls-private-key-file=" + key,
		"--token-auth-file=" + filepath.Join(a.dir, "tokens.csv"), authorization, "--anonymous-auth=false",
		"--service-account-key-file=" + key, "--service-account-signing-key-file=" + key,
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112", "--disable-admission-plugins=ServiceAccount",
		"--enable-priority-and-fairness=false", "--allow-privileged",
	}, flags...)...)
	Eventually(t, "the API server is ready", func() error {
		Must(t, a.Server.Running())
		if err := a.Try(a.Client.Get().AbsPath("/readyz"), nil); err != nil {
			return err
		}
		return a.Try(a.Client.Get().AbsPath("/api/v1/namespaces/default/services/kubernetes"), nil)
	})
}

// Stop kills the API server.
func (a *API) Stop() { a.Server.Stop(syscall.SIGKILL) }

// Try sends a request, and reads the JSON answer into result unless that is nil.
func (a *API) Try(request *rest.Request, result any) error {
	ctx, cancel := context.WithTimeout(context.Background(), Patience())
	defer cancel()
	reply := request.MaxRetries(0).Do(ctx)
	if body, _ := reply.Raw(); reply.Error() == nil && result != nil {
		return json.Unmarshal(body, result)
	}
	return reply.Error()
}

// Get reads an object or a list.
func (a *API) Get(path string, result any) {
	a.lab.t.Helper()
	Must(a.lab.t, a.Try(a.Client.Get().AbsPath(path), result))
}

// Create adds an object, given as YAML, to a collection.
func (a *API) Create(path, format string, args ...any) {
	a.lab.t.Helper()
	body := fmt.Appendf(nil, format, args...)
	Must(a.lab.t, a.Try(a.Client.Post().AbsPath(path).SetHeader("Content-Type", "application/yaml").Body(body), nil))
}

// Patch applies a JSON merge patch.
func (a *API) Patch(path, format string, args ...any) {
	a.lab.t.Helper()
	Must(a.lab.t, a.Try(a.Client.Patch(types.MergePatchType).AbsPath(path).Body(fmt.Appendf(nil, format, args...)), nil))
}

// Delete removes an object at once.
func (a *API) Delete(path string) {
	a.lab.t.Helper()
	Must(a.lab.t, a.Try(a.Client.Delete().AbsPath(path).Param("gracePeriodSeconds", "0"), nil))
}

// WaitEvent waits for an Event on a Node with the given reason, whose message holds all of parts.
func (a *API) WaitEvent(node, reason string, parts ...string) {
	a.lab.t.Helper()
	Eventually(a.lab.t, fmt.Sprintf("%s has the Event %s", node, reason), func() error {
		var events corev1.EventList
		a.Get("/api/v1/events", &events)
		err := errors.New("there is none")
		for _, e := range events.Items {
			if e.InvolvedObject.Name == node && e.Reason == reason && err != nil {
				err = Holds(e.Message, parts...)
			}
		}
		return err
	})
}
