package gpu

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native/fake"
)

const exported = 2 << 20

func importAll(t *testing.T, d *Device, from *fake.Exporter) (cuda.Ptr, cuda.Event) {
	t.Helper()
	base, size, err := d.Import(from.Memory)
	require.NoError(t, err)
	require.EqualValues(t, exported, size)
	event, err := d.ImportEvent(from.Event)
	require.NoError(t, err)
	return base, event
}

// holds reports whether pieces from all over an import are all of one value.
func holds(t *testing.T, d *Device, base cuda.Ptr, host []byte, value byte) bool {
	t.Helper()
	require.NoError(t, d.ToHost(strided(host, len(host)/16, base, exported/16)))
	return bytes.Count(host, []byte{value}) == len(host)
}

func TestImportedEventOrdersCopiesAfterAnotherProcess(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	exporter, d := fake.NewExporter(t, exported), openDevice(t)
	base, event := importAll(t, d, exporter)
	defer event.Release()
	host := pinned(t, d, 4096)
	require.NoError(t, event.Wait(t.Context()), "an event that was never recorded is done")
	require.True(t, holds(t, d, base, host, 0))

	for value := byte(1); value <= 10; value++ {
		exporter.Fill(time.Millisecond, value)
		var wg sync.WaitGroup
		for range 3 {
			wg.Go(func() { assert.NoError(t, event.Wait(t.Context())) })
		}
		wg.Wait()
		require.True(t, holds(t, d, base, host, value), "round %d", value)
	}

	stale := false
	for value := byte(11); value < 30 && !stale; value++ {
		exporter.Fill(50*time.Millisecond, value)
		stale = !holds(t, d, base, host, value)
	}
	require.True(t, stale, "without the event a pass should see old bytes, or this test proves nothing")
}

func TestImportsAreCounted(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	exporter, d := fake.NewExporter(t, exported), openDevice(t)
	base, _ := importAll(t, d, exporter)
	again, _, err := d.Import(exporter.Memory)
	require.NoError(t, err)
	require.Equal(t, base, again)
	require.Equal(t, 1, d.Stats().Imports)

	require.NoError(t, d.CloseImport(base))
	require.True(t, holds(t, d, base, pinned(t, d, 4096), 0))
	require.NoError(t, d.CloseImport(base))
	require.Zero(t, d.Stats().Imports)
	require.ErrorIs(t, d.CloseImport(base), errNotImported)
}

func TestImportOutlivesItsExporter(t *testing.T) {
	if !fake.Rerun(t, fake.Options{}) {
		return
	}
	exporter, d := fake.NewExporter(t, exported), openDevice(t)
	base, event := importAll(t, d, exporter)
	exporter.Fill(0, 7)
	require.NoError(t, event.Wait(t.Context()))
	exporter.Fill(time.Hour, 8)
	exporter.Kill()

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, event.Wait(ctx), context.DeadlineExceeded)
	require.True(t, holds(t, d, base, make([]byte, 4096), 7))

	require.NoError(t, d.Close())
	require.Equal(t, 1, fake.Calls(t, "cuIpcCloseMemHandle"))
	event.Release()
	require.Equal(t, 1, fake.Calls(t, "cuEventDestroy_v2"))
}

func TestBadHandlesHarmNothing(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Devices: 2}) {
		return
	}
	exporter, d := fake.NewExporter(t, exported), openDevice(t)
	refused := func(d *Device, h cuda.Handle, want string) {
		t.Helper()
		_, _, err := d.Import(h)
		require.ErrorContains(t, err, want)
		require.Zero(t, d.Stats().Imports)
	}
	second, err := Open(1)
	require.NoError(t, err)
	refused(second, exporter.Memory, "PEER_ACCESS_UNSUPPORTED")
	require.NoError(t, second.Close())

	own, err := d.ctx.Export(uint64(alloc(t, d, 8)))
	require.NoError(t, err)
	refused(d, own, "INVALID_CONTEXT")
	refused(d, cuda.Handle{}, "INVALID_VALUE")
	refused(d, exporter.Event, "INVALID_HANDLE")
	_, err = d.ImportEvent(exporter.Memory)
	require.ErrorContains(t, err, "INVALID_HANDLE")
	exporter.Kill()
	refused(d, exporter.Memory, "INVALID_HANDLE")
	roundTrip(t, d, 4, 100)
}

func TestDriverWithoutIPC(t *testing.T) {
	if !fake.Rerun(t, fake.Options{NoIPC: true}) {
		return
	}
	d := openDevice(t)
	_, _, err := d.Import(cuda.Handle{})
	require.ErrorIs(t, err, errors.ErrUnsupported)
	_, err = d.ImportEvent(cuda.Handle{})
	require.ErrorIs(t, err, errors.ErrUnsupported)
}
