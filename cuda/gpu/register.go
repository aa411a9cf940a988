package gpu

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/native"
)

// maxChunk is the most that one driver call registers. Some kernels refuse
// 2 GiB and more, and a refusal then costs only that chunk its pinning.
const maxChunk = 1 << 30

// Register pins host, which must be writable, in chunks of at most 1 GiB. A
// chunk that the driver refuses stays usable, more slowly, and shows in the
// error, in Stats and in Info. Either way, call Unregister with the same slice
// before unmapping it. A slice that overlaps a registered one is refused whole.
func (d *Device) Register(host []byte) error { return classify(d.host.add(host)) }

// Unregister undoes Register. No copy may be using the memory.
func (d *Device) Unregister(host []byte) error { return d.host.remove(host) }

// A region is the memory of one call of Register.
type region struct {
	start  uintptr
	size   int
	pinner runtime.Pinner // holds the memory in place if it is Go's
}

// A chunk is the part of a region that was offered to the driver in one call.
type chunk struct {
	region     *region
	mem        []byte
	start, end uintptr
	mapped     uint64 // where a kernel finds it, or 0
	refused    error  // nil if it is pinned
}

// A registry tracks registered host memory. Pinning a chunk can take a second, so passes take no lock.
type registry struct {
	ctx       *native.Context
	chunkSize int

	sharedList[chunk] // disjoint, by address
}

// A sharedList is replaced and never changed, so that its readers need no lock.
type sharedList[T any] struct {
	mu   sync.Mutex // serialises the writers
	list atomic.Pointer[[]T]
}

func (s *sharedList[T]) snapshot() []T {
	if list := s.list.Load(); list != nil {
		return *list
	}
	return nil
}

func (r *registry) add(host []byte) error {
	if len(host) == 0 {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()

	old, start := r.snapshot(), native.Address(host)
	if n, inside := untilEdge(old, start, len(host)); inside || n < len(host) {
		return fmt.Errorf("register %d bytes at %#x: they overlap registered memory", len(host), start)
	}
	reg := &region{start: start, size: len(host)}
	reg.pinner.Pin(&host[0])
	var added []chunk
	for mem := range slices.Chunk(host, r.chunkSize) {
		at := native.Address(mem)
		c := chunk{region: reg, mem: mem, start: at, end: at + uintptr(len(mem)), refused: r.ctx.Register(mem)}
		if c.refused == nil {
			if mapped, err := r.ctx.MappedAddress(mem); err == nil {
				c.mapped = mapped
			}
		}
		added = append(added, c)
	}
	i := search(old, start)
	r.list.Store(new(slices.Concat(old[:i], added, old[i:])))
	return refusal(added)
}

func (r *registry) remove(host []byte) error {
	if len(host) == 0 {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()

	old, start := r.snapshot(), native.Address(host)
	i := search(old, start)
	if i == len(old) || old[i].region.start != start || old[i].region.size != len(host) {
		return fmt.Errorf("unregister %d bytes at %#x: no such slice is registered", len(host), start)
	}
	j := search(old, start+uintptr(len(host)))
	r.list.Store(new(slices.Concat(old[:i], old[j:])))
	return r.release(old[i:j])
}

func (r *registry) close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	old := r.snapshot()
	r.list.Store(nil)
	return r.release(old)
}

// release unpins the chunks of whole regions, and returns the first error.
func (r *registry) release(chunks []chunk) error {
	var first error
	for _, c := range chunks {
		if c.refused == nil {
			first = cmp.Or(first, r.ctx.Unregister(c.mem))
		}
	}
	for _, c := range chunks {
		c.region.pinner.Unpin()
	}
	return failed(first, "unpin host memory")
}

// search returns the index of the first chunk that ends after addr.
func search(chunks []chunk, addr uintptr) int {
	return sort.Search(len(chunks), func(i int) bool { return chunks[i].end > addr })
}

// untilEdge returns how many of the size bytes at addr come before the next
// edge of a chunk, and whether they are inside one. The driver refuses a copy
// that spans two registrations, or that mixes pinned and plain memory.
func untilEdge(chunks []chunk, addr uintptr, size int) (n int, inside bool) {
	i := search(chunks, addr)
	switch {
	case i == len(chunks):
		return size, false
	case addr < chunks[i].start:
		return min(size, int(chunks[i].start-addr)), false
	default:
		return min(size, int(chunks[i].end-addr)), true
	}
}

// mappedAt returns where a kernel finds the start of host, or 0 if it cannot,
// and for how many bytes that holds.
func mappedAt(chunks []chunk, host []byte) (address uint64, n int) {
	at := native.Address(host)
	i := search(chunks, at)
	if i == len(chunks) || at < chunks[i].start || chunks[i].mapped == 0 {
		return 0, len(host)
	}
	return chunks[i].mapped + uint64(at-chunks[i].start), min(len(host), int(chunks[i].end-at))
}

// isMapped reports whether a kernel can reach all of host.
func isMapped(chunks []chunk, host []byte) bool {
	for len(host) > 0 {
		address, n := mappedAt(chunks, host)
		if address == 0 {
			return false
		}
		host = host[n:]
	}
	return true
}

func total(chunks []chunk) (pinned, unpinned int64) {
	for _, c := range chunks {
		if c.refused == nil {
			pinned += int64(len(c.mem))
		} else {
			unpinned += int64(len(c.mem))
		}
	}
	return pinned, unpinned
}

// refusal describes the chunks that are not pinned, if there are any. It wraps
// the last refusal, which is the sticky one if any is.
func refusal(chunks []chunk) error {
	for _, c := range slices.Backward(chunks) {
		if c.refused != nil {
			pinned, unpinned := total(chunks)
			return fmt.Errorf("the driver refused to pin %s of %s of host memory: %w",
				units.Size(unpinned), units.Size(pinned+unpinned), c.refused)
		}
	}
	return nil
}
