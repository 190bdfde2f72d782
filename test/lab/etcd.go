package lab

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"

	corev1 "k8s.io/api/core/v1"
)

var etcdAddress = netip.MustParseAddrPort("127.0.0.1:2379")

func (a *API) startEtcd() {
	l := a.lab
	l.t.Helper()
	// A quick heartbeat brings etcd up soon, but costs an emulated processor a tenth of its time.
	heartbeat := 20
	if Slow() {
		heartbeat = 500
	}
	a.etcd = l.Underlay.Start("etcd", "--data-dir", filepath.Join(a.dir, "etcd"), "--logger=zap", "--log-level=warn",
		fmt.Sprint("--heartbeat-interval=", heartbeat), fmt.Sprint("--election-timeout=", 5*heartbeat),
		"--listen-peer-urls=http://127.0.0.1:2380",
		"--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379")
	Eventually(l.t, "etcd listens", func() error { return l.Underlay.Handshake(etcdAddress) })
}

// Wipe restarts the API server on an empty etcd.
func (a *API) Wipe() {
	a.lab.t.Helper()
	a.Stop()
	a.etcd.Stop(syscall.SIGKILL)
	Must(a.lab.t, os.RemoveAll(filepath.Join(a.dir, "etcd")))
	a.startEtcd()
	a.Start()
}

// StorePods writes the Pods numbered from first until end straight into etcd,
// which is far quicker than creating them, and restarts the API server on them.
func (a *API) StorePods(first, end int, pod func(int) *corev1.Pod) {
	a.lab.t.Helper()
	a.store(first, end, func(i int) (key string, value []byte) {
		o := pod(i)
		return "/registry/pods/" + o.Namespace + "/" + o.Name, protobuf("Pod", o)
	})
	a.startOn("/api/v1/pods")
}

// store stops the API server, and writes the entries numbered from first until end into etcd.
func (a *API) store(first, end int, entry func(int) (key string, value []byte)) {
	t := a.lab.t
	t.Helper()
	dial := func(context.Context, string, string) (net.Conn, error) {
		return a.lab.Underlay.Dial("tcp", 0, etcdAddress)
	}
	client := http.Client{Timeout: Patience(), Transport: &http.Transport{DialContext: dial}}
	defer client.CloseIdleConnections()
	a.Stop()
	const perTransaction = 128 // etcd's limit
	for ; first < end; first += perTransaction {
		var puts []map[string]map[string][]byte
		for i := first; i < min(first+perTransaction, end); i++ {
			key, value := entry(i)
			puts = append(puts, map[string]map[string][]byte{"requestPut": {"key": []byte(key), "value": value}})
		}
		body, _ := json.Marshal(map[string][]map[string]map[string][]byte{"success": puts})
		reply, err := client.Post("http://etcd/v3/kv/txn", "application/json", bytes.NewReader(body))
		Must(t, err)
		body, _ = io.ReadAll(reply.Body)
		_ = reply.Body.Close()
		Must(t, Expect(reply.StatusCode == http.StatusOK, "etcd answers %s", body))
	}
}

// startOn starts the API server, and waits until it has read the given collections.
func (a *API) startOn(collections ...string) {
	a.lab.t.Helper()
	a.Start()
	for _, path := range collections {
		Eventually(a.lab.t, "the API server has read "+path, func() error {
			return a.Try(a.Client.Get().AbsPath(path).Param("resourceVersion", "0").Param("labelSelector", "absent"), nil)
		})
	}
}
