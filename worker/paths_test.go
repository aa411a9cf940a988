package worker_test

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/native/fake"
	"github.com/tensorferry/tensorferry/tensor"
	"github.com/tensorferry/tensorferry/worker"
)

func TestEachCopyPathCanBeForced(t *testing.T) {
	for _, path := range []string{"batch", "loop", "kernel", "packed"} {
		t.Run(path, func(t *testing.T) {
			if !fake.OnDevice(t) {
				return
			}
			a := start(t, worker.Config{Device: "cuda:0", CopyPath: path, Arena: 40 * mib})
			device, host := a.onDevice(4096, 8192, 8192+48)
			before := a.Status()
			require.NoError(t, a.Send(a.ctx, to("a/in", device...)))
			after := a.Status()
			require.EqualValues(t, 1, after.DeviceSyncs-before.DeviceSyncs)
			require.EqualValues(t, 1, after.Device.PassesByPath[path]-before.Device.PassesByPath[path])
			a.expect(a.dial(), "in", host...)
		})
	}
}

func TestACopyPathThatCannotApplyIsRefused(t *testing.T) {
	_, err := worker.Start(worker.Config{Name: "a", Dir: t.TempDir(), Device: "cpu", CopyPath: "kernel"})
	require.ErrorContains(t, err, "needs a GPU")
	_, err = worker.Start(worker.Config{Name: "a", Dir: t.TempDir(), CopyPath: "fast"})
	require.ErrorIs(t, err, client.ErrInvalid)
}

func TestStridedDeviceTensorsArriveRowMajor(t *testing.T) {
	run := func(t *testing.T, a *rig) {
		data := random(4 * 37 * 53)
		transposed := tensor.Tensor{Name: "t", DType: tensor.F32, Shape: []int64{53, 37}, Strides: []int64{1, 53}, Data: data}
		want := tensor.Tensor{Name: "t", DType: tensor.F32, Shape: transposed.Shape, Data: make([]byte, len(data))}
		transposed.Pack(want.Data)
		transposed.Data, transposed.DevicePtr = nil, a.upload(data)
		device, host := a.onDevice(3, 100, 256)
		require.NoError(t, a.Send(a.ctx, to("a/in", append(device, transposed)...)))
		a.expect(a.dial(), "in", append(host, want)...)
	}
	t.Run("cpu", func(t *testing.T) { run(t, start(t, worker.Config{})) })
	t.Run("gpu", func(t *testing.T) {
		if fake.OnDevice(t) {
			run(t, startOnGPU(t))
		}
	})
}

func TestSegmentsArePinnedAheadOfNeed(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	a := start(t, worker.Config{Device: "cuda:0", Segment: 4 * mib})
	device, _ := a.onDevice(1, 3*mib+4096, 3*mib+4096)
	require.EqualValues(t, 4*mib, a.Status().Device.PinnedBytes)
	require.NoError(t, a.Send(a.ctx, to("a/in", device...)))
	require.Eventually(t, func() bool { return a.Status().Device.PinnedBytes == 8*mib }, waitLimit, time.Millisecond)
}

func TestAnArenaOffTheGPUsNodeShowsInStatus(t *testing.T) {
	if _, err := os.Stat("/sys/devices/system/node/node0"); err != nil {
		t.Skip("this kernel has no NUMA")
	}
	const absent = 63
	if !fake.Rerun(t, fake.Options{NUMANode: new(absent)}) {
		return
	}
	status := startOnGPU(t).Status()
	require.Equal(t, absent, *status.Device.NUMANode)
	require.EqualValues(t, 8<<20, status.Device.OffNodeBytes)
	require.Contains(t, strings.Join(status.Warnings, "\n"), "8.0 MiB of the arena is not on the GPU's NUMA node, 63")
}

func TestTheArenaIsOnTheGPUsNodeOrStatusSaysSo(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	status := startOnGPU(t).Status()
	if status.Device.NUMANode == nil {
		t.Skip("the GPU's NUMA node is not known")
	}
	maps, err := os.ReadFile("/proc/self/numa_maps")
	if err != nil {
		t.Skip(err)
	}
	onNode := false
	for line := range strings.Lines(string(maps)) {
		onNode = onNode || strings.Contains(line, "tensorferry:a") && strings.Contains(line, fmt.Sprintf(" N%d=", *status.Device.NUMANode))
	}
	require.NotEqual(t, onNode, strings.Contains(strings.Join(status.Warnings, "\n"), "NUMA"))
}

func TestAStreamOfChunksMakesNoFileOrMapping(t *testing.T) {
	a := start(t, worker.Config{})
	producer, consumer := a.dial(), a.dial()
	segments := func() (ranges [][2]uintptr, files int) {
		maps, err := os.ReadFile("/proc/self/maps")
		require.NoError(t, err)
		for line := range strings.Lines(string(maps)) {
			var r [2]uintptr
			if _, err := fmt.Sscanf(line, "%x-%x", &r[0], &r[1]); err == nil && strings.Contains(line, "memfd:tensorferry:a") {
				ranges = append(ranges, r)
			}
		}
		open, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return ranges, len(open)
	}
	var ranges [][2]uintptr
	var files int
	for i := range 2000 {
		chunk := hostTensor("chunk", random(8192))
		require.NoError(t, producer.Send(a.ctx, to("a/in", chunk)))
		pass, err := consumer.Recv(a.ctx, "in")
		require.NoError(t, err)
		if i == 0 {
			ranges, files = segments()
		}
		data := pass.At(0).Data
		at := reflect.ValueOf(data).Pointer()
		require.True(t, slices.ContainsFunc(ranges, func(r [2]uintptr) bool { return r[0] <= at && at < r[1] }))
		require.Equal(t, chunk.Data, data)
		require.NoError(t, pass.Close())
	}
	rangesAfter, filesAfter := segments()
	require.Equal(t, ranges, rangesAfter)
	require.LessOrEqual(t, filesAfter, files)
}
