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

// pace is how long things are measured.
type pace struct {
	rounds   int
	round    time.Duration // the least that one lasts
	patience time.Duration // after this long, no more rounds begin
}

// race runs trials in turns, so that what disturbs the machine disturbs them
// all. The first round is not counted: it fills the arena and makes the
// mappings. warm, unless nil, is called after it.
func (p pace) race(ctx context.Context, warm func() error, trials ...trial) ([]series, error) {
	all := make([]series, len(trials))
	for round, start := 0, time.Now(); round <= p.rounds && (round < 3 || time.Since(start) < p.patience); round++ {
		for i, t := range trials {
			if err := all[i].run(ctx, p.round, t); err != nil {
				return nil, err
			}
		}
		if round == 0 {
			if clear(all); warm != nil {
				if err := warm(); err != nil {
					return nil, err
				}
			}
		}
	}
	return all, nil
}
