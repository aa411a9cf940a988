package cache_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

var seeds = flag.Int("seeds", 20, "how many random runs each property gets")

func forEachSeed(t *testing.T, run func(s *coretest.Script, dice *rand.Rand)) {
	for seed := range uint64(*seeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			coretest.Run(t, func(s *coretest.Script) { run(s, rand.New(rand.NewPCG(seed, 0))) })
		})
	}
}

// prefix returns a few keys in a row, so that calls overlap as prefixes do.
func prefix(dice *rand.Rand) string {
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEF"
	start := dice.IntN(len(letters)/4) * 4
	return letters[start:min(start+1+dice.IntN(6), len(letters))]
}

// model is one worker's cache without a disk.
type model struct {
	order  []string // least recently used first
	values map[string]value
	read   map[string]int
}

func (m *model) leading(keys string) string {
	return keys[:len(keys)-len(strings.TrimLeft(keys, strings.Join(m.order, "")))]
}

func (m *model) use(keys string) {
	for _, key := range slices.Backward(strings.Split(keys, "")) {
		if _, present := m.values[key]; present {
			m.order = append(slices.DeleteFunc(m.order, func(other string) bool { return other == key }), key)
		}
	}
}

func (m *model) bytes() (sum int64) {
	for _, key := range m.order {
		sum += sizeOf(key)
	}
	return sum
}

// evict passes over the entries that are being read, which counts as using them.
func (m *model) evict() {
	for passed := 0; m.bytes() > budget && passed < len(m.order); {
		if key := m.order[0]; m.read[key] > 0 {
			m.use(key)
			passed++
		} else {
			delete(m.values, key)
			m.order = m.order[1:]
		}
	}
}

func TestAWorkersCacheFollowsAModel(t *testing.T) {
	forEachSeed(t, func(s *coretest.Script, dice *rand.Rand) {
		w, m := newWorker(s, "a", ""), &model{values: map[string]value{}, read: map[string]int{}}
		require.Zero(s, w.match("a"))
		var held []*view
		for step := range 250 {
			switch keys := prefix(dice); dice.IntN(5) {
			case 0, 1:
				stored := w.put(step, keys)
				for _, key := range strings.Split(keys, "") {
					_, had := m.values[key]
					_, copied := stored[key]
					require.NotEqual(s, had, copied, "step %d, key %s", step, key)
				}
				maps.Copy(m.values, stored)
				m.use(keys)
				m.evict()
			case 2:
				require.Len(s, m.leading(keys), w.match(keys), "step %d", step)
				m.use(m.leading(keys))
			case 3:
				views := w.get(keys)
				require.Len(s, views, len(m.leading(keys)), "step %d", step)
				for _, v := range views {
					require.Equal(s, m.values[v.key], v.value)
					m.read[v.key]++
				}
				m.use(m.leading(keys))
				held = append(held, views...)
			case 4:
				for len(held) > 0 && dice.IntN(6) > 0 {
					held[0].close()
					m.read[held[0].key]--
					held = held[1:]
				}
			}
			require.Equal(s, m.bytes(), w.status().Bytes, "step %d", step)
		}
	})
}

// With disks, passes, a second worker and a second host, which entries stay is not fixed. But each has a
// value that was put under its key, what match counts can be got, and a pass that fits is never refused.
func TestEveryEntryIsWholeOnTwoHostsWithDisksAndPasses(t *testing.T) {
	dir := t.TempDir()
	forEachSeed(t, func(s *coretest.Script, dice *rand.Rand) {
		a, b, far := newWorker(s, "a", dir, "b", "far"), newWorker(s, "b", "", "a", "far"), newWorker(s, "far", dir, "a", "b")
		a.beside, b.beside = b, a
		s.Link(a.Worker.Worker, b.Worker.Worker)
		remotetest.Link(s, a.Worker, far.Worker)
		remotetest.Link(s, b.Worker, far.Worker)
		all, values := []*worker{a, b, far}, make(map[string][]value)
		var held []*view
		for step := range 250 {
			w, keys := all[dice.IntN(len(all))], prefix(dice)
			switch dice.IntN(12) {
			case 0, 1, 2, 3:
				for key, v := range w.put(step, keys) {
					values[key] = append(values[key], v)
				}
			case 4, 5, 6, 7, 8:
				count, views := w.match(keys), w.get(keys)
				if len(held) < 8 {
					require.Len(s, views, count, "step %d", step)
				}
				for _, v := range views {
					require.Contains(s, values[v.key], v.value, "step %d, key %s", step, v.key)
				}
				held = append(held, views...)
			case 9:
				w.Churn()
			case 10:
				for _, v := range held {
					v.close()
				}
				held = nil
				whole := coretest.Pass(w.At("whole"), 0, coretest.ArenaSize)
				if dice.IntN(4) == 0 {
					require.NoError(s, w.client.TrySend(whole), "step %d", step)
					w.client.Consume("whole", 0)
				}
			case 11:
				s.Sleep(100 * time.Millisecond)
			}
		}
		for _, v := range held {
			v.close()
		}
		require.NotZero(s, a.Status().BytesPulled)
		a.call(wire.CacheClear, "")
		far.call(wire.CacheClear, "")
		s.RequireIdle()
		for _, w := range all {
			require.Zero(s, [3]int64{w.status().Bytes, w.status().DiskBytes, int64(w.status().Entries)})
			w.RequireZero(s, w.caches, "requests", "used", "overhead", "disk.waitingBytes")
			w.caches.Close()
		}
	})
}
