package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/proc"
)

const (
	tokenVariable = proc.APITokenVariable
	// poolTimeout bounds a command that has no --timeout, and that waits only for the coordinator.
	poolTimeout = 40 * time.Second
	// poolUsage is in the usage line of a command that needs a coordinator.
	poolUsage = " (--state DIR | --pool URL)"
)

// poolFlags say how a command reaches a coordinator.
type poolFlags struct{ state, url, tokenFile string }

func (p *poolFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&p.state, "state", "", "ask the coordinator on this host that has the state `DIR`")
	flags.StringVar(&p.url, "pool", "", "ask the coordinator whose API is at `URL`")
	flags.StringVar(&p.tokenFile, "token-file", "",
		"with --pool: the `FILE` of an operator's or a viewer's token (default: $"+tokenVariable+" has the token)")
	cmd.MarkFlagsMutuallyExclusive("state", "pool")
}

func (p *poolFlags) client(cmd *cobra.Command) (*api.Client, error) {
	if !cmd.Flags().Changed("pool") && p.tokenFile != "" {
		return nil, usagef("--token-file needs --pool")
	} else if !cmd.Flags().Changed("pool") {
		return api.Local(p.state), nil
	}
	token, err := p.token()
	if err != nil {
		return nil, err
	}
	pool, err := api.Remote(p.url, token)
	if err != nil {
		return nil, usage(err)
	}
	return pool, nil
}

func (p *poolFlags) token() (string, error) {
	if token := os.Getenv(tokenVariable); p.tokenFile == "" && token != "" {
		return token, nil
	} else if p.tokenFile == "" {
		return "", usagef("--pool needs a token, from --token-file or $%s; "+
			"`tensorferry token create --role operator` makes one", tokenVariable)
	}
	file, err := os.Open(p.tokenFile)
	if err != nil {
		return "", fmt.Errorf("--token-file: %w", err)
	}
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(file, 64<<10))
	return string(text), err
}

// poolRun is the work of a command that asks a coordinator.
type poolRun func(ctx context.Context, pool *api.Client, args []string) error

// poolCommand makes a command that needs a coordinator, and takes a number of operands.
func poolCommand(use, short string, operands int, run poolRun) *cobra.Command {
	cmd := &cobra.Command{Use: use + poolUsage, Short: short, Args: cobra.ExactArgs(operands)}
	addPoolVariant(cmd, &connection{timeout: poolTimeout}, run)
	cmd.MarkFlagsOneRequired("state", "pool")
	return cmd
}

// addPoolVariant gives a command --state and --pool. With either, run takes the place
// of the command's RunE, within the connection's timeout.
func addPoolVariant(cmd *cobra.Command, c *connection, run poolRun) {
	var p poolFlags
	p.add(cmd)
	direct := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if !cmd.Flags().Changed("state") && !cmd.Flags().Changed("pool") && p.tokenFile == "" {
			return direct(cmd, args)
		}
		pool, err := p.client(cmd)
		if err != nil {
			return err
		}
		if follow, _ := cmd.Flags().GetBool("follow"); follow && !cmd.Flags().Changed("timeout") {
			c.timeout = 0
		}
		ctx, cancel := c.bounded(cmd)
		defer cancel()
		return c.explain(cmd, run(ctx, pool, args))
	}
}
