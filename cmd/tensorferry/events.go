package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/tensorfile"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func eventsCommand() *cobra.Command {
	var c connection
	var wanted client.Subscription
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "events --worker NAME",
		Short: "Print the events that a worker remembers, or follow them",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if wanted.FromNow && !wanted.Follow {
				return usagef("--new needs --follow")
			} else if wanted.Follow && cmd.Flags().Changed("timeout") {
				return usagef("--follow goes on until it is interrupted, and takes no --timeout")
			} else if _, err := wire.ParseCursor(wanted.Cursor); err != nil && wanted.Cursor != "" {
				return usage(err)
			} else if wanted.Follow {
				c.timeout = 0
			}
			ctx, cancel := c.bounded(cmd)
			defer cancel()
			_, err := tensorfile.Interruptible(ctx, func() (any, error) {
				return nil, printEvents(ctx, c.worker, wanted, asJSON)
			})
			if wanted.Follow && ctx.Err() != nil {
				return nil
			}
			return c.explain(cmd, err)
		},
	}
	c.addFlags(cmd)
	flags := cmd.Flags()
	flags.BoolVarP(&wanted.Follow, "follow", "f", false, "go on with new events, until the worker stops")
	flags.BoolVar(&wanted.FromNow, "new", false, "with --follow: leave out the events that are remembered")
	flags.StringVar(&wanted.Cursor, "cursor", "", "start after the event that had this `CURSOR`")
	flags.BoolVar(&asJSON, "json", false, "print JSON, an object a line")
	cmd.MarkFlagsMutuallyExclusive("new", "cursor")
	return cmd
}

// printEvents resumes when it is cut off, so a slow reader sees a gap and goes on.
func printEvents(ctx context.Context, worker string, wanted client.Subscription, asJSON bool) error {
	screen := termtext.Screen{Colour: termtext.ScreenOf(os.Stdout).Colour}
	for dialer := (client.Dialer{Wait: survey.StartGrace}); ; dialer.Wait = 0 {
		var broke error
		before := wanted.Cursor
		for e, err := range dialer.Events(ctx, worker, wanted) {
			broke = err
			if err != nil {
				break
			}
			if asJSON {
				err = wire.WriteEvents(os.Stdout, []wire.Event{e})
			} else {
				_, err = fmt.Println(eventLine(&e).Render(screen))
			}
			if err != nil {
				return err
			}
			wanted.Cursor = e.Cursor
		}
		if wanted.Cursor == before || !errors.Is(broke, client.ErrFull) && !errors.Is(broke, client.ErrLost) {
			return broke
		}
	}
}

var severityStyles = map[wire.Severity]termtext.Style{
	wire.SeverityDebug: termtext.Dim, wire.SeverityWarning: termtext.Yellow, wire.SeverityError: termtext.Red,
}

func eventLine(e *client.Event) termtext.Line {
	var parts []string
	if e.Operation != 0 {
		parts = append(parts, fmt.Sprint("#", e.Operation))
	}
	for _, key := range slices.Sorted(maps.Keys(e.Subjects)) {
		value := e.Subjects[key]
		if strings.ContainsAny(value, ` "=`) {
			value = strconv.Quote(value)
		}
		parts = append(parts, key+"="+value)
	}
	switch {
	case e.Progress != nil && e.Progress.Total > 0:
		parts = append(parts, fmt.Sprint(e.Progress.Done, "/", e.Progress.Total))
	case e.Progress != nil:
		parts = append(parts, fmt.Sprint(e.Progress.Done))
	case e.Gap != nil && e.Gap.Missed > 0:
		parts = append(parts, termtext.Count(e.Gap.Missed, "event was", "events were")+" missed")
	case e.Gap != nil:
		parts = append(parts, "the cursor is from another life of the worker")
	case e.Snapshot != nil:
		parts = append(parts,
			termtext.Count(len(e.Snapshot.Operations)+e.Snapshot.Omitted, "operation is", "operations are")+" open")
	}
	if e.Reason != "" {
		parts = append(parts, "["+e.Reason+"]")
	}
	return termtext.Line{
		termtext.Dim.Of(e.Time.Local().Format("15:04:05.000 ")),
		severityStyles[e.Severity].Of(termtext.Pad(e.Kind, 26) + " "),
		termtext.Text(strings.Join(append(parts, e.Summary), " ")),
	}
}
