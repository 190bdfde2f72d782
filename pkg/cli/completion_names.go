package cli

import (
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

// completePods completes what findPods takes.
func (o *options) completePods(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
	return o.completeNames(podResource, slices.Concat(workloadResources, []*resource{serviceResource})...)(cmd, args, prefix)
}

// completeNames completes the names of objects of the usual kind. It turns to one of the others once that has been typed.
func (o *options) completeNames(usual *resource, others ...*resource) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
		names := o.spellings(cmd.Context(), usual, "")
		if word, kind := typedKind(prefix); kind == usual || slices.Contains(others, kind) {
			names = append(names, o.spellings(cmd.Context(), kind, word+"/")...)
		}
		return completions(names, prefix), cobra.ShellCompDirectiveNoFileComp
	}
}

// typedKind returns the kind in an unfinished KIND/NAME or NAMESPACE/KIND/NAME, with the word that was typed for it.
func typedKind(prefix string) (string, *resource) {
	parts := strings.Split(prefix, "/")
	if len(parts) < 2 {
		return "", nil
	}
	word := parts[len(parts)-2]
	return word, resourceNamed(word)
}

// spellings names each object of a kind with its namespace, and without it where that is the default. kindPrefix may be "".
func (o *options) spellings(ctx context.Context, kind *resource, kindPrefix string) []string {
	// A shell has no place to show an error, so offer whatever was found.
	fullNames, _ := o.namesOfKind(ctx, kind)
	defaultNamespace, _ := o.namespaceOf(reference{})
	var spellings []string
	for _, fullName := range fullNames {
		namespace, name, namespaced := strings.Cut(fullName, "/")
		if !namespaced {
			spellings = append(spellings, kindPrefix+fullName)
			continue
		}
		spellings = append(spellings, namespace+"/"+kindPrefix+name)
		if namespace == defaultNamespace {
			spellings = append(spellings, kindPrefix+name)
		}
	}
	return spellings
}

// namesOfKind lists objects as namespace/name, and nodes by name. Pods, Services and nodes need no kubeconfig.
func (o *options) namesOfKind(ctx context.Context, kind *resource) ([]string, error) {
	switch kind {
	case podResource:
		return o.podNames(ctx)
	case serviceResource:
		return o.serviceNames(ctx)
	case nodeResource:
		return o.nodeNames(ctx)
	}
	c, err := o.cluster()
	if err != nil {
		return nil, err
	}
	return c.objectNames(ctx, kind, o.namespace)
}

func (o *options) namespaceNames(ctx context.Context) ([]string, error) {
	c, err := o.cluster()
	if err != nil {
		return nil, err
	}
	namespaces, err := c.listMetadata(ctx, "/api/v1/namespaces", nil)
	var names []string
	for _, namespace := range namespaces {
		names = append(names, namespace.Name)
	}
	return names, err
}
