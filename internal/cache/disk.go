package cache

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/shm"
)

const (
	// filesPerLimit is how many files share the disk's limit. The oldest goes as a whole.
	filesPerLimit = 16
	// writeBatch bounds the bytes of one turn of the writer.
	writeBatch = 16 << 20
)

// disk keeps evicted entries in files that have no name, and are only ever appended to.
// An entry that comes back keeps its copy, so evicting it again writes nothing.
type disk struct {
	f            *Feature
	files        fifo.List[*file] // oldest first
	size         int64            // of those
	waiting      fifo.List[*entry]
	waitingBytes int64
	writing      bool
	failing      bool // it has said so
}

type file struct {
	*os.File
	node    fifo.Node[*file]
	size    int64
	entries map[*entry]struct{}
}

// place is where an entry's tensors lie on disk, end to end.
type place struct {
	file   *file
	offset int64
}

// enqueue puts an entry in line for the disk, and reports whether the disk can take it.
// It stays in memory meanwhile, and can be read, but gives way to any pass.
func (d *disk) enqueue(e *entry) bool {
	f := d.f
	if f.config.Dir == "" || e.size() > f.config.DiskLimit {
		return false
	}
	f.unlist(e)
	e.leaving = true
	d.waiting.Push(&e.node, e)
	d.waitingBytes += e.size()
	for d.waitingBytes > f.config.DiskLimit {
		f.unload(d.waiting.Front().Value)
	}
	return true
}

// copying is an entry that is being written. The writer has no hold on its bytes, so that no pass waits for
// the disk. If the entry has lost its own hold by the end, what was written means nothing.
type copying struct {
	entry *entry
	held  bookkeeping.Hold
	runs  [][]byte // only the kernel may read these, since they may have been unmapped
	at    place
	err   error
}

// write starts the writer on the entries that wait, unless it is running.
func (d *disk) write() {
	c := d.f.c
	if d.writing || d.waiting.Len() == 0 {
		return
	}
	var batch []copying
	var bytes int64
	for e := range d.waiting.All() {
		bytes += e.size()
		if bytes > min(writeBatch, d.fileSize()) && len(batch) > 0 {
			break
		}
		one := copying{entry: e, held: e.held.ID, runs: c.Memory.RunsOf(c.Holds.Describe(c.Holds.IDs(e.held)))}
		one.at, one.err = d.allocate(e.size())
		batch = append(batch, one)
	}
	d.writing = true
	c.Go(func(context.Context) {
		for i := range batch {
			batch[i].write()
		}
	}, func() {
		d.writing = false
		for i := range batch {
			d.wrote(&batch[i])
		}
		for _, one := range batch {
			if in := one.at.file; in != nil && len(in.entries) == 0 { // its entries went while they were written
				d.drop(in)
			}
		}
		d.write()
	})
}

func (one *copying) write() {
	offset := one.at.offset
	for i := 0; i < len(one.runs) && one.err == nil; i++ {
		_, one.err = one.at.file.WriteAt(one.runs[i], offset)
		offset += int64(len(one.runs[i]))
	}
}

func (d *disk) wrote(one *copying) {
	e := one.entry
	if e.held.ID != one.held {
		return
	}
	failed := one.err != nil && !errors.Is(one.err, os.ErrClosed)
	if failed && !d.failing {
		d.f.c.Log.Warn("evicted entries cannot be written to disk, and are dropped", "cause", one.err)
	}
	d.failing = failed
	if at := one.at; one.err == nil && at.file.node.Listed() {
		e.saved = &at
		at.file.entries[e] = struct{}{}
		e.cache.status.DiskEntries++
		e.cache.status.DiskBytes += e.size()
	}
	if e.leaving {
		d.f.unload(e)
	}
}

func (d *disk) fileSize() int64 { return d.f.config.DiskLimit / filesPerLimit }

func (d *disk) allocate(size int64) (place, error) {
	for d.size+size > d.f.config.DiskLimit {
		d.dropOldest()
	}
	if last := d.files.Back(); last == nil || last.Value.size+size > d.fileSize() {
		opened, err := shm.OpenUnnamed(d.f.config.Dir)
		if err != nil {
			return place{}, err
		}
		fresh := &file{File: opened, entries: make(map[*entry]struct{})}
		d.files.Push(&fresh.node, fresh)
	}
	last := d.files.Back().Value
	last.size += size
	d.size += size
	return place{last, last.size - size}, nil
}

func (d *disk) dropOldest() {
	oldest := d.files.Front().Value
	for e := range oldest.entries {
		d.forget(e)
	}
	d.drop(oldest)
}

// drop closes a file without the lock, since freeing its pages takes a while.
func (d *disk) drop(old *file) {
	if old.node.Listed() {
		old.node.Remove()
		d.size -= old.size
		d.f.c.Go(func(context.Context) { _ = old.Close() }, func() {})
	}
}

// forget gives up an entry's copy on disk.
func (d *disk) forget(e *entry) {
	in := e.saved.file
	delete(in.entries, e)
	if len(in.entries) == 0 {
		d.drop(in)
	}
	e.saved = nil
	e.cache.status.DiskEntries--
	e.cache.status.DiskBytes -= e.size()
	d.f.forgetIfGone(e)
}

// read brings the entries at some positions back into memory for a request, as far as the budget goes.
func (d *disk) read(r *request, entries []*entry, positions []int) {
	if len(positions) == 0 {
		return
	}
	passes, sections := make([]*core.Pass, len(positions)), make([]io.Reader, len(positions))
	for n, i := range positions {
		e := entries[i]
		passes[n] = e.held.Pass
		sections[n] = io.NewSectionReader(e.saved.file, e.saved.offset, e.held.Pass.Layout.Bytes)
	}
	layout, count := join(passes, d.f.config.Budget)
	if count == 0 {
		return
	}
	read := func(_ context.Context, runs [][]byte) (err error) {
		all := io.MultiReader(sections...)
		for i := 0; i < len(runs) && err == nil; i++ {
			_, err = io.ReadFull(all, runs[i])
		}
		return err
	}
	r.fill(layout, read, func(parts []part) {
		for n, one := range slices.Backward(parts) {
			e := entries[positions[n]]
			if !e.inMemory() && e.saved != nil { // otherwise another get was quicker, or it has gone
				d.f.load(e, one)
				d.f.touch(e)
			}
			r.keep(positions[n], e)
		}
	})
}

func (d *disk) close() {
	for one := range d.files.All() {
		_ = one.Close()
	}
}
