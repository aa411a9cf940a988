package soak

import (
	"fmt"
	"slices"

	"github.com/tensorferry/tensorferry/internal/units"
)

// Report is what `tensorferry bench soak --json` prints.
type Report struct {
	Seed    uint64  `json:"seed"`
	Hosts   int     `json:"hosts"`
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
	Entries          Entries                   `json:"entries"`
	Jobs             Jobs                      `json:"jobs"`
	Weights          Weights                   `json:"weights"`
	PythonPasses     int                       `json:"python_passes"` // that Python clients sent or received
	LinksEnded       int                       `json:"links_ended"`   // between hosts, as each worker logged them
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

// Entries counts those of the caches.
type Entries struct {
	Put              int `json:"put"`
	Matched          int `json:"matched"`
	Got              int `json:"got"` // and verified
	HeldAcrossDeaths int `json:"held_across_deaths"`
}

// Jobs counts what shows that each job ends once.
type Jobs struct {
	Attempts   int `json:"attempts"`   // that a runner began
	Supervised int `json:"supervised"` // those of them that a supervised runner began
	Prepared   int `json:"prepared"`   // jobs that named weights, and completed
	RanAgain   int `json:"ran_again"`  // jobs with several such attempts
	Compared   int `json:"compared"`   // jobs whose sender and whose pool have the same outcome
}

// Weights counts the requests for weights.
type Weights struct {
	Loaded int `json:"loaded"` // and verified
	Missed int `json:"missed"` // nobody had them, or there was no room
}

// Worker is the history of one name, over all its processes.
type Worker struct {
	Name               string `json:"name"`
	Spills             bool   `json:"spills"`
	Lives              int    `json:"lives"`
	PeakSpilledBytes   int64  `json:"peak_spilled_bytes"`
	PeakWaitingSends   int    `json:"peak_waiting_sends"`
	PeakEvictions      uint64 `json:"peak_evictions"` // of entries, in one life
	PeakCacheDiskBytes int64  `json:"peak_cache_disk_bytes"`
	PeakWeightsPulls   uint64 `json:"peak_weights_pulls"` // in one life
	PeakPulledBytes    uint64 `json:"peak_pulled_bytes"`  // from other hosts, in one life
	// Samples has one for each rest.
	Samples []Sample `json:"samples"`
}

// Sample is a worker at rest.
type Sample struct {
	Seconds     float64 `json:"seconds"`
	MemoryBytes int64   `json:"memory_bytes"` // resident and private, so without the arena
	OpenFiles   int64   `json:"open_files"`
	Jobs        int     `json:"jobs"` // that its process has owned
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

// What a worker may gain from the first half of its samples to the second.
const (
	memorySlack = 4 << 20
	filesSlack  = 8
)

// fewestSamples is how many it takes to tell whether a worker grows.
const fewestSamples = 24

// rememberedJobs is how many ended jobs a worker keeps. Until it has had that many, its memory does grow.
const rememberedJobs = 16_384

func (r *Report) checkGrowth() {
	for _, w := range r.Workers {
		var memory, files []int64
		for _, s := range w.Samples {
			files = append(files, s.OpenFiles)
			if s.Jobs > rememberedJobs {
				memory = append(memory, s.MemoryBytes)
			}
		}
		if before, after := halves(memory); after > before+memorySlack {
			r.breakf("the memory of worker %s grows: from %s to %s", w.Name, units.Size(before), units.Size(after))
		}
		if before, after := halves(files); after > before+filesSlack {
			r.breakf("the open files of worker %s grow: from %d to %d", w.Name, before, after)
		}
	}
}

// halves returns the median of each half of the values, or zeros if they are too few to tell.
func halves(values []int64) (first, second int64) {
	if len(values) < fewestSamples {
		return 0, 0
	}
	median := func(v []int64) int64 { return slices.Sorted(slices.Values(v))[len(v)/2] }
	return median(values[:len(values)/2]), median(values[len(values)/2:])
}
