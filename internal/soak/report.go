package soak

import (
	"fmt"
	"slices"

	"github.com/tensorferry/tensorferry/internal/units"
)

// Report is what `tensorferry bench soak --json` prints.
type Report struct {
	Seed    uint64  `json:"seed"`
	Seconds float64 `json:"seconds"` // with the rests

	// Passes counts those accepted, once for each destination.
	Passes      int   `json:"passes"`
	Bytes       int64 `json:"bytes"`
	Faults      int   `json:"faults"`
	Corrupted   int   `json:"corrupted"` // checks that failed
	Lost        int   `json:"lost"`      // without a report
	LeakedBytes int64 `json:"leaked_bytes"`
	// Broken describes the first promises that broke. If it is empty, all held.
	Broken []string `json:"broken"`

	Outcomes         Outcomes                  `json:"outcomes"`
	Redelivered      int                       `json:"redelivered"`
	HeldAcrossDeaths int                       `json:"held_across_deaths"` // views, verified before and after
	FaultsByRole     map[string]map[string]int `json:"faults_by_role"`     // and then by kind
	Workers          []*Worker                 `json:"workers"`
}

// Outcomes says what became of all that was sent.
type Outcomes struct {
	Passes   Tally `json:"passes"`
	Requests Tally `json:"requests"`
	Jobs     Tally `json:"jobs"`
}

// Tally divides what was accepted into the delivered, reported and abandoned. The rest is lost.
type Tally struct {
	Refused   int `json:"refused"`
	Accepted  int `json:"accepted"`
	Delivered int `json:"delivered"`
	Reported  int `json:"reported"`  // it failed, and its sender was told
	Abandoned int `json:"abandoned"` // it had cause to fail, and its sender was dead
}

// Worker is the history of one name, over all its processes.
type Worker struct {
	Name             string `json:"name"`
	Spills           bool   `json:"spills"`
	Lives            int    `json:"lives"`
	PeakSpilledBytes int64  `json:"peak_spilled_bytes"`
	PeakWaitingSends int    `json:"peak_waiting_sends"`
	// Samples has one for each rest.
	Samples []Sample `json:"samples"`
}

// Sample is a worker at rest.
type Sample struct {
	Seconds     float64 `json:"seconds"`
	MemoryBytes int64   `json:"memory_bytes"` // resident and private, so without the arena
	OpenFiles   int64   `json:"open_files"`
}

func (o *Outcomes) of(to string) *Tally {
	switch to {
	case toGraph:
		return &o.Requests
	case toJobs:
		return &o.Jobs
	}
	return &o.Passes
}

func (r *Report) breakf(format string, args ...any) {
	const shown = 20
	if len(r.Broken) < shown {
		r.Broken = append(r.Broken, fmt.Sprintf(format, args...))
	}
}

func (r *Report) addFault(role role, kind faultKind) {
	if r.FaultsByRole[string(role)] == nil {
		r.FaultsByRole[string(role)] = map[string]int{}
	}
	r.FaultsByRole[string(role)][string(kind)]++
	r.Faults++
}

// What a worker may gain between the third quarter of a run and the last. By
// half-time of a long run its bounded histories, of jobs and events, are full.
const (
	memorySlack = 8 << 20
	filesSlack  = 8
	minSamples  = 12
)

func (r *Report) checkGrowth() {
	for _, w := range r.Workers {
		if len(w.Samples) < minSamples {
			continue
		}
		if before, after := w.medians(func(s Sample) int64 { return s.MemoryBytes }); after > before+memorySlack {
			r.breakf("the memory of worker %s still grows: from %s to %s", w.Name, units.Size(before), units.Size(after))
		}
		if before, after := w.medians(func(s Sample) int64 { return s.OpenFiles }); after > before+filesSlack {
			r.breakf("the open files of worker %s still grow: from %d to %d", w.Name, before, after)
		}
	}
}

// medians returns those of the last two quarters of the samples.
func (w *Worker) medians(of func(Sample) int64) (third, last int64) {
	var values []int64
	for _, s := range w.Samples[len(w.Samples)/2:] {
		values = append(values, of(s))
	}
	median := func(v []int64) int64 { return slices.Sorted(slices.Values(v))[len(v)/2] }
	return median(values[:len(values)/2]), median(values[len(values)/2:])
}
