package arena

import (
	"bytes"
	"context"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"pgregory.net/rapid"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fixture is an arena whose hooks keep a record. They take a lock of their
// own and then the arena's, as a worker's do.
type fixture struct {
	*Arena
	t testing.TB

	hooks   sync.Mutex
	live    map[uint32]*Segment
	added   []int64 // sizes
	retired []uint32
}

func open(t testing.TB, c Config) *fixture {
	t.Helper()
	f := &fixture{t: t, live: map[uint32]*Segment{}}
	onAdd := c.OnAdd
	c.OnAdd = func(s *Segment) error {
		if onAdd != nil && s.ID > 1 {
			if err := onAdd(s); err != nil {
				return err
			}
		}
		f.hooks.Lock()
		defer f.hooks.Unlock()
		if s.ID > 1 {
			f.Stats()
		}
		f.live[s.ID], f.added = s, append(f.added, s.Size())
		return nil
	}
	c.OnRetire = func(s *Segment) {
		f.hooks.Lock()
		defer f.hooks.Unlock()
		f.Stats()
		assert.NotNil(t, s.Bytes())
		delete(f.live, s.ID)
		f.retired = append(f.retired, s.ID)
	}
	var err error
	f.Arena, err = New(c)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, f.Close())
		assert.Empty(t, f.live)
	})
	return f
}

// inBubble runs a test on a fake clock.
func inBubble(t *testing.T, c Config, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) { test(t, open(t, c)) })
}

// sleep passes fake time and lets everything that is due by then happen.
func sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (f *fixture) segment(id uint32) *Segment {
	f.hooks.Lock()
	defer f.hooks.Unlock()
	return f.live[id]
}

func (f *fixture) history() (added []int64, retired []uint32) {
	f.hooks.Lock()
	defer f.hooks.Unlock()
	return slices.Clone(f.added), slices.Clone(f.retired)
}

func (f *fixture) bytes(e Extent) []byte {
	return f.segment(e.Segment).Bytes()[e.Offset:][:e.Size]
}

// try returns nil if TryReserve fails.
func (f *fixture) try(sizes ...int64) []Extent {
	out := make([]Extent, len(sizes))
	if !f.TryReserve(sized(sizes...), out) {
		return nil
	}
	return out
}

func (f *fixture) now(sizes ...int64) ([]Extent, error) {
	out := make([]Extent, len(sizes))
	return out, f.ReserveNow(context.Background(), sized(sizes...), out)
}

func (f *fixture) must(sizes ...int64) []Extent {
	f.t.Helper()
	out, err := f.now(sizes...)
	require.NoError(f.t, err)
	return out
}

// A call is a Reserve in the background of a bubble.
type call struct {
	out    []Extent
	cancel context.CancelFunc
	result chan error
}

func (f *fixture) start(sizes ...int64) *call {
	ctx, cancel := context.WithCancel(context.Background())
	c := &call{out: make([]Extent, len(sizes)), cancel: cancel, result: make(chan error, 1)}
	go func() { c.result <- f.Reserve(ctx, sized(sizes...), c.out) }()
	synctest.Wait()
	return c
}

func (c *call) waits() bool {
	synctest.Wait()
	return len(c.result) == 0
}

// ended returns the result of a call that must be over.
func (c *call) ended(t *testing.T) error {
	t.Helper()
	require.False(t, c.waits(), "the call still waits")
	return <-c.result
}

func TestNew(t *testing.T) {
	assert.Equal(t, Stats{Limit: 1000, Capacity: 1000, LargestFree: 960, Segments: 1}, open(t, Config{Capacity: 1000}).Stats())

	f := open(t, Config{Name: "a", SegmentSize: mib})
	assert.Equal(t, Stats{Limit: DefaultCapacity, Capacity: mib, LargestFree: mib, Segments: 1}, f.Stats())
	assert.Equal(t, "memfd:tensorferry:a", f.segment(1).File(true).Name())

	for says, c := range map[string]Config{
		"capacity":          {Capacity: -1},
		"segment size":      {SegmentSize: 10},
		"spilling":          {SpillAfter: -1},
		"retiring":          {RetireAfter: -1},
		"cannot spill":      {SpillDir: filepath.Join(t.TempDir(), "missing")},
		"not enough memory": {Capacity: 1 << 60, SegmentSize: 1 << 60},
		"for testing":       {Capacity: mib, OnAdd: func(*Segment) error { return assert.AnError }},
	} {
		_, err := New(c)
		assert.ErrorContains(t, err, says)
	}
}

func TestArenaMatchesModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = 4000
		a, err := New(Config{Capacity: size})
		require.NoError(t, err)
		defer func() { require.NoError(t, a.Close()) }()
		m := model{1: make([]bool, size)}
		var live []Extent
		t.Repeat(map[string]func(*rapid.T){
			"reserve": func(t *rapid.T) {
				items := drawItems(t, 400)
				out := make([]Extent, len(items))
				want, fits := m.place(items)
				require.Equal(t, fits, a.TryReserve(items, out))
				if fits {
					require.Equal(t, want, out)
					live = append(live, out...)
				}
			},
			"free a list": func(t *rapid.T) {
				live = rapid.Permutation(live).Draw(t, "order")
				n := rapid.IntRange(0, len(live)).Draw(t, "count")
				a.Free(live[:n])
				for _, e := range live[:n] {
					m.mark(e, false)
				}
				live = live[n:]
			},
			"free a part": func(t *rapid.T) {
				e := drawFree(t, &live)
				a.Free([]Extent{e})
				m.mark(e, false)
			},
			"": func(t *rapid.T) {
				want := Stats{Limit: size, Capacity: size, Used: size, Segments: 1}
				for _, r := range m.ranges(1) {
					want.Used -= r[1] - r[0]
					want.LargestFree = max(want.LargestFree, r[1]/Align*Align-alignUp(r[0]))
				}
				require.Equal(t, want, a.Stats())
			},
		})
	})
}

func TestEmptyRequestsNeedNoSpace(t *testing.T) {
	f := open(t, Config{Capacity: kib})
	f.must(kib)
	out := []Extent{{1, 2, 3}}
	assert.True(t, f.TryReserve(sized(0), out))
	assert.Zero(t, out[0])
	assert.NoError(t, f.Reserve(t.Context(), nil, nil))
	f.Free(out)
}

func TestBadFreesPanic(t *testing.T) {
	f := open(t, Config{Capacity: 4 * kib})
	held := f.must(kib, kib)
	f.Free(held[:1])
	for _, bad := range [][]Extent{
		held[:1], held, {{1, kib - 1, 2}}, {{1, 2*kib - 1, 2}}, {{2, 0, 64}}, {{1, 4 * kib, 1}}, {{1, kib, -1}},
	} {
		assert.Panics(t, func() { f.Free(bad) }, "%v", bad)
	}
	assert.EqualValues(t, kib, f.Stats().Used)
}

func TestFreePoisons(t *testing.T) {
	if !poisonFreed {
		t.Skip("needs the race or invariants tag")
	}
	f := open(t, Config{Capacity: kib})
	e := f.must(128)[0]
	f.Free([]Extent{{1, 10, 100}})
	assert.Equal(t, slices.Concat(make([]byte, 10), bytes.Repeat([]byte{0xDD}, 100), make([]byte, 18)), f.bytes(e))
}

func TestHotPathDoesNotAllocate(t *testing.T) {
	inBubble(t, Config{Capacity: 64 * kib}, func(t *testing.T, f *fixture) {
		items, out := sized(slices.Repeat([]int64{100}, 256)...), make([]Extent, 256)
		cycle := func() {
			if !f.TryReserve(items, out) {
				panic("must fit")
			}
			for i := range 2 {
				for ; i < len(out); i += 2 {
					f.Free(out[i : i+1])
				}
			}
		}
		assert.Zero(t, testing.AllocsPerRun(10, cycle), "contiguous")

		pins := f.must(slices.Repeat([]int64{16 * kib}, 4)...)
		f.Free([]Extent{pins[0], pins[2]})
		assert.Zero(t, testing.AllocsPerRun(10, cycle), "scattered")

		f.start(64 * kib)
		assert.Zero(t, testing.AllocsPerRun(10, cycle), "past a waiter")
	})
}

