package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
	"github.com/plait-net/plait/pkg/internal/nearest"
)

func (o *options) servicesCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "services [NAME]",
		Short: "List the frontends of Services, and their endpoints",
		Long: `List the frontends of Services, and their endpoints.

A frontend is an address and port at which a Service is called. With a name, this
shows one Service in full. Node ports, traffic policies and topology make the list
differ from node to node. From a workstation it asks any one, unless --node picks it.`,
		Example: examples(
			"plaitctl services -n shop",
			"plaitctl services svc/db -n shop --node worker-1",
		),
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: o.completeNames(serviceResource),
		RunE: func(cmd *cobra.Command, args []string) error {
			node, err := o.anyNode(cmd.Context())
			if err != nil {
				return err
			}
			if len(args) > 0 {
				return o.showService(cmd.Context(), node, args[0])
			}
			return o.showServices(cmd.Context(), node)
		},
	}
}

func (o *options) showServices(ctx context.Context, node string) error {
	reply, err := o.ask(ctx, node, inspect.Request{Operation: inspect.OpServices})
	if err != nil {
		return err
	}
	services := []api.Service{} // JSON shows an empty list, not null
	for _, s := range reply.Services {
		if o.namespace == "" || strings.HasPrefix(s.Name, o.namespace+"/") {
			services = append(services, s)
		}
	}
	return o.emit(services, func() {
		o.printServices(services)
		o.printPickedNode(node)
	})
}

// showService gives programs a list too, so that they read both forms alike.
func (o *options) showService(ctx context.Context, node, name string) error {
	readings, err := o.readings(name, serviceResource)
	if err != nil {
		return err
	}
	for _, fullName := range readings {
		reply, err := o.ask(ctx, node, inspect.Request{Operation: inspect.OpServices, Service: fullName})
		if err != nil {
			return err
		}
		if len(reply.Services) > 0 {
			return o.emit(reply.Services, func() {
				o.printService(reply.Services[0])
				o.printPickedNode(node)
			})
		}
	}
	// The suggestions are a courtesy, so an incomplete list will do.
	all, _ := o.ask(ctx, node, inspect.Request{Operation: inspect.OpServices})
	return noSuchService(readings[len(readings)-1], all.Services)
}

// printPickedNode names the node that has answered, if the user has not chosen it.
func (o *options) printPickedNode(node string) {
	if o.wholeCluster() {
		o.out.line(none, "This is the view from %s; --node picks another.", node)
	}
}

func noSuchService(fullName string, all []api.Service) error {
	closest := cmp.Or(nearest.Names(fullName, namesOfServices(all), maxSuggestions), "none")
	return fmt.Errorf("no Service with a cluster IP is named %q; the closest names are %s", fullName, closest)
}

// serviceNames lists the Services for completion.
func (o *options) serviceNames(ctx context.Context) ([]string, error) {
	node, err := o.anyNode(ctx)
	if err != nil {
		return nil, err
	}
	reply, err := o.ask(ctx, node, inspect.Request{Operation: inspect.OpServices})
	return namesOfServices(reply.Services), err
}

func namesOfServices(services []api.Service) []string {
	var names []string
	for _, s := range services {
		names = append(names, s.Name)
	}
	return names
}
