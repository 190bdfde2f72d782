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
differ from node to node, so from a workstation pick one with --node.`,
		Example: examples(
			"plaitctl services -n shop",
			"plaitctl services shop/db --node worker-1",
		),
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeWith(o.serviceNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				return o.showService(cmd.Context(), args[0])
			}
			return o.showServices(cmd.Context())
		},
	}
}

func (o *options) showServices(ctx context.Context) error {
	reply, err := o.askTarget(ctx, inspect.Request{Operation: inspect.OpServices})
	if err != nil {
		return err
	}
	services := []api.Service{} // JSON shows an empty list, not null
	for _, s := range reply.Services {
		if o.namespace == "" || strings.HasPrefix(s.Name, o.namespace+"/") {
			services = append(services, s)
		}
	}
	return o.emit(services, func() { o.printServices(services) })
}

// showService gives programs a list too, so that they read both forms alike.
func (o *options) showService(ctx context.Context, name string) error {
	fullName, err := o.qualify(name)
	if err != nil {
		return err
	}
	reply, err := o.askTarget(ctx, inspect.Request{Operation: inspect.OpServices, Service: fullName})
	if err != nil {
		return err
	}
	if len(reply.Services) == 0 {
		// The suggestions are a courtesy, so an incomplete list will do.
		all, _ := o.askTarget(ctx, inspect.Request{Operation: inspect.OpServices})
		return noSuchService(fullName, all.Services)
	}
	return o.emit(reply.Services, func() { o.printService(reply.Services[0]) })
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