func TestTooLarge(t *testing.T) {
	f := open(t, Config{Capacity: mib})
	err := f.Reserve(t.Context(), sized(mib, mib), make([]Extent, 2))
	require.ErrorIs(t, err, ErrTooLarge)
	assert.Regexp(t, `needs 2\.0 MiB .* capacity is 1\.0 MiB`, err.Error())

	f = open(t, Config{Capacity: mib, SpillDir: t.TempDir()})
	for _, size := range []int64{-1, math.MaxInt64} {
		assert.Nil(t, f.try(size))
		_, err = f.now(size)
		assert.ErrorIs(t, err, ErrTooLarge)
	}
}

// Sizes over four orders of magnitude, with random lifetimes and cancellations.
func TestChurn(t *testing.T) {
	for name, dir := range map[string]string{"memory": "", "spill": t.TempDir()} {
		t.Run(name, func(t *testing.T) {
			const capacity = mib + 1000
			f := open(t, Config{
				Capacity: capacity, SegmentSize: 128 * kib, SpillDir: dir,
				SpillAfter: 200 * time.Microsecond, RetireAfter: time.Millisecond,
			})
			var wg sync.WaitGroup
			for id := range uint64(16) {
				wg.Go(func() {
					random := rand.New(rand.NewPCG(1, id))
					for range 200 {
						f.churn(random, byte(id+1))
					}
				})
			}
			wg.Wait()
			stats := f.Stats()
			assert.Zero(t, stats.Used+stats.Spilled+int64(stats.Waiters))
			assert.False(t, f.segment(f.must(alignDown(capacity))[0].Segment).Spilled)
		})
	}
}

func (f *fixture) churn(random *rand.Rand, mark byte) {
	items := make([]Item, 1+random.IntN(3))
	for i := range items {
		items[i] = Item{Size: 1 + random.Int64N(64<<random.IntN(13)), Joined: random.IntN(2) == 0}
	}
	timeout := time.Minute
	if random.IntN(3) == 0 {
		timeout = time.Duration(random.IntN(300)) * time.Microsecond
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	out := make([]Extent, len(items))
	if err := f.Reserve(ctx, items, out); err != nil {
		assert.ErrorIs(f.t, err, context.DeadlineExceeded)
		assert.Less(f.t, timeout, time.Minute, "starved")
		return
	}
	stats := f.Stats()
	assert.LessOrEqual(f.t, stats.Capacity, stats.Limit)
	for _, e := range out {
		copy(f.bytes(e), bytes.Repeat([]byte{mark}, int(e.Size)))
	}
	time.Sleep(time.Duration(random.IntN(200)) * time.Microsecond)
	for i, e := range out {
		assert.EqualValues(f.t, e.Size, bytes.Count(f.bytes(e), []byte{mark}))
		f.hooks.Lock()
		f.Free(out[i : i+1])
		f.hooks.Unlock()
	}
}

func BenchmarkReserveAndFree(b *testing.B) {
	for name, holes := range map[string]int{"empty": 0, "100000 holes": 100_000} {
		b.Run(name, func(b *testing.B) {
			f := open(b, Config{Capacity: 32 * mib})
			pins := f.must(slices.Repeat([]int64{Align}, 2*holes)...)
			for i := range holes {
				f.Free(pins[2*i:][:1])
			}
			items, out := sized(slices.Repeat([]int64{8 * kib}, 256)...), make([]Extent, 256)
			for b.Loop() {
				if !f.TryReserve(items, out) {
					b.Fatal("must fit")
				}
				f.Free(out)
			}
		})
	}
}
