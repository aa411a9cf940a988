package wait

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestSleepEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	require.True(t, Sleep(ctx, time.Microsecond))
	cancel()
	require.False(t, Sleep(ctx, time.Hour))
}

func TestWakeLeavesOneValueAndNeverBlocks(t *testing.T) {
	c := make(chan struct{}, 1)
	Wake(c)
	Wake(c)
	require.Len(t, c, 1)
}
