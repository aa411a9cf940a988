package runners

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAGroupsDelayDoublesBetweenItsBounds(t *testing.T) {
	var g group
	now := time.Now()
	next := func(shortest time.Duration) time.Duration {
		g.backOff(shortest, now)
		return g.resting.Sub(now)
	}
	require.Equal(t, reviewEvery, next(reviewEvery))
	require.Equal(t, 2*reviewEvery, next(reviewEvery))
	require.Equal(t, firstBackoff, next(firstBackoff))
	require.Equal(t, 2*firstBackoff, next(reviewEvery))
	for range 10 {
		next(firstBackoff)
	}
	require.Equal(t, maxBackoff, next(firstBackoff))
}
