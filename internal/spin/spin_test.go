package spin

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// play gives a spinner yields of one length, with gaps between them, and returns how often it paused.
func play(s *Spinner, clock *Moment, yields int, took, gap time.Duration) (pauses int) {
	for range yields {
		*clock = max(*clock+Moment(gap), s.notBefore) + Moment(took)
		s.waits++
		s.noteYield(*clock, took)
		if s.notBefore > *clock {
			pauses++
		}
	}
	return pauses
}

func TestYieldsThinOutOnlyWhileNoOtherThreadTakesTheCore(t *testing.T) {
	var s Spinner
	var clock Moment
	play(&s, &clock, 100, time.Microsecond, 0)
	require.Equal(t, maxAlone, s.alone)
	play(&s, &clock, 1, 5*time.Microsecond, 0)
	play(&s, &clock, aloneAfter-1, time.Microsecond, 0)
	require.Negative(t, s.alone, "in another group, a yield may not switch although a thread is waiting")
}

func TestPollingPausesBesideAThreadThatComputes(t *testing.T) {
	for name, took := range map[string]time.Duration{"copies": 150 * time.Microsecond, "a busy loop": 3 * time.Millisecond} {
		var s Spinner
		var clock Moment
		require.NotZero(t, play(&s, &clock, 40, took, took), name)
		play(&s, &clock, 400, took, took)
		require.Equal(t, longestPause, s.pause, name)

		play(&s, &clock, goodWaits+1, 5*time.Microsecond, 20*time.Microsecond)
		for play(&s, &clock, 1, took, took) == 0 {
		}
		require.Equal(t, firstPause, s.pause, name)
	}
}

func TestARareSlowYieldDoesNotPausePolling(t *testing.T) {
	var s Spinner
	var clock Moment
	require.Zero(t, play(&s, &clock, 1000, time.Millisecond, 10*time.Millisecond))
}

func TestAPausedSpinnerDoesNotPoll(t *testing.T) {
	s := Spinner{notBefore: Now() + Moment(time.Hour)}
	require.False(t, s.Try(func() bool { return true }))
}

func TestOnlyHalfOfTheProcessorsMayBlock(t *testing.T) {
	var inside, all sync.WaitGroup
	release := make(chan struct{})
	for range maxBlocked() {
		inside.Add(1)
		all.Go(func() {
			Block(func() {
				inside.Done()
				<-release
			})
		})
	}
	inside.Wait()
	Block(func() { t.Error("one too many has blocked") })
	close(release)
	all.Wait()
	require.Zero(t, blocked.Load())
}
