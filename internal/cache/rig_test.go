package cache_test

import (
	"bytes"
	"fmt"
	"strconv"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/cache"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

const budget = 16 << 10

// weights stands in for pulled weights: copies of 4 KiB, each with the time of its last use.
type weights struct{ copies []time.Time }

func (w *weights) Used() int64  { return int64(len(w.copies)) << 12 }
func (w *weights) EvictOldest() { w.copies = w.copies[1:] }

func (w *weights) Oldest() (time.Time, bool) {
	if len(w.copies) == 0 {
		return time.Time{}, false
	}
	return w.copies[0], true
}

// worker has a cache, and a client.
type worker struct {
	*remotetest.Worker
	s       *coretest.Script
	caches  *cache.Feature
	weights weights
	client  *coretest.Client
	beside  *worker // the other worker of its host
}

func newWorker(s *coretest.Script, name, dir string, neighbours ...string) *worker {
	w := &worker{Worker: remotetest.NewWorker(s, name), s: s}
	w.caches = core.Add(w.Core, cache.New(w.Core, cache.Config{
		Budget: budget, Weights: &w.weights, Dir: dir, DiskLimit: 2 * budget,
		Neighbours: func() []string { return neighbours },
	}))
	w.client = w.Client("c")
	return w
}

// sizesOf gives each key its own number of tensors, and their sizes.
func sizesOf(key string) []int64 {
	return [][]int64{{1024}, {2048}, {512, 0, 1536}, {64, 960}}[key[0]%4]
}

func sizeOf(key string) (size int64) {
	for _, one := range sizesOf(key) {
		size += one
	}
	return size
}

func keysOf(keys string) (list [][]byte) {
	for i := range keys {
		list = append(list, []byte{keys[i]})
	}
	return list
}

func (w *worker) call(verb wire.CacheVerb, keys string) *coretest.Call {
	return w.client.Call(&wire.CacheCall{Cache: "m", Verb: verb, Keys: keysOf(keys)})
}

func (w *worker) match(keys string) int { return w.call(wire.CacheMatch, keys).Reply.Count }

// value is what a put gave a key. Each of its tensors repeats these two bytes.
type value [2]byte

// put puts up to ten keys of one letter each, as a client does, and returns the values that it stored.
func (w *worker) put(number int, keys string) map[string]value {
	sent, values := w.call(wire.CacheMissing, keys).Reply.Body, make(map[string]value)
	pass := coretest.Pass("", number)
	for i, key := range keysOf(keys) {
		if sent[i] == 0 {
			continue
		}
		for n, size := range sizesOf(string(key)) {
			pass.Table.AddName(fmt.Sprintf("%d/t%d", len(values), n))
			pass.Table.AddSpec(tensor.U8, []int64{size}, 0)
		}
		values[string(key)] = value{byte(number), strconv.Itoa(len(values))[0]}
	}
	pass.Enclosed = new(wire.Codec).Append(nil, &wire.CachePut{Cache: "m", Keys: keysOf(keys), Sent: sent})
	if len(values) == 0 {
		return nil
	}
	if err := w.client.TrySend(pass); err != nil {
		require.ErrorIs(w.s, err, wire.Full)
		return nil
	}
	return values
}

// view is an entry that a client holds.
type view struct {
	wire.Delivery
	w     *worker
	key   string
	value value
}

func (w *worker) get(keys string) []*view { return w.views(w.call(wire.CacheGet, keys), keys) }

func (w *worker) views(call *coretest.Call, keys string) (views []*view) {
	require.NoError(w.s, call.Err())
	for i := 0; call.Deliver != nil && i < len(call.Deliver.Passes); i++ {
		v := &view{Delivery: call.Deliver.Passes[i], w: w, key: keys[i : i+1]}
		v.value = v.read()
		views = append(views, v)
	}
	return views
}

// read returns the entry's value, which all its bytes must agree on.
func (v *view) read() value {
	owner := v.w
	if v.Source != 0 {
		owner = v.w.beside
	}
	layout, err := wire.ParseLayout(v.Table)
	require.NoError(v.w.s, err)
	require.Len(v.w.s, layout.Tensors, len(sizesOf(v.key)))
	offsets := coretest.Offsets(v.Places, layout.Tensors)
	found := value(owner.Bytes[offsets[0]:])
	for n, size := range sizesOf(v.key) {
		require.Equal(v.w.s, fmt.Sprint("t", n, size), fmt.Sprint(layout.Tensors[n].Name[:1], n, layout.Tensors[n].Size))
		whole := bytes.Equal(bytes.Repeat(found[:], int(size/2)), owner.Bytes[offsets[n]:][:size])
		require.True(v.w.s, whole, "tensor %d of %s has other bytes than its entry", n, v.key)
	}
	return found
}

func (v *view) close() {
	require.Equal(v.w.s, v.value, v.read(), "%s changed under its reader", v.key)
	v.w.client.Post(&wire.Release{Delivery: v.ID})
}

func (w *worker) status() wire.NamedCacheStatus { return w.Status().Cache.Caches[0] }
