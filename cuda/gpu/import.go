package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sort"
	"sync"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
)

var errNotImported = errors.New("no import starts there")

// Import maps an allocation of another process, until CloseImport. Importing a
// handle again gives the same address, and takes another CloseImport.
//
// Where two GPUs can reach each other's memory, the driver imports from either,
// so compare the exporter's UUID with Info's first.
func (d *Device) Import(h cuda.Handle) (base cuda.Ptr, size int64, err error) {
	base, size, err = d.imports.add(h)
	return base, size, wrap("import another process's device memory", classify(err))
}

// CloseImport undoes one Import. No copy may be using the memory. The driver
// may first wait for all of this process's work on the GPU.
func (d *Device) CloseImport(base cuda.Ptr) error {
	return wrap(fmt.Sprintf("close the import at %#x", uint64(base)), classify(d.imports.remove(base)))
}

// ImportEvent opens an interprocess event of another process. If that process
// dies with work before the event, Wait may end only with its context.
func (d *Device) ImportEvent(h cuda.Handle) (cuda.Event, error) {
	handle, err := d.ctx.ImportEvent(h)
	if err != nil {
		return nil, fmt.Errorf("import another process's event: %w", classify(err))
	}
	e := &importedEvent{&d.imports, handle}
	d.imports.events.Store(e, nil)
	return e, nil
}

// importTable tracks what is open of other processes. Opening and closing are slow, so passes take no lock.
type importTable struct {
	ctx    *native.Context
	loss   *loss
	events sync.Map // the set of open *importedEvent

	sharedList[imported] // disjoint, by address
}

type imported struct {
	start, end cuda.Ptr
	opens      int
}

// seek returns the index of the first import that starts at or after ptr, and
// whether it starts there.
func seek(list []imported, ptr cuda.Ptr) (int, bool) {
	i := sort.Search(len(list), func(i int) bool { return list[i].start >= ptr })
	return i, i < len(list) && list[i].start == ptr
}

// isImported reports whether any of the size bytes at ptr is in an import.
func isImported(list []imported, ptr cuda.Ptr, size int64) bool {
	i, _ := seek(list, ptr+cuda.Ptr(size))
	return i > 0 && list[i-1].end > ptr
}

func (t *importTable) add(h cuda.Handle) (cuda.Ptr, int64, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ptr, size, err := t.ctx.Import(h)
	if err != nil {
		return 0, 0, err
	}
	base, list := cuda.Ptr(ptr), slices.Clone(t.snapshot())
	i, found := seek(list, base)
	if !found {
		list = slices.Insert(list, i, imported{start: base, end: base + cuda.Ptr(size)})
	}
	list[i].opens++
	t.list.Store(&list)
	return base, size, nil
}

func (t *importTable) remove(base cuda.Ptr) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	list := slices.Clone(t.snapshot())
	i, found := seek(list, base)
	if !found {
		return errNotImported
	}
	list[i].opens--
	if list[i].opens == 0 {
		list = slices.Delete(list, i, i+1)
	}
	t.list.Store(&list)
	return t.ctx.CloseImport(uint64(base))
}

func (t *importTable) close() error {
	var first error
	for _, m := range t.snapshot() {
		for range m.opens {
			first = cmp.Or(first, t.remove(m.start))
		}
	}
	for e := range t.events.Range {
		e.(*importedEvent).Release()
	}
	return first
}

type importedEvent struct {
	table  *importTable
	handle native.Event
}

func (e *importedEvent) Wait(ctx context.Context) error {
	return poll(ctx, e.table.ctx, e.table.loss, e.handle)
}

func (e *importedEvent) Release() {
	if _, open := e.table.events.LoadAndDelete(e); open {
		// This fails only in a lost context, which Lost reports.
		_ = e.table.ctx.DestroyEvent(e.handle)
	}
}
