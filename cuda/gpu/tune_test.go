package gpu

import (
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native/fake"
)

// pathOf runs a pass, checks that it took one sync, and returns its path.
func pathOf(t *testing.T, d *Device, pass func([]cuda.Copy) error, copies []cuda.Copy) cuda.Path {
	t.Helper()
	before := d.Stats()
	require.NoError(t, pass(slices.Clone(copies)))
	after := d.Stats()
	require.Equal(t, before.Syncs+1, after.Syncs)
	for p := range after.Passes {
		if after.Passes[p] == before.Passes[p]+1 {
			return cuda.Path(p)
		}
	}
	t.Fatal("the pass was not counted")
	return 0
}

func tuned(t *testing.T, path string) *Device {
	t.Helper()
	d := openDevice(t)
	require.NoError(t, d.Tune(path))
	require.Zero(t, d.Stats())
	return d
}

// moveBothWays is roundTrip for any path. It returns the paths taken.
func moveBothWays(t *testing.T, d *Device, host []byte, size int) []cuda.Path {
	t.Helper()
	stride := size + 3
	data := random(len(host) / size * stride)
	device := upload(t, d, data)
	copies := strided(host, size, device, stride)
	down := pathOf(t, d, d.ToHost, copies)
	sameBytes(t, gather(data, size, stride), host)

	copy(host, random(len(host)))
	up := pathOf(t, d, d.ToDevice, copies)
	for i, c := range copies {
		copy(data[i*stride:], c.Host)
	}
	sameBytes(t, data, download(t, d, device, len(data)))
	return []cuda.Path{down, up}
}

func download(t *testing.T, d *Device, device cuda.Ptr, size int) []byte {
	t.Helper()
	data := make([]byte, size)
	require.NoError(t, d.ToHost([]cuda.Copy{{Host: data, Device: device}}))
	return data
}

func both(p cuda.Path) []cuda.Path { return []cuda.Path{p, p} }

func TestForcedPaths(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	for _, path := range allPaths {
		t.Run(path.String(), func(t *testing.T) {
			if openDevice(t).isOff(path) {
				t.Skip("the driver lacks it")
			}
			d := tuned(t, path.String())
			require.Equal(t, path.String(), d.Info().CopyPath)
			d.host.chunkSize = testChunk
			host := pinned(t, d, 10*testChunk)
			for _, c := range [][2]int{{3, 1}, {3000, 17}, {40, 8 << 10}, {2, maxJob + 1001}} {
				require.Equal(t, both(path), moveBothWays(t, d, host[5:][:c[0]*c[1]], c[1]))
			}
		})
	}
}

func TestPackingTakesOneCopyForEachRound(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := tuned(t, "packed")
	const size = scratchSize/8 + 5
	host := pinned(t, d, 9*size)
	moveBothWays(t, d, host, size)

	device := alloc(t, d, 10*size)
	require.EqualValues(t, 2, cost(t, d, d.ToHost, strided(host[:256*100], 100, device, 200)).Copies, "a launch and a copy")
	require.EqualValues(t, 4, cost(t, d, d.ToHost, strided(host, size, device, size+1)).Copies)
}

func TestKernelsLeaveSomeMemoryToTheCopyEngine(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	exporter := fake.NewExporter(t, exported)
	for _, path := range []string{"kernel", "packed"} {
		d := tuned(t, path)
		base, _ := importAll(t, d, exporter)
		host := pinned(t, d, 4096)
		require.Contains(t, enginePaths, pathOf(t, d, d.ToHost, strided(host, 64, base, 128)))
		rows := pattern(t, 1, dims{64, 64}, dims{128, 1})
		require.Contains(t, enginePaths, pathOf(t, d, d.ToHost, []cuda.Copy{{Host: host, Device: base, Pattern: rows}}))
		require.Subset(t, enginePaths, moveBothWays(t, d, make([]byte, 4096), 64))
	}
}

func TestKernelPassesDoNotAllocate(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	for _, path := range []string{"kernel", "packed"} {
		d := tuned(t, path)
		copies := strided(pinned(t, d, 4096), 64, alloc(t, d, 8192), 128)
		copies[0].Pattern = pattern(t, 1, dims{8, 8}, dims{1, 8})
		pass := func() {
			if err := d.ToHost(copies); err != nil {
				t.Fatal(err)
			}
		}
		for range laneCount {
			pass()
		}
		require.Zero(t, testing.AllocsPerRun(10, pass))
	}
}

