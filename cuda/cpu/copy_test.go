package cpu

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/cuda"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(b)
	return b
}

func TestCopyWritesExactlyItsMoves(t *testing.T) {
	source := noise(1 << 20)
	size := rapid.OneOf(rapid.IntRange(0, 600), rapid.IntRange(8100, 8400), rapid.IntRange(0, 300<<10))
	rapid.Check(t, func(t *rapid.T) {
		sizes := rapid.SliceOfN(size, 0, 12).Draw(t, "sizes")
		total := 0
		for _, n := range sizes {
			total += n + 70
		}
		got, want := make([]byte, total), make([]byte, total)
		var moves []Move
		at := 0
		for _, n := range sizes {
			at += rapid.IntRange(0, 70).Draw(t, "gap")
			src := source[rapid.IntRange(0, len(source)-n).Draw(t, "from"):][:n]
			moves = append(moves, Move{got[at:], src})
			at += copy(want[at:], src)
		}
		rapid.SampledFrom([]func([]Move){Copy, Stream}).Draw(t, "method")(moves)
		require.True(t, bytes.Equal(want, got))
	})
}

func TestConcurrentCopiesShareTheHelpers(t *testing.T) {
	source := noise(3 << 20)
	var callers sync.WaitGroup
	for i := range 8 {
		callers.Go(func() {
			got := make([]byte, 2<<20)
			for round := range 20 {
				src := source[1000*i+round:][:len(got)]
				Copy([]Move{{got, src}})
				assert.True(t, bytes.Equal(src, got))
			}
		})
	}
	callers.Wait()
}

func TestDeviceCopiesOnlyItsOwnMemory(t *testing.T) {
	var d Device
	defer func() { require.NoError(t, d.Close()) }()
	ptr, err := d.Alloc(8192)
	require.NoError(t, err)
	want, got := noise(8192), make([]byte, 8192)
	require.NoError(t, d.ToDevice([]cuda.Copy{{Host: want, Device: ptr}}))
	require.NoError(t, d.ToHost([]cuda.Copy{{Host: got[:100], Device: ptr}, {Host: got[100:], Device: ptr + 100}}))
	require.Equal(t, want, got)
	require.Equal(t, cuda.Stats{Syncs: 2, Copies: 2, Bytes: 16384}, d.Stats())

	require.ErrorContains(t, d.ToHost([]cuda.Copy{{Host: got, Device: ptr + 1}}), "in no allocation")
	require.ErrorContains(t, d.Free(ptr+1), "Alloc did not return it")
	require.NoError(t, d.Free(ptr))
	require.ErrorContains(t, d.ToHost([]cuda.Copy{{Host: got, Device: ptr}}), "in no allocation")
}

// BenchmarkMethods copies passes of scattered pieces, rotating through more
// memory than any cache holds.
func BenchmarkMethods(b *testing.B) {
	const pool = 256 << 20
	src, dst := bytes.Repeat([]byte{1}, pool), bytes.Repeat([]byte{2}, pool)
	plain := func(moves []Move) {
		for _, m := range moves {
			copy(m.Dst, m.Src)
		}
	}
	for _, shape := range [][2]int{{1, 4 << 10}, {1, 16 << 10}, {1, 64 << 10}, {1, 256 << 10}, {1, 512 << 10}, {4096, 256}, {2048, 512}, {256, 8 << 10}, {32, 1 << 20}} {
		for i, method := range []func([]Move){plain, Stream, Copy} {
			count, size := shape[0], shape[1]
			b.Run(fmt.Sprintf("%dx%d/%s", count, size, []string{"plain", "stream", "tuned"}[i]), func(b *testing.B) {
				b.SetBytes(int64(count * size))
				moves, slots := make([]Move, count), pool/size
				for slot := 0; b.Loop(); {
					for i := range moves {
						slot = (slot + 1) % slots
						moves[i] = Move{dst[slot*size:][:size], src[slot*7919%slots*size:][:size]}
					}
					method(moves)
				}
			})
		}
	}
}

func TestOnlyALongCopySaysThatItIsNearlyDone(t *testing.T) {
	if maxThreads() == 1 {
		t.Skip("one thread copies in one piece")
	}
	for size, want := range map[int]int{longCopy / 2: 0, 2 * longCopy: 1} {
		src, dst := bytes.Repeat([]byte{1}, size), make([]byte, size)
		calls := 0
		CopyAndNotify([]Move{{dst, src}}, func() {
			calls++
			require.Less(t, pool.job.Load().cuts[min(int(pool.job.Load().claimed.Load()), len(pool.job.Load().cuts)-1)].left, 2*lastPart)
		})
		require.Equal(t, want, calls)
		require.True(t, bytes.Equal(src, dst))
	}
}

func TestAHelperLeavesTheCallersCoreAndMayThenRunAnywhereAgain(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &before))
	moved := before.Count() == 1
	for try := 0; try < 100 && !moved; try++ { // the scheduler may move it back at once
		core := currentCore()
		leaveCore(core)
		moved = currentCore() != core
	}
	require.True(t, moved)
	require.NoError(t, unix.SchedGetaffinity(0, &after))
	require.Equal(t, before, after)
}
