package cli

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

func (o *options) bundleCommand() *cobra.Command {
	return &cobra.Command{
		Use: "bundle [FILE]", Short: "Write one archive for a bug report", Args: cobra.MaximumNArgs(1),
		Long: "Write one archive for a bug report.\n\nIt has the state of one node, or from a workstation of the first 20, with the logs of\n" +
			"Plait's pods. It holds names and addresses, and no credentials.",
		Example: "  plaitctl bundle\n  plaitctl bundle --node worker-1 worker-1.tar.gz",
		RunE: func(cmd *cobra.Command, args []string) error {
			name := append(args, time.Now().Format("plait-bundle-20060102-150405.tar.gz"))[0]
			f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
			if err != nil {
				return err
			}
			files, err := o.gather(cmd.Context())
			if err == nil {
				err = archive(f, files)
			}
			if err = errors.Join(err, f.Close()); err != nil {
				return errors.Join(err, os.Remove(name))
			}
			o.out.line(none, "wrote %d files into %s", len(files), name)
			return nil
		},
	}
}

// unsafeInName is what a node must not get into the name of a file.
var unsafeInName = regexp.MustCompile(`^\.|[^\w.-]`)

func (o *options) gather(ctx context.Context) (files map[string]string, err error) {
	const most = 20
	defer progress("")
	nodes := []string{o.node}
	if o.node == "" && (!o.onNode() || o.context != "") {
		if nodes, err = o.nodeNames(ctx); err != nil {
			return nil, err
		}
	}
	files = map[string]string{}
	for i, node := range nodes[:min(len(nodes), most)] {
		progress("gathering from node %d of %d", i+1, min(len(nodes), most))
		reply, err := o.ask(ctx, node, inspect.Request{Operation: inspect.OpBundle, Probes: defaultProbes})
		if err != nil && len(nodes) == 1 {
			return nil, err
		} else if err != nil {
			reply.Files = map[string]string{"error.txt": err.Error()}
		}
		name := o.nameOf(ctx, node)
		for _, from := range []map[string]string{reply.Files, o.logs(ctx, name)} {
			for file, content := range from {
				files[path.Join("plait-bundle", unsafeInName.ReplaceAllString(name, "_"), unsafeInName.ReplaceAllString(file, "_"))] = content
			}
		}
	}
	return files, nil
}

func (o *options) logs(ctx context.Context, node string) map[string]string {
	c, err := o.cluster()
	if err != nil {
		return nil
	}
	logs := map[string]string{}
	agents, _ := c.agents(ctx)
	for component, pod := range agents[node] {
		for previous, suffix := range map[string]string{"false": ".log", "true": ".previous.log"} {
			if text, err := c.fetch(ctx, fmt.Sprintf("/api/v1/namespaces/%s/pods/%s/log", pod.Namespace, pod.Name), "tailLines", "10000", "previous", previous); err == nil {
				logs[component+suffix] = string(text)
			}
		}
	}
	return logs
}

func archive(f *os.File, files map[string]string) error {
	zipped := gzip.NewWriter(f)
	w := tar.NewWriter(zipped)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if err := w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(files[name])), ModTime: time.Now()}); err != nil {
			return err
		}
		if _, err := w.Write([]byte(files[name])); err != nil {
			return err
		}
	}
	return errors.Join(w.Close(), zipped.Close())
}
