package cpu

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/edsrzf/mmap-go"

	"github.com/tensorferry/tensorferry/cuda"
)

// Device is a cuda.Device whose memory is the host's. Like a GPU, it copies
// only to and from what Alloc returned. The zero value is ready.
type Device struct {
	mu     sync.RWMutex
	blocks []block // by address

	syncs, copies, bytes atomic.Uint64
	moves                sync.Pool // of *[]Move
}

type block struct {
	base   cuda.Ptr
	memory mmap.MMap
}

var _ cuda.Device = (*Device)(nil)

// Info describes the copy path.
func (*Device) Info() cuda.Info {
	path := fmt.Sprintf("%s, up to %d threads", stores(), maxThreads())
	return cuda.Info{Kind: cuda.KindCPU, Name: "host (" + runtime.GOARCH + ")", NUMANode: -1, CopyPath: path}
}

// Stats returns the device's counters.
func (d *Device) Stats() cuda.Stats {
	return cuda.Stats{Syncs: d.syncs.Load(), Copies: d.copies.Load(), Bytes: d.bytes.Load()}
}

// Register succeeds: host copies need no pinning.
func (*Device) Register([]byte) error { return nil }

// Unregister succeeds.
func (*Device) Unregister([]byte) error { return nil }

// Alloc maps size bytes.
func (d *Device) Alloc(size int64) (cuda.Ptr, error) {
	memory, err := mmap.MapRegion(nil, int(size), mmap.COPY, mmap.ANON, 0)
	if err != nil {
		return 0, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	b := block{cuda.Ptr(reflect.ValueOf(memory).Pointer()), memory}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.blocks = slices.Insert(d.blocks, d.after(b.base), b)
	return b.base, nil
}

// Free unmaps what Alloc returned.
func (d *Device) Free(ptr cuda.Ptr) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	i := d.after(ptr) - 1
	if i < 0 || d.blocks[i].base != ptr {
		return fmt.Errorf("free %#x: Alloc did not return it", ptr)
	}
	memory := d.blocks[i].memory
	d.blocks = slices.Delete(d.blocks, i, i+1)
	return memory.Unmap()
}

// after returns the position of the first block that starts after ptr.
func (d *Device) after(ptr cuda.Ptr) int {
	return sort.Search(len(d.blocks), func(i int) bool { return d.blocks[i].base > ptr })
}

// Record returns an event that has happened: this device has no streams.
func (*Device) Record(cuda.Stream) (cuda.Event, error) { return doneEvent{}, nil }

type doneEvent struct{}

func (doneEvent) Wait(context.Context) error { return nil }
func (doneEvent) Release()                   {}

var errNoIPC = fmt.Errorf("CPU mode has no CUDA IPC: %w", errors.ErrUnsupported)

// Import fails with an error that matches errors.ErrUnsupported.
func (*Device) Import(cuda.Handle) (cuda.Ptr, int64, error) { return 0, 0, errNoIPC }

// CloseImport fails like Import.
func (*Device) CloseImport(cuda.Ptr) error { return errNoIPC }

// ImportEvent fails like Import.
func (*Device) ImportEvent(cuda.Handle) (cuda.Event, error) { return nil, errNoIPC }

// ToHost fills each Host from the device's memory.
func (d *Device) ToHost(copies []cuda.Copy) error { return d.transfer(copies, true) }

// ToDevice fills the device's memory from each Host.
func (d *Device) ToDevice(copies []cuda.Copy) error { return d.transfer(copies, false) }

func (d *Device) transfer(copies []cuda.Copy, toHost bool) error {
	pooled, ok := d.moves.Get().(*[]Move)
	if !ok {
		pooled = new([]Move)
	}
	defer d.moves.Put(pooled)
	d.mu.RLock()
	defer d.mu.RUnlock()
	var in block
	moves, total, strided := (*pooled)[:0], 0, 0
	copies = cuda.Merge(copies)
	for i := range copies {
		host, device := copies[i].Host, copies[i].Device
		total += len(host)
		if copies[i].Pattern != nil {
			if err := d.copyStrided(copies[i], toHost); err != nil {
				return err
			}
			strided++
			continue
		}
		// A merged copy may run on into the next block.
		for len(host) > 0 {
			if !in.holds(device) {
				if i := d.after(device) - 1; i >= 0 {
					in = d.blocks[i]
				}
				if !in.holds(device) {
					return fmt.Errorf("address %#x is in no allocation of the device", device)
				}
			}
			dst, src := host, []byte(in.memory[device-in.base:])
			n := min(len(dst), len(src))
			if !toHost {
				dst, src = src, dst
			}
			moves = append(moves, Move{})
			m := &moves[len(moves)-1]
			m.Dst, m.Src = dst, src[:n]
			host, device = host[n:], device+cuda.Ptr(n)
		}
	}
	*pooled = moves
	if total > 0 {
		Copy(moves)
		d.syncs.Add(1)
		d.copies.Add(uint64(len(moves) + strided))
		d.bytes.Add(uint64(total))
	}
	return nil
}

// copyStrided makes a copy that has a pattern, at once.
func (d *Device) copyStrided(c cuda.Copy, toHost bool) error {
	p, i := c.Pattern, d.after(c.Device)-1
	if int64(len(c.Host)) != p.Size() {
		return fmt.Errorf("the strided tensor at %#x has %d bytes, not %d", c.Device, p.Size(), len(c.Host))
	}
	if i < 0 || !d.blocks[i].holds(c.Device) || !d.blocks[i].holds(c.Device+cuda.Ptr(p.Extent()-1)) {
		return fmt.Errorf(
			"the %d bytes that the strided tensor at %#x spans are not within one allocation of the device",
			p.Extent(), c.Device)
	}
	memory, run, inner := d.blocks[i].memory[c.Device-d.blocks[i].base:], p.Run(), p.Axes()[0]
	for host, r := c.Host, int64(0); len(host) > 0; r += inner.Count {
		at := p.Offset(r)
		for range inner.Count {
			if toHost {
				copy(host[:run], memory[at:])
			} else {
				copy(memory[at:], host[:run])
			}
			host, at = host[run:], at+inner.Stride
		}
	}
	return nil
}

func (b *block) holds(ptr cuda.Ptr) bool { return ptr-b.base < cuda.Ptr(len(b.memory)) }

// Close frees all of the device's memory.
func (d *Device) Close() error {
	for len(d.blocks) > 0 {
		if err := d.Free(d.blocks[0].base); err != nil {
			return err
		}
	}
	return nil
}