func TestCalibration(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	for _, mode := range []string{"auto", "all"} {
		d := tuned(t, mode)
		info := d.Info()
		t.Logf("%s: %s", mode, info.CopyPath)
		require.NotContains(t, strings.Join(info.Warnings, "\n"), "switched off")
		paths := moveBothWays(t, d, pinned(t, d, 64<<10), 1<<10)
		if mode == "auto" {
			require.Subset(t, enginePaths, paths)
			require.Zero(t, d.kernels.mover, "the kernels were loaded")
		}
		if !fake.OnRealDriver() {
			require.Equal(t, "batch", info.CopyPath)
		}
	}

	// Tune does not time the fake. Whatever wins, the bytes must be right.
	d := tuned(t, "loop")
	won, err := d.timePaths([]cuda.Path{cuda.PathLoop, cuda.PathBatch})
	require.NoError(t, err)
	d.tuning.Store(won)
	moveBothWays(t, d, pinned(t, d, 64<<10), 1<<10)
	require.ErrorContains(t, d.Tune("fast"), "the choices are")
}

func TestPackingNeedsNeighboursOnTheHost(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := tuned(t, "packed")
	d.tuning.Store(inOrder([]cuda.Path{cuda.PathPacked, cuda.PathLoop}, false))
	copies := strided(pinned(t, d, 4096), 64, alloc(t, d, 8192), 128)
	require.Equal(t, cuda.PathPacked, pathOf(t, d, d.ToHost, copies))
	require.Equal(t, cuda.PathMerged, pathOf(t, d, d.ToHost, copies[:1]))
	slices.Reverse(copies)
	require.Equal(t, cuda.PathLoop, pathOf(t, d, d.ToHost, copies))
}

func TestBrokenPathsAreSwitchedOff(t *testing.T) {
	for name, c := range map[string]struct {
		fail              fake.Failure
		path, cause, used string
	}{
		"batch does nothing":   {fake.Failure{Symbol: "cuMemcpyBatchAsync_v2"}, "batch", "wrong bytes", "loop"},
		"batch fails":          {fake.Failure{Symbol: "cuMemcpyBatchAsync_v2", Code: invalidValue}, "batch", "INVALID_VALUE", "loop"},
		"gather does nothing":  {fake.Failure{Symbol: "cuLaunchKernel", Nth: 1}, "kernel", "wrong bytes", "batch"},
		"scatter does nothing": {fake.Failure{Symbol: "cuLaunchKernel", Nth: 4}, "packed", "wrong bytes", "batch"},
		"old driver":           {fake.Failure{Symbol: "cuModuleLoadData", Code: 222}, "kernel", "needs CUDA 12.0", "batch"},
	} {
		t.Run(name, func(t *testing.T) {
			if !fake.Rerun(t, fake.Options{Fail: []fake.Failure{c.fail}}) {
				return
			}
			d := tuned(t, "all")
			require.Equal(t, c.used, d.Info().CopyPath)
			require.Contains(t, strings.Join(d.Info().Warnings, "\n"), c.cause)
			require.ErrorContains(t, d.Tune(c.path), c.cause)
			roundTrip(t, d, 8, 100)
			transposeBothWays(t, d, pinned(t, d, 4096))
		})
	}
}

func TestTuneReportsALostGPU(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Fail: []fake.Failure{{Symbol: "cuLaunchKernel", Code: illegalAddress}}}) {
		return
	}
	d, err := Open(0)
	require.NoError(t, err)
	require.ErrorIs(t, d.Tune("all"), cuda.ErrDeviceLost)
	require.ErrorIs(t, d.Close(), cuda.ErrDeviceLost)
}

func TestKernelsWithoutHostPointers(t *testing.T) {
	if !fake.Rerun(t, fake.Options{NoHostPointers: true}) {
		return
	}
	require.ErrorContains(t, openDevice(t).Tune("batch"), "host's address")
	for _, path := range allPaths[2:] {
		d := tuned(t, path.String())
		require.Equal(t, both(path), moveBothWays(t, d, pinned(t, d, 4096), 64))
	}
}

func TestNUMANode(t *testing.T) {
	if !fake.Rerun(t, fake.Options{NUMANode: new(3)}) {
		return
	}
	require.Equal(t, 3, openDevice(t).Info().NUMANode)
	root := fstest.MapFS{"sys/bus/pci/devices/0000:3b:00.0/numa_node": {Data: []byte("1\n")}}
	for busID, want := range map[string]int{"0000:3B:00.0": 1, "00000000:3B:00.0": 1, "0000:3C:00.0": -1, "": -1} {
		require.Equal(t, want, numaNode(root, -1, busID), busID)
	}
}
