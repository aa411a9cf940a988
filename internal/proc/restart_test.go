package proc

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestDelaysDoubleUntilAProcessIsStable(t *testing.T) {
	var r restarts
	var delays []time.Duration
	for i := range 11 {
		delay, again := r.after(Exit{Status: 1}, i == 0, 0)
		require.True(t, again)
		delays = append(delays, delay)
	}
	require.Equal(t, []time.Duration{firstDelay, 2 * firstDelay, maxDelay}, []time.Duration{delays[0], delays[1], delays[10]})
	delay, _ := r.after(Exit{Status: 1}, true, stableTime)
	require.Equal(t, firstDelay, delay)
	_, again := r.after(Exit{}, true, 0)
	require.False(t, again, "a clean end is final")
}

func TestWhatWasNeverReadyIsGivenUp(t *testing.T) {
	_, again := new(restarts).after(Exit{Status: 1}, false, 0)
	require.False(t, again)
	var r restarts
	for kills := 1; kills <= earlyKills+1; kills++ {
		_, again = r.after(Exit{137, syscall.SIGKILL}, false, 0)
		require.Equal(t, kills <= earlyKills, again)
	}
}
