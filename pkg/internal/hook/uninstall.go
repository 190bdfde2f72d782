package hook

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// helmOwner is the annotation that Helm puts on what it installs, and that "helm template" does not print.
const helmOwner = "meta.helm.sh/release-name"

// Release is the release of the chart that is being uninstalled.
type Release struct {
	// Name and Revision are for the commands that messages suggest.
	Name     string
	Revision int
	// HelmOnly is true unless another tool is meant to run the hook.
	HelmOnly bool
}

// Uninstall stops the agents, and waits until each of their nodes is clean.
//
// The cleaning is done by a DaemonSet that Helm has made. The scheduler keeps its pods, the cleaners, off a node
// while an agent's pod is there. A cleaner is ready when its node is clean.
func Uninstall(ctx context.Context, c *Client, release Release, patience time.Duration, out io.Writer) error {
	err := checkOwner(ctx, c, release)
	if err == nil {
		err = cleanNodes(ctx, c, release, patience, out)
	}
	// A Helm that was interrupted would leave the cleaners, which keep agents off their nodes.
	return errors.Join(err, c.delete(ctx, appsAPI, "daemonsets", uninstallName))
}

// checkOwner keeps the hook from running where kubectl has applied it along with the agents.
func checkOwner(ctx context.Context, c *Client, release Release) error {
	agents, err := c.daemonSet(ctx, plaitName)
	switch {
	case apierrors.IsNotFound(err):
		return nil // an earlier try has deleted it
	case err != nil:
		return fmt.Errorf("nothing was changed: read the agents' DaemonSet: %w", err)
	case release.HelmOnly && agents.Annotations[helmOwner] == "":
		return errors.New(`nothing was changed: Helm did not install these agents, so this is no "helm uninstall"; ` +
			`add --no-hooks to "helm template"`)
	}
	return nil
}

func cleanNodes(ctx context.Context, c *Client, release Release, patience time.Duration, out io.Writer) error {
	pods, err := c.pods(ctx)
	if err != nil {
		return fmt.Errorf("nothing was changed: list Plait's pods: %w", err)
	}
	nodes := nodesWithPlait(pods)
	// Helm never deletes the pod of the last test, which stays for its log.
	if err := c.delete(ctx, coreAPI, "pods", testName); err != nil {
		return fmt.Errorf("nothing was changed: delete the test's pod: %w", err)
	}
	if err := c.delete(ctx, appsAPI, "daemonsets", plaitName); err != nil {
		return fmt.Errorf("stop the agents: %w", err)
	}

	var cleaners appsv1.DaemonSet
	err = await(ctx, patience, func() (faults, error) {
		cleaners, err = c.daemonSet(ctx, uninstallName)
		if err != nil {
			return nil, err
		}
		pods, err := c.pods(ctx)
		if err != nil {
			return nil, err
		}
		return uncleanNodes(nodes, cleaners, pods)
	})
	if err != nil {
		return fmt.Errorf(`the agents were told to stop, but not every node is clean:
%w
There are three ways to go on:
  Mend those nodes, or delete their Nodes, and try again:  helm uninstall %[2]s -n %[3]s
  Finish, and leave those nodes as they are:               helm uninstall %[2]s -n %[3]s --no-hooks
  Bring Plait back, and then recreate the pods:            helm rollback %[2]s %[4]d -n %[3]s`,
			err, release.Name, c.namespace, release.Revision)
	}
	_, err = fmt.Fprintf(out, "Nodes cleaned: %d. Pods that used Plait have no network until they are recreated.\n",
		cleaners.Status.DesiredNumberScheduled)
	return err
}

// nodesWithPlait returns the nodes that have a pod of the agent or of OVS.
func nodesWithPlait(pods []corev1.Pod) map[string]bool {
	nodes := map[string]bool{}
	for _, pod := range pods {
		if pod.Labels[nameLabel] == plaitName && pod.Spec.NodeName != "" {
			nodes[pod.Spec.NodeName] = true
		}
	}
	return nodes
}

// uncleanNodes judges the given nodes, and all others that have a cleaner.
func uncleanNodes(nodes map[string]bool, cleaners appsv1.DaemonSet, pods []corev1.Pod) (faults, error) {
	if cleaners.Status.ObservedGeneration == 0 {
		return nil, errors.New("the controller manager has not taken up the DaemonSet " + uninstallName)
	}
	found := faults{}
	for node := range nodes {
		found[node] = "no pod was made to clean it; it may have a taint that the chart's tolerations lack"
	}
	agents := podsByNode(pods, componentAgent)
	made := 0
	for _, pod := range pods {
		// The cleaners of an earlier try may still be there.
		if !metav1.IsControlledBy(&pod, &cleaners) {
			continue
		}
		made++
		node := nodeOf(pod)
		_, hasAgent := agents[node]
		switch {
		case ready(pod):
			delete(found, node)
		case hasAgent:
			found[node] = "its agent's pod has not stopped, so the node may be down"
		default:
			found[node] = "the pod that cleans it has not finished: " + whyUnready(pod)
		}
	}
	if wanted := int(cleaners.Status.DesiredNumberScheduled); len(found) == 0 && made < wanted {
		return nil, fmt.Errorf("the DaemonSet %s has made only %d of its %d pods", uninstallName, made, wanted)
	}
	return found, nil
}
