package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"
)

// completeFrom completes a word from a fixed list.
func completeFrom(names []string) cobra.CompletionFunc {
	return cobra.FixedCompletions(names, cobra.ShellCompDirectiveNoFileComp)
}

// completeWith completes a word from a list that has to be looked up.
func completeWith(lookUp func(context.Context) ([]string, error)) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
		// A shell has no place to show an error, so offer whatever was found.
		names, _ := lookUp(cmd.Context())
		return completions(names, prefix), cobra.ShellCompDirectiveNoFileComp
	}
}

// completions returns the names that begin with a prefix.
func completions(names []string, prefix string) []string {
	var matches []string
	for _, name := range names {
		if strings.HasPrefix(name, prefix) {
			matches = append(matches, printable(name))
		}
	}
	return matches
}
