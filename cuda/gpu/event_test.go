package gpu

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
	"github.com/tensorferry/tensorferry/native/fake"
)

func TestEventOrdersCopiesAfterTheProducer(t *testing.T) {
	for name, count := range map[string]int{"one tensor": 1, "256 tensors": 256} {
		t.Run(name, func(t *testing.T) {
			if !fake.OnDevice(t) {
				return
			}
			const size = 256
			d := openDevice(t)
			device, host := upload(t, d, make([]byte, 2*count*size)), pinned(t, d, count*size)
			producer := fake.NewProducer(t)

			// final has a slow kernel write a new value, and reports whether a
			// pass made at once sees all of it.
			var value byte
			final := func(stall time.Duration, wait bool) bool {
				value++
				producer.Stall(stall)
				producer.Fill(uint64(device), 2*count*size, value)
				if wait {
					e, err := d.Record(cuda.Stream(producer.Stream()))
					require.NoError(t, err)
					require.NoError(t, e.Wait(t.Context()))
					e.Release()
				}
				require.NoError(t, d.ToHost(strided(host, size, device, 2*size)))
				producer.Sync()
				return bytes.Count(host, []byte{value}) == len(host)
			}

			before := d.Stats().Syncs
			for round := range 1000 {
				require.True(t, final(200*time.Microsecond, true), "round %d", round)
			}
			require.EqualValues(t, 1000, d.Stats().Syncs-before, "waiting is not a sync")

			stale := false
			for try := 0; try < 20 && !stale; try++ {
				stale = !final(20*time.Millisecond, false)
			}
			require.True(t, stale, "without the event a pass should see old bytes, or this test proves nothing")
		})
	}
}

func TestBatchReadsInStreamOrder(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	const count, size = 256, 256
	d := openDevice(t)
	device, host := upload(t, d, make([]byte, 2*count*size)), pinned(t, d, count*size)
	producer := fake.NewProducer(t)
	producer.Stall(10 * time.Millisecond)
	producer.Fill(uint64(device), 2*count*size, 7)

	var pass native.Pass
	for _, c := range strided(host, size, device, 2*size) {
		pass.Add(c.Host, uint64(c.Device), true)
	}
	_, err := d.ctx.Run(&pass, native.Stream(producer.Stream()), native.ToHost, d.Info().CopyPath == "batch")
	require.NoError(t, err)
	sameBytes(t, bytes.Repeat([]byte{7}, len(host)), host)
}

func TestSlowEventHoldsUpNobody(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := openDevice(t)
	data := random(4096)
	device, host := upload(t, d, data), pinned(t, d, len(data))
	producer := fake.NewProducer(t)
	producer.Stall(time.Second)
	slow, err := d.Record(cuda.Stream(producer.Stream()))
	require.NoError(t, err)
	defer slow.Release()

	// Recording again must not rebind the first event.
	idle, err := d.Record(0)
	require.NoError(t, err)
	require.NoError(t, idle.Wait(t.Context()))
	idle.Release()
	require.NoError(t, d.ToHost([]cuda.Copy{{Host: host, Device: device}}))
	sameBytes(t, data, host)

	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	require.ErrorIs(t, slow.Wait(ctx), context.DeadlineExceeded)
	require.NoError(t, slow.Wait(t.Context()))
}

func TestEventsAreReused(t *testing.T) {
	if !fake.Rerun(t, fake.Options{}) {
		return
	}
	d := openDevice(t)
	for range 10 {
		_, err := d.Record(0xbad)
		require.ErrorContains(t, err, "stream 0xbad: cuEventRecord: CUDA_ERROR_INVALID_HANDLE")
		e, err := d.Record(0)
		require.NoError(t, err)
		e.Release()
		require.Panics(t, e.Release)
	}
	require.Equal(t, 1, fake.Calls(t, "cuEventCreate"))
}

func TestWaitReportsAFaultedKernel(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Fail: []fake.Failure{{Symbol: "cuEventQuery", Code: illegalAddress}}}) {
		return
	}
	d, err := Open(0)
	require.NoError(t, err)
	e, err := d.Record(0)
	require.NoError(t, err)
	require.ErrorIs(t, e.Wait(t.Context()), cuda.ErrDeviceLost)
	e.Release()
	require.ErrorIs(t, d.Close(), cuda.ErrDeviceLost)
}
