package main

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/pool/state"
)

func clusterEventsCommand() *cobra.Command {
	var after uint64
	var follow, asJSON bool
	printEvent := func(kind string, data json.RawMessage) error {
		if asJSON {
			_, err := fmt.Printf("{%q:%s}\n", kind, data)
			return err
		}
		var r state.Record
		if err := json.Unmarshal(data, &r); err != nil {
			return err
		} else if kind == api.StateEvent {
			return printLine(fmt.Sprintf("%d the log no longer has the events up to here", r.Index))
		}
		when := r.Time.Format(time.RFC3339)
		return printLine(fmt.Sprintf("%d %s %s by %s: %s", r.Index, when, r.Kind, r.Origin, r.Data))
	}
	run := func(ctx context.Context, pool *api.Client, _ []string) error {
		err := pool.Events(ctx, after, follow, printEvent)
		if follow && ctx.Err() != nil {
			return nil
		}
		return err
	}
	cmd := poolCommand("events", "Print a pool's log", 0, run)
	cmd.Flags().Uint64Var(&after, "after", 0, "begin after the event that has this `INDEX`")
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until interrupted")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON, one event a line")
	return cmd
}
