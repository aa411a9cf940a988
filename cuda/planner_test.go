package cuda

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestPlannerFollowsTheMeasurements(t *testing.T) {
	// The kernel costs most to start and per byte, and nothing per copy.
	p := NewPlanner([]Path{PathBatch, PathLoop, PathKernel}, func(path Path, count, size int) time.Duration {
		require.LessOrEqual(t, count*size, MaxTrialBytes)
		return time.Duration(map[Path]int{
			PathBatch:  8000 + 1000*count + count*size/50,
			PathLoop:   2000*count + count*size/50,
			PathKernel: 20000 + count*size/25,
		}[path])
	})
	all := func(Path) bool { return true }
	pick := func(count, size int, usable func(Path) bool) Path { return p.Pick(count, int64(count*size), usable) }
	require.Equal(t, PathMerged, pick(1, 8, all))
	require.Equal(t, PathLoop, pick(3, 100, all))
	require.Equal(t, PathKernel, pick(256, 8<<10, all))
	require.Equal(t, PathKernel, pick(100_000, 8, all))
	require.Equal(t, PathBatch, pick(64, 100<<10, all))
	require.Equal(t, PathBatch, pick(32, 1<<20, all), "the loop is faster, but not by a tenth")

	noKernel := func(path Path) bool { return path != PathKernel }
	require.Equal(t, PathBatch, pick(256, 8<<10, noKernel))
	require.Equal(t, PathLoop, pick(256, 8<<10, func(Path) bool { return false }))
	require.True(t, p.Prefers(PathKernel, all))
	require.False(t, p.Prefers(PathKernel, noKernel))
	require.False(t, p.Prefers(PathPacked, all))
}
