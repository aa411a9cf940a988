package bench

import (
	"context"
	"runtime"
	"slices"
	"time"
)

// A trial does some whole number of repetitions of what is measured, and
// returns how many.
type trial func(context.Context) (int, error)

// series is the repetitions a second of each round.
type series []float64

// run adds a round of whole trials that lasts at least d.
func (s *series) run(ctx context.Context, d time.Duration, t trial) error {
	total, start := 0, time.Now()
	for total == 0 || time.Since(start) < d {
		n, err := t(ctx)
		if err != nil {
			return err
		}
		total += n
	}
	*s = append(*s, float64(total)/time.Since(start).Seconds())
	return ctx.Err()
}

func (s series) median() float64 { return quantile(s, 0.5) }

// spread returns the distance between the quartiles, as a share of the median.
func (s series) spread() float64 { return (quantile(s, 0.75) - quantile(s, 0.25)) / s.median() }

// quantile returns the value that the fraction q of values are below.
func quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(values))[min(int(q*float64(len(values))), len(values)-1)]
}

// allocations returns those of a trial: the least of several tries, since other goroutines allocate too.
func allocations(ctx context.Context, t trial) (uint64, error) {
	least := ^uint64(0)
	for range 5 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		if _, err := t(ctx); err != nil {
			return 0, err
		}
		runtime.ReadMemStats(&after)
		least = min(least, after.Mallocs-before.Mallocs)
	}
	return least, nil
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// schedule is how long things are measured.
type schedule struct {
	rounds int
	round  time.Duration // the least that one lasts
	limit  time.Duration // after this long, no more rounds begin
}

// alternate runs trials in turns, so that what disturbs the machine disturbs them
// all. The first round is not counted: it fills the arena and makes the
// mappings. Its latencies are dropped from the path, unless that is nil.
func (s schedule) alternate(ctx context.Context, through path, trials ...trial) ([]series, error) {
	all := make([]series, len(trials))
	start := time.Now()
	for round := 0; round <= s.rounds && (round < 3 || time.Since(start) < s.limit); round++ {
		for i, t := range trials {
			if err := all[i].run(ctx, s.round, t); err != nil {
				return nil, err
			}
		}
		if round == 0 {
			clear(all)
		}
		if round == 0 && through != nil {
			if _, err := through.latencies(ctx); err != nil {
				return nil, err
			}
		}
	}
	return all, nil
}
