package gpu

import (
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native/fake"
)

const testChunk = 64 << 10

// crossEdges moves all of host both ways, as one copy and as tensors that
// straddle its edges.
func crossEdges(t *testing.T, d *Device, host []byte, edges int) {
	t.Helper()
	data := random(len(host))
	device := upload(t, d, data)
	whole := cost(t, d, d.ToHost, []cuda.Copy{{Host: host, Device: device}})
	require.Equal(t, cuda.Stats{Syncs: 1, Copies: uint64(edges + 1), Bytes: uint64(len(host))}, whole)
	sameBytes(t, data, host)

	const size = 999
	host = host[:len(host)/size*size]
	data = random(len(host))
	copy(host, data)
	device = alloc(t, d, 2*len(host))
	require.EqualValues(t, len(host)/size+edges, cost(t, d, d.ToDevice, strided(host, size, device, 2*size)).Copies)
	clear(host)
	require.NoError(t, d.ToHost(strided(host, size, device, 2*size)))
	sameBytes(t, data, host)
}

func TestCopiesSplitAtRegistrationEdges(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := openDevice(t)
	d.host.chunkSize = testChunk
	// Plain memory, three chunks of which the last is short, a region that
	// touches them, plain memory.
	host := mapped(t, 10*testChunk)
	first, second := host[2*testChunk:][:5*testChunk/2], host[9*testChunk/2:][:testChunk]
	require.NoError(t, d.Register(second))
	require.NoError(t, d.Register(first))
	require.EqualValues(t, len(first)+len(second), d.Stats().PinnedBytes)
	crossEdges(t, d, host, 5)

	require.NoError(t, d.Unregister(first))
	crossEdges(t, d, host, 2)
	require.NoError(t, d.Unregister(second))
	crossEdges(t, d, host, 0)
	require.Zero(t, d.Stats().PinnedBytes)
}

func TestRefusedChunkStaysUsable(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Fail: []fake.Failure{{Symbol: "cuMemHostRegister_v2", Nth: 2, Code: outOfMemory}}}) {
		return
	}
	d := openDevice(t)
	d.host.chunkSize = testChunk
	host := mapped(t, 4*testChunk)

	const reason = "the driver refused to pin 64 KiB of 256 KiB of host memory: cuMemHostRegister_v2: CUDA_ERROR_OUT_OF_MEMORY (2)"
	require.EqualError(t, d.Register(host), reason)
	require.Equal(t, cuda.Stats{PinnedBytes: 3 * testChunk, UnpinnedBytes: testChunk}, d.Stats())
	require.Contains(t, strings.Join(d.Info().Warnings, "\n"), reason)
	crossEdges(t, d, host, 3)

	require.NoError(t, d.Unregister(host))
	require.Equal(t, 3, fake.Calls(t, "cuMemHostUnregister"))
	require.Zero(t, d.Stats().UnpinnedBytes)
	require.NotContains(t, strings.Join(d.Info().Warnings, "\n"), "refused")
}

func TestRegisterChecksItsSlices(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := openDevice(t)
	host := mapped(t, 3*testChunk)
	middle := host[testChunk : 2*testChunk]
	require.NoError(t, d.Register(middle))
	for _, wrong := range [][]byte{host, host[:testChunk+1], middle[1:], middle[:1], host[2*testChunk-1:]} {
		require.ErrorContains(t, d.Register(wrong), "overlap")
		require.ErrorContains(t, d.Unregister(wrong), "no such slice")
	}
	require.NoError(t, d.Register(nil))
	require.NoError(t, d.Unregister(nil))
	require.Equal(t, cuda.Stats{PinnedBytes: testChunk}, d.Stats())
	require.NoError(t, d.Unregister(middle))
	require.ErrorContains(t, d.Unregister(middle), "no such slice")
}

func TestRegisterGoMemory(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := openDevice(t)
	host := make([]byte, 4*testChunk)
	require.NoError(t, d.Register(host))
	runtime.GC()
	crossEdges(t, d, host, 0)
	require.NoError(t, d.Unregister(host))
	runtime.GC() // panics on a pin that was left behind
}
