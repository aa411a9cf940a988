package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/units"
)

func statusCommand() *cobra.Command {
	var c connection
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "status --worker NAME",
		Short: "Show a worker's device, arena, channels, keys and holders",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return c.with(cmd, func(ctx context.Context, conn *client.Client) error {
				status, err := conn.Status(ctx)
				if err != nil {
					return err
				}
				if asJSON {
					return printJSON(status)
				}
				return printStatus(status)
			})
		},
	}
	c.addFlags(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// table prints aligned columns to standard output.
type table struct{ *tabwriter.Writer }

func newTable() table { return table{tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)} }

func (t table) row(format string, args ...any) {
	_, _ = fmt.Fprintln(t, printable(fmt.Sprintf(format, args...))) // Flush reports errors
}

func printStatus(s *client.Status) error {
	t, size := newTable(), units.Size
	t.row("worker\t%s, pid %d, %s", s.Name, s.PID, s.State)
	t.row("device\t%s: %s", s.Device.Kind, s.Device.Name)
	if d := s.Device; d.UUID != "" {
		t.row("\t%s, %s, CUDA %s", d.UUID, size(d.MemoryBytes), d.Driver)
		if d.PCIe != "" {
			t.row("\tPCIe %s, at best %s", d.PCIe, d.MaxPCIe)
		}
		t.row("pinned\t%s, and %s not", size(d.PinnedBytes), size(d.UnpinnedBytes))
	}
	t.row("copies\t%s", s.Device.CopyPath)
	a := s.Arena
	t.row("arena\t%s used, %s lent, %s spilled; %s mapped of %s; largest free run %s",
		size(a.UsedBytes), size(a.LentBytes), size(a.SpilledBytes), size(a.CapacityBytes), size(a.LimitBytes), size(a.LargestFreeBytes))
	t.row("staged\t%d passes, %s, %d device syncs", s.PassesStaged, size(int64(s.BytesStaged)), s.DeviceSyncs)
	t.row("now\t%d tensors, %d clients, %d waiting sends", s.Tensors, s.Clients, s.WaitingSends)
	if len(s.Peers) > 0 {
		t.row("peers\t%s", strings.Join(s.Peers, ", "))
	}
	for _, warning := range s.Warnings {
		t.row("warning\t%s", warning)
	}
	if len(s.Channels) > 0 {
		t.row("\nCHANNEL\tWAITING\tBYTES\tOLDEST\tUNFINISHED\tCONSUMERS")
	}
	for _, c := range s.Channels {
		t.row("%s\t%d\t%s\t%.1fs\t%d\t%d", c.Name, c.Depth, size(c.Bytes), c.OldestAgeSeconds, c.Unfinished, c.Consumers)
	}
	if len(s.Keys) > 0 {
		t.row("\nKEY\tTENSORS\tBYTES\tAGE")
	}
	for _, k := range s.Keys {
		t.row("%s\t%d\t%s\t%.1fs", k.Name, k.Tensors, size(k.Bytes), k.AgeSeconds)
	}
	if len(s.Holders) > 0 {
		t.row("\nHOLDER\tTENSORS\tBYTES\tOLDEST")
	}
	for _, h := range s.Holders {
		t.row("%s\t%d\t%s\t%.1fs", h.Name, h.Tensors, size(h.Bytes), h.AgeSeconds)
	}
	return t.Flush()
}
