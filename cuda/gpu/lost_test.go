package gpu

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	mockserver "github.com/NVIDIA/go-nvml/pkg/nvml/mock/server"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native/fake"
)

type eventSet struct {
	nvml.EventSet
	xids  chan uint64
	freed atomic.Bool
}

func newEventSet() *eventSet { return &eventSet{xids: make(chan uint64)} }

func (s *eventSet) Wait(uint32) (nvml.EventData, nvml.Return) {
	select {
	case xid := <-s.xids:
		return nvml.EventData{EventType: nvml.EventTypeXidCriticalError, EventData: xid}, nvml.SUCCESS
	case <-time.After(5 * time.Millisecond):
		return nvml.EventData{}, nvml.ERROR_TIMEOUT
	}
}

func (s *eventSet) Free() nvml.Return {
	s.freed.Store(true)
	return nvml.SUCCESS
}

func requireLost(t *testing.T, d *Device, cause string) {
	t.Helper()
	select {
	case <-d.Lost():
	case <-time.After(30 * time.Second):
		t.Fatal("Lost is still open")
	}
	require.ErrorIs(t, d.Err(), cuda.ErrDeviceLost)
	require.ErrorContains(t, d.Err(), cause)
}

func TestOnlyAStickyErrorLosesTheGPU(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Fail: []fake.Failure{
		{Symbol: "cuMemAlloc_v2", Nth: 1, Code: outOfMemory},
		{Symbol: "cuMemHostGetDevicePointer_v2", Code: illegalAddress},
	}}) {
		return
	}
	d, err := Open(0)
	require.NoError(t, err)
	_, err = d.Alloc(8)
	require.Error(t, err)
	require.NoError(t, d.Err())

	// Register does not report the failure of this call.
	require.NoError(t, d.Register(mapped(t, 4096)))
	require.ErrorIs(t, d.Close(), cuda.ErrDeviceLost)
	requireLost(t, d, "cuMemHostGetDevicePointer_v2")
}

func TestAnUnknownErrorLosesTheGPUOnlyIfItsContextIsGone(t *testing.T) {
	for name, sticky := range map[string]bool{"passing": false, "lasting": true} {
		t.Run(name, func(t *testing.T) {
			unknown := []fake.Failure{{Symbol: "cuMemAlloc_v2", Nth: 1, Code: 999}}
			if !fake.Rerun(t, fake.Options{Fail: unknown, StickyUnknown: sticky}) {
				return
			}
			d, err := Open(0)
			require.NoError(t, err)
			_, err = d.Alloc(8)
			require.ErrorContains(t, err, "CUDA_ERROR_UNKNOWN")
			require.Equal(t, sticky, errors.Is(err, cuda.ErrDeviceLost))
			require.Equal(t, sticky, d.Err() != nil)
			require.Equal(t, sticky, d.Close() != nil)
		})
	}
}

func TestAFatalXidLosesItsGPU(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Devices: 8}) {
		return
	}
	server, load := dgx()
	watched := func(ordinal int) (*Device, *eventSet) {
		d, err := open(ordinal, load)
		require.NoError(t, err)
		calls := server.Devices[7-ordinal].(*mockserver.Device).RegisterEventsCalls()
		require.Len(t, calls, 1)
		require.EqualValues(t, nvml.EventTypeXidCriticalError, calls[0].V)
		return d, calls[0].EventSet.(*eventSet)
	}
	d, set := watched(2)
	other, otherSet := watched(5)
	ptr, err := d.Alloc(8)
	require.NoError(t, err)
	pass := []cuda.Copy{{Host: make([]byte, 8), Device: ptr}}

	for _, xid := range []uint64{13, 31, 43, 45, 63, 68, 92, 94, 109, 13} {
		set.xids <- xid
	}
	require.NoError(t, d.ToHost(pass))
	event, err := d.Record(0)
	require.NoError(t, err)

	set.xids <- 79
	requireLost(t, d, "Xid 79")
	syncs := fake.Calls(t, "cuStreamSynchronize")
	require.ErrorIs(t, d.ToHost(pass), cuda.ErrDeviceLost)
	require.ErrorIs(t, d.ToDevice(pass), cuda.ErrDeviceLost)
	require.ErrorIs(t, event.Wait(t.Context()), cuda.ErrDeviceLost)
	require.Equal(t, syncs, fake.Calls(t, "cuStreamSynchronize"))
	require.NoError(t, d.Close())

	require.NoError(t, other.Close())
	require.NoError(t, other.Err())
	require.True(t, set.freed.Load() && otherSet.freed.Load())
}

func TestUnwatchedXidsShow(t *testing.T) {
	if !fake.Rerun(t, fake.Options{}) {
		return
	}
	server, load := dgx()
	board := server.Devices[7].(*mockserver.Device)
	board.RegisterEventsFunc = func(uint64, nvml.EventSet) nvml.Return { return nvml.ERROR_NOT_SUPPORTED }
	d, err := open(0, load)
	require.NoError(t, err)
	require.Len(t, d.Info().Warnings, 1)
	require.Contains(t, d.Info().Warnings[0], "Xid errors are not watched")
	require.True(t, board.RegisterEventsCalls()[0].EventSet.(*eventSet).freed.Load())
	require.NoError(t, d.Close())
}

func TestXidsOfMIGInstances(t *testing.T) {
	of := func(instance uint32) nvml.EventData {
		return nvml.EventData{EventType: nvml.EventTypeXidCriticalError, EventData: 48, GpuInstanceId: instance}
	}
	require.Error(t, fatal(of(3), nvml.SUCCESS, 3))
	require.Error(t, fatal(of(wholeBoard), nvml.SUCCESS, 3))
	require.NoError(t, fatal(of(4), nvml.SUCCESS, 3))
	require.Error(t, fatal(nvml.EventData{}, nvml.ERROR_GPU_IS_LOST, 3))
}
