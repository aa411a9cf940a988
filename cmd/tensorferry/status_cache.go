package main

import (
	"cmp"
	"strings"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/units"
)

// printCache prints nothing for a worker that has had no weights.
func printCache(t table, s *client.Status) {
	c, size := s.Cache, units.Size
	if len(c.Weights)+len(c.Downloads)+len(c.Faults) == 0 && c.Pulls+c.Borrows == 0 {
		return
	}
	t.row("\ncache: %s of %s used; %d pulled, %d borrowed, %d evicted, %d corrupt", size(c.UsedBytes), size(c.BudgetBytes), c.Pulls, c.Borrows, c.Evictions, c.Corrupt)
	for _, fault := range c.Faults {
		t.row("  %s", fault)
	}
	if len(c.Weights) > 0 {
		t.row("\nWEIGHTS\tBYTES\tFROM\tHELD")
	}
	for _, w := range c.Weights {
		t.row("%s\t%s\t%s\t%t", w.Hash, size(w.Bytes), cmp.Or(w.From, "(put)"), w.Held)
	}
	if len(c.Downloads) > 0 {
		t.row("\nDOWNLOAD\tSTATE\tFROM\tDONE\tRUNNERS")
	}
	for _, d := range c.Downloads {
		t.row("%s\t%s\t%s\t%s of %s\t%s", d.Hash, d.State, cmp.Or(d.From, "-"), size(d.DoneBytes), size(d.TotalBytes), strings.Join(d.Runners, ", "))
	}
}
