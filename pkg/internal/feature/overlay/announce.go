package overlay

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/kube"
)

var annotations = []string{
	api.AnnotationUnderlay, api.AnnotationSettings, api.AnnotationTunnel, api.AnnotationMTU, api.AnnotationPaths,
	api.AnnotationSubnetClaim,
}

// announcer keeps what this node's Node says about Plait.
type announcer struct {
	deps       feature.Deps
	reconciler *keep.Reconciler[announcement]

	node *kube.Self
	// settingsHash is that of one version of the settings.
	settingsHash    string
	settingsVersion int
	// underlay is where tunnels should end. The Node needs an annotation for it only if it is ours.
	underlay       netip.Addr
	underlayIsOurs bool
	// said is what the node was last known to receive. It is zero until then.
	said statement
}

// announcement is what the Node should say, beside what it says.
type announcement struct {
	uid        string
	want, have map[string]string
	// markAvailable is true if the NetworkUnavailable condition must be cleared.
	markAvailable bool
}

func newAnnouncer(deps feature.Deps) *announcer {
	a := &announcer{deps: deps}
	a.reconciler = keep.NewReconciler(deps.Keep, "Node", feature.CheckEvery, a.apply)
	return a
}

func (a *announcer) learn(in *engine.Inputs, planner *planner) {
	if a.settingsVersion != in.SettingsVersion {
		a.settingsVersion = in.SettingsVersion
		a.settingsHash = in.Settings.Hash()
	}
	a.node = in.Node
	a.underlay = planner.underlay
	a.underlayIsOurs = planner.underlayIsOurs
}

func (a *announcer) follow(state *engine.State) {
	if a.node == nil || !a.underlay.IsValid() {
		return
	}
	want := maps.Clone(a.node.Annotations)
	delete(want, api.AnnotationUnderlay)
	if a.underlayIsOurs {
		want[api.AnnotationUnderlay] = a.underlay.String()
	}
	// These tell of settings that are in force, and the host follows them a moment after the switch.
	if state.Converged && a.said.tunnel.Valid() {
		want[api.AnnotationSettings] = a.settingsHash
		want[api.AnnotationMTU] = strconv.Itoa(state.Plan.MTU)
	}
	if a.said.tunnel.Valid() {
		want[api.AnnotationTunnel] = a.said.tunnel.String()
		want[api.AnnotationPaths] = a.said.offer.Annotation(want[api.AnnotationSettings])
	}
	a.reconciler.Want(announcement{
		uid:           a.node.UID,
		want:          want,
		have:          a.node.Annotations,
		markAvailable: state.Unready == nil && !a.node.NetworkAvailable,
	})
}

func (a *announcer) apply(ctx context.Context, n announcement, _ *keep.Outcome) error {
	changed := map[string]string{}
	for _, key := range annotations {
		if n.want[key] != n.have[key] {
			changed[key] = n.want[key]
		}
	}
	// The Node may be newer than n.have, and peers must never see one of these without the others.
	if len(changed) > 0 && n.want[api.AnnotationTunnel] != "" {
		for _, key := range []string{api.AnnotationSettings, api.AnnotationTunnel, api.AnnotationPaths} {
			changed[key] = n.want[key]
		}
	}
	if len(changed) == 0 && !n.markAvailable {
		return nil
	}
	return a.deps.Kube.Announce(ctx, a.deps.Flags.NodeName, changed, n.markAvailable)
}

// withdraw removes what the Node says about Plait. It does nothing where no API server is named.
func withdraw(ctx context.Context, flags *config.Flags) error {
	const patience = 20 * time.Second
	client, err := kube.Connect(flags.Kubeconfig, flags.APIServer)
	if errors.Is(err, kube.ErrNoCluster) {
		return nil
	}
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	none := map[string]string{}
	for _, key := range annotations {
		none[key] = ""
	}
	err = client.Announce(ctx, flags.NodeName, none, false)
	if err == nil {
		err = client.RemoveCondition(ctx, flags.NodeName)
	}
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
