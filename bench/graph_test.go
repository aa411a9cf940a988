package bench

import (
	"runtime/debug"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAGraphStepDoesNotAllocate(t *testing.T) {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector allocates")
	}
	r, err := newBareRuntime(128, 100)
	require.NoError(t, err)
	require.Zero(t, testing.AllocsPerRun(10, func() { _, err = r.steps(t.Context()) }))
	require.NoError(t, err)
}

func BenchmarkGraphStep(b *testing.B) {
	for _, batch := range []int{16, 128, 1024} {
		b.Run(strconv.Itoa(batch), func(b *testing.B) {
			r, err := newBareRuntime(batch, 0)
			require.NoError(b, err)
			b.ResetTimer()
			for i := 0; i < b.N; i += 8 {
				_, err = r.steps(b.Context())
			}
			require.NoError(b, err)
		})
	}
}
