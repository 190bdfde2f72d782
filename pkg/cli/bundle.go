package cli

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

const (
	maxBundleNodes = 20
	maxLogLines    = 10000
)

func (o *options) bundleCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "bundle [FILE]",
		Short: "Write one archive for a bug report",
		Long: `Write one archive for a bug report.

It has the state of one node, or from a workstation of the first 20, with the logs of
Plait's pods. It holds names and addresses, and no credentials.`,
		Example: examples(
			"plaitctl bundle",
			"plaitctl bundle --node worker-1 worker-1.tar.gz",
		),
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			name := time.Now().Format("plait-bundle-20060102-150405.tar.gz")
			if len(args) > 0 {
				name = args[0]
			}
			return o.writeBundle(cmd.Context(), name)
		},
	}
}

// writeBundle creates the file first, so that a bad name fails before the slow part. A failure leaves no file behind.
func (o *options) writeBundle(ctx context.Context, name string) error {
	archive, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	files, err := o.gatherFiles(ctx)
	if err == nil {
		err = writeArchive(archive, files)
	}
	err = errors.Join(err, archive.Close())
	if err != nil {
		return errors.Join(err, os.Remove(name))
	}
	o.out.line(none, "wrote %d files into %s", len(files), name)
	return nil
}

// gatherFiles returns the content of the bundle, by path.
func (o *options) gatherFiles(ctx context.Context) (map[string]string, error) {
	defer clearProgress()
	nodes := []string{o.node}
	if o.wholeCluster() {
		all, err := o.nodeNames(ctx)
		if err != nil {
			return nil, err
		}
		nodes = firstN(all, maxBundleNodes)
	}

	files := map[string]string{}
	for i, node := range nodes {
		progress("gathering from node %d of %d", i+1, len(nodes))
		reply, err := o.ask(ctx, node, inspect.Request{Operation: inspect.OpBundle, Probes: defaultProbes})
		if err != nil {
			if len(nodes) == 1 {
				return nil, err
			}
			reply.Files = map[string]string{"error.txt": err.Error()}
		}
		// Without the agent this node has no name, and its status.json has the error.
		name, _ := o.nameOf(ctx, node)
		addFiles(files, name, reply.Files)
		addFiles(files, name, o.podLogs(ctx, name))
	}
	return files, nil
}

// unsafeInName matches a leading dot, and any character that does not belong in a file's name.
var unsafeInName = regexp.MustCompile(`^\.|[^\w.-]`)

// addFiles puts a node's files into its directory of the bundle. The node chooses the names, so they are sanitised.
func addFiles(bundle map[string]string, node string, files map[string]string) {
	directory := path.Join("plait-bundle", unsafeInName.ReplaceAllString(node, "_"))
	for name, content := range files {
		safeName := unsafeInName.ReplaceAllString(name, "_")
		bundle[path.Join(directory, safeName)] = content
	}
}

// podLogs returns the logs of Plait's pods on a node, by file name. What cannot be read gives a file that says why.
func (o *options) podLogs(ctx context.Context, node string) map[string]string {
	c, err := o.cluster()
	if errors.Is(err, errNoCluster) {
		return nil
	}
	if err != nil {
		return map[string]string{"logs.txt": notAvailable(err)}
	}
	byNode, err := c.podsByNode(ctx)
	if errors.Is(err, errNoPlaitPods) {
		return nil
	}
	if err != nil {
		return map[string]string{"logs.txt": notAvailable(err)}
	}

	logs := map[string]string{}
	for component, pod := range byNode[node] {
		current, err := c.podLog(ctx, pod, false)
		if err != nil {
			current = notAvailable(err)
		}
		logs[component+".log"] = current

		previous, err := c.podLog(ctx, pod, true)
		if apierrors.IsBadRequest(err) {
			continue // the container has never been restarted
		}
		if err != nil {
			previous = notAvailable(err)
		}
		logs[component+".previous.log"] = previous
	}
	return logs
}

func notAvailable(err error) string { return fmt.Sprintf("not available: %v\n", err) }

// podLog returns the end of the log of a pod's current container, or of its previous one.
func (c *cluster) podLog(ctx context.Context, pod corev1.Pod, previous bool) (string, error) {
	logPath := fmt.Sprintf("/api/v1/namespaces/%s/pods/%s/log", pod.Namespace, pod.Name)
	text, err := c.fetch(ctx, logPath, query{
		"tailLines": strconv.Itoa(maxLogLines),
		"previous":  strconv.FormatBool(previous),
	})
	return string(text), err
}

// writeArchive writes files as a gzipped tar archive.
func writeArchive(w io.Writer, files map[string]string) error {
	zipped := gzip.NewWriter(w)
	archive := tar.NewWriter(zipped)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		content := files[name]
		header := &tar.Header{Name: name, Mode: 0o644, Size: int64(len(content)), ModTime: time.Now()}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		if _, err := io.WriteString(archive, content); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), zipped.Close())
}
