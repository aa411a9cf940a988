package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/pool/state"
)

func tokenCommand() *cobra.Command {
	return group("token", "Make, list and revoke the tokens of a pool",
		tokenCreateCommand(), tokenListCommand(), tokenRevokeCommand())
}

func tokenCreateCommand() *cobra.Command {
	var options api.TokenOptions
	var cmd *cobra.Command
	ttl := api.DefaultTTL
	create := func(ctx context.Context, pool *api.Client, _ []string) error {
		switch {
		case !slices.Contains(state.Roles, options.Role):
			return usagef("--role must be one of %s", strings.Join(state.Roles, ", "))
		case options.Uses < 1:
			return usagef("--uses must be at least 1, not %d", options.Uses)
		case options.Role != state.RoleWorker && (options.Reusable || cmd.Flags().Changed("uses")):
			return usagef("--uses and --reusable are only for a worker's token")
		case options.Role != state.RoleWorker:
			options.Uses = 0
		}
		options.TTL = new(api.Seconds(ttl.Seconds()))
		made, err := pool.CreateToken(ctx, options)
		if err != nil {
			return err
		}
		return printLine(made.Token)
	}
	cmd = poolCommand("create", "Print a new token, for workers to join with or for the API", 0, create)
	flags := cmd.Flags()
	flags.StringVar(&options.Role, "role", state.RoleWorker, "the `ROLE` that it is for: worker, operator or viewer")
	flags.Var((*durationFlag)(&ttl), "ttl", "how long it admits workers, or lets its holder use the API; 0 for ever")
	flags.IntVar(&options.Uses, "uses", 1, "admit `N` workers")
	flags.BoolVar(&options.Reusable, "reusable", false,
		"admit any number, and let them take over the names of silent workers")
	cmd.MarkFlagsMutuallyExclusive("uses", "reusable")
	return cmd
}

func tokenRevokeCommand() *cobra.Command {
	return poolCommand("revoke ID|TOKEN", "End a token, and expel its workers or end its open requests", 1,
		func(ctx context.Context, pool *api.Client, args []string) error {
			id := args[0]
			if token, err := state.ParseToken(id); err == nil {
				_, id = state.Hash(token.Secret)
			}
			if err := pool.RevokeToken(ctx, state.Redact(id)); err != nil { // a damaged token is still secret
				return err
			}
			return printLine("revoked token " + id)
		})
}

func tokenListCommand() *cobra.Command {
	var asJSON bool
	cmd := poolCommand("list", "List the tokens", 0, func(ctx context.Context, pool *api.Client, _ []string) error {
		grants, err := pool.Tokens(ctx)
		if err != nil {
			return err
		} else if asJSON {
			return printJSON(grants)
		}
		workers, err := pool.Workers(ctx)
		if err != nil {
			return err
		}
		return printTokens(grants, workers)
	})
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func printTokens(grants []state.Grant, workers []api.WorkerStatus) error {
	t := newTable()
	t.row("ID\tROLE\tUSED\tEXPIRES\tWORKERS")
	for _, g := range grants {
		used, expires := fmt.Sprint(g.Used, " of ", g.Uses), "never"
		if g.Role != state.RoleWorker {
			used = "-"
		} else if g.Reusable {
			used = fmt.Sprint(g.Used, ", reusable")
		}
		if g.Revoked {
			expires = "revoked"
		} else if left := time.Until(g.Expires); left > 0 {
			expires = "in " + termtext.Age(left.Seconds())
		} else if !g.Expires.IsZero() {
			expires = "expired"
		}
		var admitted []string
		for _, w := range workers {
			if w.Token == g.ID {
				admitted = append(admitted, w.Name)
			}
		}
		t.row("%s\t%s\t%s\t%s\t%s", g.ID, g.Role, used, expires, strings.Join(admitted, ", "))
	}
	return t.Flush()
}
