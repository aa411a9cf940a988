package bench

import (
	"context"
	"slices"
	"time"
)

// series is the passes a second of each round.
type series []float64

// run adds a round of whole rotations that lasts at least d.
func (s *series) run(ctx context.Context, d time.Duration, rotate func(context.Context) (passes int, err error)) error {
	total, start := 0, time.Now()
	for total == 0 || time.Since(start) < d {
		passes, err := rotate(ctx)
		if err != nil {
			return err
		}
		total += passes
	}
	*s = append(*s, float64(total)/time.Since(start).Seconds())
	return ctx.Err()
}

// quantile returns the value that the fraction q of values are below.
func quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(values))[min(int(q*float64(len(values))), len(values)-1)]
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
