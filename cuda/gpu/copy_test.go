package gpu

import (
	"bytes"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
	"github.com/tensorferry/tensorferry/native/fake"
)

// roundTrip gathers count scattered tensors and scatters new ones back. That is
// one pass each way, between a single copy up and a single copy down.
func roundTrip(t *testing.T, d *Device, count, size int) {
	t.Helper()
	data := random(2 * count * size)
	device, host := upload(t, d, data), pinned(t, d, count*size)
	want := cuda.Stats{Syncs: 1, Copies: uint64(count), Bytes: uint64(len(host))}

	require.Equal(t, want, cost(t, d, d.ToHost, strided(host, size, device, 2*size)))
	sameBytes(t, gather(data, size, 2*size), host)

	copy(host, random(len(host)))
	require.Equal(t, want, cost(t, d, d.ToDevice, strided(host, size, device, 2*size)))
	for i := range count {
		copy(data[2*i*size:], host[i*size:(i+1)*size])
	}
	back := make([]byte, len(data))
	require.NoError(t, d.ToHost([]cuda.Copy{{Host: back, Device: device}}))
	sameBytes(t, data, back)
}

func TestScatteredTensorsTakeOneSync(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := openDevice(t)
	roundTrip(t, d, 256, 8<<10)
	roundTrip(t, d, 3, 1)
	if fake.OnRealDriver() {
		roundTrip(t, d, 4096, 8<<10) // seconds under the race detector
	}
}

func TestVeryLongPassTakesOneSync(t *testing.T) {
	if fake.OnDevice(t) {
		roundTrip(t, openDevice(t), 100_000, 24)
	}
}

func TestLoopMovesTheSameBytes(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := openDevice(t)
	require.NoError(t, d.Tune("loop"))
	roundTrip(t, d, 4096, 1000)
}

func TestEveryDriverMovesTheSameBytes(t *testing.T) {
	const count = 1500 // two batches
	refuse := func(code int) fake.Options {
		return fake.Options{Fail: []fake.Failure{{Symbol: "cuMemcpyBatchAsync_v2", Code: code}}}
	}
	for name, c := range map[string]struct {
		opts    fake.Options
		v2, v1  int    // calls of the two batch symbols
		whyLoop string // empty for the batch path
	}{
		"13.0":               {opts: fake.Options{Flavour: fake.CUDA13}, v2: 4},
		"12.8":               {opts: fake.Options{Flavour: fake.CUDA12_8}, v1: 4},
		"12.4":               {opts: fake.Options{Flavour: fake.CUDA12_4}, whyLoop: "supports CUDA 12.4"},
		"no host pointers":   {opts: fake.Options{NoHostPointers: true}, whyLoop: "host's address"},
		"unsupported":        {opts: refuse(notSupported), v2: 1, whyLoop: "not supported"},
		"needs newer driver": {opts: refuse(36), v2: 1, whyLoop: "not supported"},
	} {
		t.Run(name, func(t *testing.T) {
			if !fake.Rerun(t, c.opts) {
				return
			}
			d := openDevice(t)
			roundTrip(t, d, count, 40)

			require.Equal(t, 4, fake.Calls(t, "cuStreamSynchronize"))
			require.Equal(t, c.v2, fake.Calls(t, "cuMemcpyBatchAsync_v2"))
			require.Equal(t, c.v1, fake.Calls(t, "cuMemcpyBatchAsync"))
			info := d.Info()
			warnings, single := strings.Join(info.Warnings, "\n"), 1
			if c.whyLoop == "" {
				require.Equal(t, "batch", info.CopyPath)
				require.NotContains(t, warnings, "one by one")
			} else {
				require.Equal(t, "loop", info.CopyPath)
				require.Contains(t, warnings, c.whyLoop)
				single += count
			}
			require.Equal(t, single, fake.Calls(t, "cuMemcpyDtoHAsync_v2"))
			require.Equal(t, single, fake.Calls(t, "cuMemcpyHtoDAsync_v2"))
		})
	}
}

func TestRowsTakeOneCopy(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	const rows, size = 256, 8 << 10
	d := openDevice(t)
	data := random(rows * size)
	device, host := upload(t, d, data), pinned(t, d, len(data))
	require.Equal(t, cuda.Stats{Syncs: 1, Copies: 1, Bytes: rows * size}, cost(t, d, d.ToHost, strided(host, size, device, size)))
	sameBytes(t, data, host)
}

func TestNeighbouringAllocationsAreCopiedApart(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	const count, size = 64, 8 << 10
	d := openDevice(t)
	data, host := random(count*size), pinned(t, d, count*size)
	copies, neighbours := strided(host, size, 0, 0), 0
	for i := range copies {
		copies[i].Device = upload(t, d, data[i*size:(i+1)*size])
		if i > 0 && copies[i].Device == copies[i-1].Device+size {
			neighbours++
		}
	}
	if neighbours == 0 {
		t.Skip("the driver put no two allocations side by side")
	}
	require.Equal(t, cuda.Stats{Syncs: 1, Copies: count, Bytes: count * size}, cost(t, d, d.ToHost, copies))
	sameBytes(t, data, host)
}

func TestEmptyPassTakesNoSync(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := openDevice(t)
	require.Zero(t, cost(t, d, d.ToHost, nil))
	require.Zero(t, cost(t, d, d.ToDevice, []cuda.Copy{{Host: []byte{}}, {}}))
}

