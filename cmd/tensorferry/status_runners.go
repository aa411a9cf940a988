package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// printRunners is the part of a worker's status that is about jobs.
func printRunners(t table, s *client.Status) {
	if len(s.Runners) > 0 {
		t.row("\nRUNNER\tSERVES\tJOBS\tLABELS\tSTATUS")
	}
	for _, r := range s.Runners {
		labels := label.Profile{Labels: r.Labels, Mandatory: r.MandatoryLabels}.String()
		t.row("%s\t%s\t%d/%d\t%s\t%s", r.Name, cmp.Or(r.Channel, r.Graph, "any graph"), r.Active, r.Limit, cmp.Or(labels, "-"), runnerState(r.Status, r.Reason, r.DoneBytes, r.TotalBytes))
	}
}

func runnerState(status, reason string, done, total int64) string {
	if status == wire.RunnerDownloading {
		return fmt.Sprintf("%s, %s of %s", status, units.Size(done), units.Size(total))
	}
	return strings.TrimSuffix(status+": "+reason, ": ")
}
