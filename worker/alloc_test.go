//go:build !race

// The race detector makes pools forget, and so allocate.

package worker_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/native/fake"
	"github.com/tensorferry/tensorferry/worker"
)

func TestNoAllocationPerTensor(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	a := startOnGPU(t)
	b := start(t, worker.Config{Name: "b", Dir: a.dir})
	for address, consumer := range map[string]*client.Client{"a/in": a.dial(), "b/in": b.dial()} {
		allocations := func(count int) float64 {
			device, _ := a.onDevice(count, 64, 128)
			pass := func() {
				receipt := a.Start(a.ctx, to(address, device...))
				pass, err := consumer.Recv(a.ctx, "in")
				require.NoError(t, err)
				require.NoError(t, pass.Close())
				require.NoError(t, receipt.Done(a.ctx))
			}
			// Timers allocate too, and more of them fire in a run that is slow.
			return min(testing.AllocsPerRun(20, pass), testing.AllocsPerRun(20, pass), testing.AllocsPerRun(20, pass))
		}
		large, small := allocations(4096), allocations(256)
		require.InDelta(t, small, large, 16, "to %s", address)
		require.Less(t, small, 200.0, "to %s", address)
	}
}
