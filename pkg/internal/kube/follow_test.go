package kube

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/plait-net/plait/pkg/internal/policy"
)

// clientOf returns the client of a server that a test plays.
func clientOf(t *testing.T, serve http.HandlerFunc) *Client {
	server := httptest.NewServer(serve)
	t.Cleanup(server.Close)
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	if err := os.WriteFile(kubeconfig, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	client, err := Connect(kubeconfig, server.URL)
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func TestAnswerThatCannotBeDecodedIsShownAndKeepsPodsWaiting(t *testing.T) {
	client := clientOf(t, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write([]byte("<html>a proxy's page</html>"))
	})
	watch := client.NewPolicyWatch("east")
	go watch.Follow(t.Context(), policy.NewStore(func() {}))

	shown := func(context.Context) (bool, error) {
		err := watch.Trouble()
		return err != nil && strings.Contains(err.Error(), "NetworkPolicies from the API server: malformed protobuf"), nil
	}
	if wait.PollUntilContextTimeout(t.Context(), time.Millisecond, time.Minute, true, shown) != nil {
		t.Fatalf("the trouble is %v", watch.Trouble())
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if !watch.Behind(ended) {
		t.Error("the policies count as current")
	}
}

func TestLateWatchOfPoliciesGoesOnOnlyStraightAfterItsList(t *testing.T) {
	r := resource[*policy.Policy]{client: clientWithoutCRD(t), health: &health{}, mustBeCurrent: always}
	r.health.listArrived()
	if err := r.checkResume(t.Context(), "1"); err != nil || r.health.replayingUntil.IsZero() {
		t.Errorf("after a list it gives %v, and waits for the replay until %v", err, r.health.replayingUntil)
	}
	r.health.watchOpened(false)
	r.health.watchClosed()
	if err := r.checkResume(t.Context(), "1"); !apierrors.IsResourceExpired(err) {
		t.Errorf("after a watch it gives %v", err)
	}
}
