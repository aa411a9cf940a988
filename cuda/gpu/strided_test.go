package gpu

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native/fake"
	"github.com/tensorferry/tensorferry/tensor"
)

type dims = []int64

func pattern(t *testing.T, elementSize int, shape, strides dims) *cuda.Pattern {
	t.Helper()
	p, err := cuda.NewPattern(elementSize, shape, strides)
	require.NoError(t, err)
	return p
}

// stridedBothWays checks a view of 16-bit elements against tensor.Pack, and
// returns the paths taken.
func stridedBothWays(t *testing.T, d *Device, host []byte, shape, strides dims) []cuda.Path {
	t.Helper()
	p := pattern(t, 2, shape, strides)
	data, want := random(int(p.Extent())+2), make([]byte, p.Size())
	device, view := upload(t, d, data), tensor.Tensor{DType: tensor.I16, Shape: shape, Strides: strides, Data: data[2:]}
	view.Pack(want)
	copies := []cuda.Copy{{Host: host[:len(want)], Device: device + 2, Pattern: p}}
	down := pathOf(t, d, d.ToHost, copies)
	sameBytes(t, want, host[:len(want)])

	// Scattered over other bytes, the view comes back and the gaps stay.
	other := random(len(data))
	require.NoError(t, d.ToDevice([]cuda.Copy{{Host: other, Device: device}}))
	up := pathOf(t, d, d.ToDevice, copies)
	for r := range p.Size() / p.Run() {
		at := 2 + p.Offset(r)
		copy(other[at:], data[at:][:p.Run()])
	}
	sameBytes(t, other, download(t, d, device, len(other)))
	return []cuda.Path{down, up}
}

func transposeBothWays(t *testing.T, d *Device, host []byte) []cuda.Path {
	t.Helper()
	return stridedBothWays(t, d, host, dims{30, 41}, dims{1, 33})
}

func TestStridedTensors(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := openDevice(t)
	d.host.chunkSize = testChunk
	hosts := map[cuda.Path][]byte{cuda.PathKernel: pinned(t, d, 10*testChunk)[testChunk-6:], cuda.PathPacked: make([]byte, 9*testChunk)}
	for name, c := range map[string]struct{ shape, strides dims }{
		"transpose":       {dims{130, 257}, dims{1, 131}},
		"columns":         {dims{300, 777}, dims{1001, 1}},
		"heads":           {dims{4, 50, 64}, dims{64, 256, 1}},
		"broadcast":       {dims{7, 100}, dims{0, 1}},
		"every other":     {dims{1000}, dims{2}},
		"seven reversals": {dims{2, 3, 2, 3, 2, 3, 2}, dims{1, 2, 6, 12, 36, 72, 216}},
	} {
		t.Run(name, func(t *testing.T) {
			for path, host := range hosts {
				require.Equal(t, both(path), stridedBothWays(t, d, host, c.shape, c.strides))
			}
		})
	}
}

func TestConcurrentStridedPassesKeepApart(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d, p := openDevice(t), pattern(t, 1, dims{64, 64}, dims{128, 1})
	var wg sync.WaitGroup
	for range 3 * laneCount {
		data := random(64 * 128)
		device := upload(t, d, data)
		wg.Go(func() {
			for range 10 {
				host := make([]byte, p.Size())
				assert.NoError(t, d.ToHost([]cuda.Copy{{Host: host, Device: device, Pattern: p}}))
				assert.Equal(t, gather(data, 64, 128), host)
			}
		})
	}
	wg.Wait()
}

func TestKernelsNeverLeaveAnAllocation(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Devices: 2}) {
		return
	}
	d := tuned(t, "kernel")
	host, first, second := pinned(t, d, 4096), alloc(t, d, 512), alloc(t, d, 512)
	require.Equal(t, first+512, second)
	p := pattern(t, 1, dims{2}, dims{511})
	move := func(host []byte, device cuda.Ptr, p *cuda.Pattern) error {
		return d.ToHost([]cuda.Copy{{Host: host, Device: device, Pattern: p}})
	}
	require.NoError(t, move(host[:2], first, p))
	require.ErrorContains(t, move(host[:2], first+1, p), "not within one allocation")
	require.ErrorContains(t, move(host[:2], 0, p), "not within one allocation")
	require.ErrorContains(t, move(host[:3], first, p), "has 2 bytes, not 3")

	require.NoError(t, move(host[:1024], first, nil), "neighbours merge")
	require.ErrorContains(t, move(host[:1025], first, nil), "INVALID_VALUE")

	other, err := Open(1)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, other.Close()) })
	far := alloc(t, other, 512)
	require.ErrorContains(t, move(host[:2], far, p), "of this GPU")
	require.NoError(t, move(host[:2], far, nil), "the copy engine reaches it")
}

func TestStridedTensorsWithoutAKernel(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Fail: []fake.Failure{{Symbol: "cuModuleLoadData", Code: 222}}}) {
		return
	}
	d := openDevice(t)
	host := pinned(t, d, 2*maxRuns)
	require.Equal(t, both(cuda.PathBatch), transposeBothWays(t, d, host))
	err := d.ToHost([]cuda.Copy{{Host: host, Device: alloc(t, d, 2*len(host)), Pattern: pattern(t, 1, dims{2 * maxRuns}, dims{2})}})
	require.ErrorContains(t, err, "make it contiguous")
	for range laneCount {
		roundTrip(t, d, 4, 100)
	}
}
