package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/pool/coordinator"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/units"
)

// coordinatorGrace is how long a command waits for a coordinator that is starting.
const coordinatorGrace = 10 * time.Second

// operatorCommand makes a command that asks the coordinator of a state folder.
func operatorCommand(use, short string, args int,
	request func(args []string) (coordinator.Request, error), tell func(*coordinator.Answer) error,
) *cobra.Command {
	var state string
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.ExactArgs(args),
		RunE: func(cmd *cobra.Command, args []string) error {
			r, err := request(args)
			if err != nil {
				return usage(err)
			}
			answer, err := coordinator.Ask(cmd.Context(), state, r, coordinatorGrace)
			if err != nil {
				return err
			}
			return tell(answer)
		},
	}
	cmd.Flags().StringVar(&state, "state", "", "the state `DIR` of a coordinator on this host")
	_ = cmd.MarkFlagRequired("state")
	return cmd
}

// listingCommand is an operatorCommand that changes nothing, and has --json.
func listingCommand(
	use, short string, pick func(*coordinator.Answer) any, fill func(table, *coordinator.Answer),
) *cobra.Command {
	var asJSON bool
	nothing := func([]string) (coordinator.Request, error) { return coordinator.Request{}, nil }
	cmd := operatorCommand(use, short, 0, nothing, func(a *coordinator.Answer) error {
		if asJSON {
			return printJSON(pick(a))
		}
		t := newTable()
		fill(t, a)
		return t.Flush()
	})
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func tokenCommand() *cobra.Command {
	options := coordinator.TokenOptions{TTL: time.Hour}
	create := operatorCommand("create --state DIR", "Print a new token, with which a worker can join", 0,
		func([]string) (coordinator.Request, error) {
			if options.Uses < 1 {
				return coordinator.Request{}, fmt.Errorf("--uses must be at least 1, not %d", options.Uses)
			}
			return coordinator.Request{Create: &options}, nil
		},
		func(a *coordinator.Answer) error { return printLine(a.Token) })
	create.Flags().Var((*durationFlag)(&options.TTL), "ttl", "how long it admits workers; 0 for ever")
	create.Flags().IntVar(&options.Uses, "uses", 1, "admit `N` workers")
	create.Flags().BoolVar(&options.Reusable, "reusable", false,
		"admit any number, and let them take over the names of silent workers")
	create.MarkFlagsMutuallyExclusive("uses", "reusable")

	var id string
	revoke := operatorCommand("revoke ID|TOKEN --state DIR", "End a token, and expel the workers that it admitted", 1,
		func(args []string) (coordinator.Request, error) {
			id = cmp.Or(args[0], "?")
			if token, err := state.ParseToken(id); err == nil {
				_, id = state.Hash(token.Secret)
			}
			return coordinator.Request{Revoke: id}, nil
		},
		func(*coordinator.Answer) error { return printLine("revoked token " + id) })
	list := listingCommand("list --state DIR", "List the tokens",
		func(a *coordinator.Answer) any { return a.Tokens }, tabulateTokens)
	return group("token", "Make, list and revoke the tokens of a pool", create, list, revoke)
}

func tabulateTokens(t table, a *coordinator.Answer) {
	t.row("ID\tROLE\tUSED\tEXPIRES\tWORKERS")
	for _, g := range a.Tokens {
		used, expires := fmt.Sprint(g.Used, " of ", g.Uses), "never"
		if g.Reusable {
			used = fmt.Sprint(g.Used, ", reusable")
		}
		if g.Revoked {
			expires = "revoked"
		} else if left := time.Until(g.Expires); left > 0 {
			expires = "in " + termtext.Age(left.Seconds())
		} else if !g.Expires.IsZero() {
			expires = "expired"
		}
		var workers []string
		for _, w := range a.Status.Workers {
			if w.Token == g.ID {
				workers = append(workers, w.Name)
			}
		}
		t.row("%s\t%s\t%s\t%s\t%s", g.ID, g.Role, used, expires, strings.Join(workers, ", "))
	}
}

func clusterCommand() *cobra.Command {
	return group("cluster", "Look at a pool, and change its shared settings", clusterConfigCommand(),
		listingCommand("status --state DIR", "Show a pool's workers, devices, graphs, runners and links",
			func(a *coordinator.Answer) any { return a.Status }, tabulatePool))
}

func tabulatePool(t table, a *coordinator.Answer) {
	s := a.Status
	t.row("coordinators: %s; %s so far", strings.Join(s.Coordinators, ", "), termtext.Count(s.Index, "event", "events"))
	for _, warning := range s.Warnings {
		t.row("warning: %s", warning)
	}
	var jobs []string
	for _, state := range slices.Sorted(maps.Keys(s.Jobs)) {
		jobs = append(jobs, fmt.Sprint(s.Jobs[state], " ", state))
	}
	if len(jobs) > 0 {
		t.row("jobs: %s", strings.Join(jobs, ", "))
	}
	t.row("\nWORKER\tSTATE\tADDRESS\tVERSION\tDEVICE\tARENA\tLABELS")
	for _, w := range s.Workers {
		device, arena := "-", "-"
		if w.Profile != nil {
			device, arena = w.Profile.Device, units.Size(w.Profile.ArenaBytes)
		}
		if w.Heartbeat != nil {
			arena = units.Size(w.Heartbeat.FreeBytes) + " free of " + arena
		}
		labels := strings.Join(w.Labels, ",")
		if len(w.Posts) > 0 {
			labels = w.Posts[0].String()
		}
		t.row("%s\t%s\t%s\t%s\t%s\t%s\t%s", w.Name, w.State, w.Address, w.Software, device, arena, labels)
	}
	listWorkersBehind(t, s)
	t.head(len(s.Instances), "\nGRAPH\tSTATE\tWORKERS")
	for _, i := range s.Instances {
		state := "waiting"
		if len(i.Prior) > 0 {
			state = "replacing"
		} else if i.Active {
			state = "active"
		} else if i.Deployed {
			state = "degraded"
		}
		t.row("%s\t%s\t%s", i.Name, state, strings.Join(i.Workers, ", "))
	}
	for _, i := range s.Instances {
		for _, why := range i.Unplaced {
			t.row("%s waits: %s", i.Name, why)
		}
	}
	t.head(len(s.Runners), "\nRUNNER\tWORKER\tSTATUS")
	for _, r := range s.Runners {
		t.row("%s\t%s\t%s",
			cmp.Or(r.Name, r.Graph+"."+r.Node), r.Worker, runnerState(r.Status, r.Reason, r.DoneBytes, r.TotalBytes))
	}
	t.head(len(s.Links), "\nLINK\tDATA\tTHROUGHPUT\tROUND TRIP\tJITTER")
	for _, e := range s.Links {
		speed := "-"
		if e.BytesPerSecond > 0 {
			speed = termtext.Speed(e.BytesPerSecond)
		}
		t.row("%s to %s\t%s\t%s\t%.2f ms\t%.2f ms",
			e.From, e.To, e.Protocol, speed, 1e3*e.LatencySeconds, 1e3*e.JitterSeconds)
	}
}
