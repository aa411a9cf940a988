package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func cacheCommand() *cobra.Command {
	return group("cache", "List and clear this host's caches", cacheListCommand(), cacheClearCommand())
}

// cachePart is one worker's part of a cache.
type cachePart struct {
	Worker string `json:"worker"`
	wire.NamedCacheStatus
}

// findCaches returns the parts of the host's caches by name, and an error for each worker that did not tell of its own.
func findCaches(ctx context.Context, dir *rundir.Dir) (parts []cachePart, silent error) {
	parts = []cachePart{}
	for _, w := range survey.All(ctx, dir) {
		if w.Status != nil {
			parts = append(parts, partsOf(w.Status)...)
		} else if w.State != survey.StateDead {
			silent = errors.Join(silent, fmt.Errorf("worker %q is %s, and is left out: %s", w.Name, w.State, w.Error))
		}
	}
	slices.SortStableFunc(parts, func(a, b cachePart) int { return strings.Compare(a.Name, b.Name) })
	return parts, silent
}

func partsOf(s *wire.Status) (parts []cachePart) {
	for _, c := range s.Cache.Caches {
		parts = append(parts, cachePart{s.Name, c})
	}
	return parts
}

const cacheTitles = "CACHE\tWORKER\tENTRIES\tIN MEMORY\tON DISK\tHITS\tMISSES\tEVICTIONS"

func printCacheParts(t table, parts []cachePart) {
	for _, p := range parts {
		t.row("%s\t%s\t%d\t%s\t%s\t%d\t%d\t%d",
			p.Name, p.Worker, p.Entries, units.Size(p.Bytes), units.Size(p.DiskBytes), p.Hits, p.Misses, p.Evictions)
	}
}

func cacheListCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "Show each worker's part of each cache",
		Args:  cobra.NoArgs,
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, _ []string) error {
			parts, silent := findCaches(cmd.Context(), dir)
			err := show(asJSON, parts, func(parts []cachePart) error {
				if len(parts) == 0 && silent == nil {
					return printLine("no worker in " + dir.Path() + " has a cache")
				}
				t := newTable()
				t.head(len(parts), cacheTitles)
				printCacheParts(t, parts)
				return t.Flush()
			})
			return interrupted(cmd, errors.Join(err, silent))
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func cacheClearCommand() *cobra.Command {
	var c connection
	cmd := &cobra.Command{
		Use:   "clear CACHE",
		Short: "Remove a cache's entries from this host; their readers keep their views",
		Args:  cobra.ExactArgs(1),
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, args []string) error {
			if err := wire.CheckName("cache", args[0]); err != nil {
				return usage(err)
			}
			return interrupted(cmd, c.clearCache(cmd, dir, args[0]))
		}),
	}
	c.addTimeout(cmd)
	return cmd
}

// clearCache asks every worker that has a part, because a worker passes the call on only to those that it knows of.
func (c *connection) clearCache(cmd *cobra.Command, dir *rundir.Dir, name string) error {
	parts, failed := findCaches(cmd.Context(), dir)
	parts = slices.DeleteFunc(parts, func(p cachePart) bool { return p.Name != name })
	if len(parts) == 0 {
		return errors.Join(fmt.Errorf("found no cache %q; `tensorferry cache list` shows this host's", name), failed)
	}
	ctx, cancel := c.bounded(cmd)
	defer cancel()
	total := 0
	for _, p := range parts {
		cleared, err := clearThrough(ctx, p.Worker, name)
		total += cleared
		failed = errors.Join(failed, c.explain(cmd, err))
	}
	if failed != nil {
		return errors.Join(fmt.Errorf("cache %q may still have entries", name), failed)
	}
	return printLine(fmt.Sprintf("cleared %s from %s", termtext.Count(total, "entry", "entries"), name))
}

func clearThrough(ctx context.Context, worker, cache string) (int, error) {
	conn, err := client.Dialer{Name: "tensorferry cache clear"}.Dial(ctx, worker)
	if err != nil {
		return 0, err
	}
	defer func() { _ = conn.Close() }()
	return conn.Cache(cache).Clear(ctx)
}