func TestUnregisteredMemory(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	const count, size = 32, 4 << 10
	d := openDevice(t)
	data := random(2 * count * size)
	device, want := upload(t, d, data), gather(data, size, 2*size)

	file, err := os.Create(filepath.Join(t.TempDir(), "spill"))
	require.NoError(t, err)
	require.NoError(t, file.Truncate(count*size))
	spill, err := unix.Mmap(int(file.Fd()), 0, count*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	require.NoError(t, file.Close())
	defer func() { require.NoError(t, unix.Munmap(spill)) }()

	hosts := [][]byte{spill, make([]byte, count*size), pinned(t, d, count*size)}
	var copies []cuda.Copy
	for _, host := range hosts {
		copies = append(copies, strided(host, size, device, 2*size)...)
	}
	require.EqualValues(t, 1, cost(t, d, d.ToHost, copies).Syncs)
	for _, host := range hosts {
		sameBytes(t, want, host)
	}

	// Left on the stack, this array could move while the driver has its address.
	var local [64]byte
	require.NoError(t, d.ToHost([]cuda.Copy{{Host: local[:], Device: device}}))
	sameBytes(t, data[:len(local)], local[:])
}

func TestSteadyPassesDoNotAllocate(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	const count, size = 256, 64
	d := openDevice(t)
	copies := strided(pinned(t, d, count*size), size, alloc(t, d, 2*count*size), 2*size)
	pass := func() {
		e, err := d.Record(0)
		if err == nil {
			err = e.Wait(t.Context())
			e.Release()
		}
		if err == nil {
			err = d.ToHost(copies)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	for range laneCount {
		pass()
	}
	require.Zero(t, testing.AllocsPerRun(20, pass))
}

func TestGoroutinesOnAnyThread(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	const size = 16 << 10
	d := openDevice(t)
	var wg sync.WaitGroup
	for range 4 * laneCount {
		host, device := mapped(t, size), alloc(t, d, 2*size)
		// Each step gets a thread that ends with it, and with any context it had.
		step := func(f func() error) {
			done := make(chan error)
			go func() {
				runtime.LockOSThread()
				done <- f()
			}()
			assert.NoError(t, <-done)
		}
		wg.Go(func() {
			for range 10 {
				data := random(size)
				step(func() error { return d.Register(host) })
				step(func() error { return d.ToDevice(strided(data, 1024, device, 2048)) })
				step(func() error { return d.ToHost(strided(host, 1024, device, 2048)) })
				step(func() error { return d.Unregister(host) })
				assert.True(t, bytes.Equal(data, host))
			}
		})
	}
	wg.Wait()
	require.EqualValues(t, 4*laneCount*10*2, d.Stats().Syncs)
}

func TestFailedSubmitLeavesNothingInFlight(t *testing.T) {
	for symbol, flavour := range map[string]fake.Flavour{
		"cuMemcpyBatchAsync_v2": fake.CUDA13,
		"cuMemcpyDtoHAsync_v2":  fake.CUDA12_4,
	} {
		t.Run(symbol, func(t *testing.T) {
			if !fake.Rerun(t, fake.Options{Flavour: flavour, Fail: []fake.Failure{{Symbol: symbol, Nth: 2, Code: invalidValue}}}) {
				return
			}
			const count, size = 3000, 16
			d := openDevice(t)
			data := random(2 * count * size)
			device, host := upload(t, d, data), pinned(t, d, count*size)

			err := d.ToHost(strided(host, size, device, 2*size))
			require.EqualError(t, err, "copy from the GPU: "+symbol+": CUDA_ERROR_INVALID_VALUE (1)")
			require.NotErrorIs(t, err, cuda.ErrDeviceLost)
			sameBytes(t, data[:size], host[:size]) // what was submitted has landed
			require.Equal(t, 2, fake.Calls(t, symbol))

			for range laneCount {
				roundTrip(t, d, 8, 8)
			}
		})
	}
}

func TestCopyOutOfBounds(t *testing.T) {
	if !fake.Rerun(t, fake.Options{}) {
		return
	}
	d := openDevice(t)
	device := alloc(t, d, 100)
	require.ErrorContains(t, d.ToHost([]cuda.Copy{{Host: make([]byte, 101), Device: device}}), "INVALID_VALUE")
	require.ErrorContains(t, d.ToDevice([]cuda.Copy{{Host: make([]byte, 1)}}), "INVALID_VALUE")
}

func TestLostDevice(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Fail: []fake.Failure{{Symbol: "cuStreamSynchronize", Nth: 1, Code: illegalAddress}}}) {
		return
	}
	d, err := Open(0)
	require.NoError(t, err)
	device, err := d.Alloc(8)
	require.NoError(t, err)

	err = d.ToHost([]cuda.Copy{{Host: make([]byte, 8), Device: device}})
	require.ErrorIs(t, err, cuda.ErrDeviceLost)
	var cause *native.Error
	require.ErrorAs(t, err, &cause)
	require.EqualExportedValues(t, &native.Error{Call: "cuStreamSynchronize", Name: "CUDA_ERROR_ILLEGAL_ADDRESS", Code: illegalAddress}, cause)

	require.ErrorIs(t, d.ToDevice([]cuda.Copy{{Host: make([]byte, 8), Device: device}}), cuda.ErrDeviceLost)
	_, err = d.Record(0)
	require.ErrorIs(t, err, cuda.ErrDeviceLost)
	require.ErrorIs(t, d.Register(make([]byte, 8)), cuda.ErrDeviceLost)
	require.ErrorIs(t, d.Free(device), cuda.ErrDeviceLost)
	require.ErrorIs(t, d.Close(), cuda.ErrDeviceLost)
	require.Zero(t, d.Stats().Bytes)
}
