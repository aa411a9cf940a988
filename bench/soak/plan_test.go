package soak

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var fullLayout = layout{pool: true, python: true}

func plan(seed uint64, rounds int) (all [][][]fault) {
	p := newPlanner(seed, fullLayout.parts())
	for range rounds {
		all = append(all, p.round(longestRound))
	}
	return all
}

func TestTheSeedAloneChoosesTheFaults(t *testing.T) {
	assert.Equal(t, plan(7, 3), plan(7, 3))
	assert.NotEqual(t, plan(7, 3), plan(8, 3))
}

func TestThirtySecondsHaveEveryFaultAndSpareTheSteadyWorkers(t *testing.T) {
	parts := fullLayout.parts()
	for seed := range uint64(100) {
		seen := make(map[faultClass]bool)
		for _, round := range plan(seed, 3) {
			for i, faults := range round {
				var free time.Duration
				for _, f := range faults {
					require.GreaterOrEqual(t, f.at, free)
					free = f.at + f.lasts
					require.LessOrEqual(t, free, longestRound)
					if seen[faultClass{parts[i].role, f.kind}] = true; parts[i].role == workerRole && !parts[i].site.killable {
						require.Equal(t, stop, f.kind)
					}
				}
			}
		}
		require.Len(t, seen, 9*4, "seed %d", seed)
	}
}

func TestTwentyMinutesHaveThreeThousandFaults(t *testing.T) {
	var count int
	for _, round := range plan(1, 120) {
		for _, faults := range round {
			count += len(faults)
		}
	}
	assert.Greater(t, count, 3000)
}
