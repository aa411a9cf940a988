package gpu

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sort"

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
	d.imports.mu.Lock()
	defer d.imports.mu.Unlock()
	ptr, size, err := d.ctx.Import(h)
	if err != nil {
		return 0, 0, failed(err, "import another process's device memory")
	}
	base = cuda.Ptr(ptr)
	list := slices.Clone(d.imports.snapshot())
	i, found := seek(list, base)
	if !found {
		list = slices.Insert(list, i, imported{start: base, end: base + cuda.Ptr(size)})
	}
	list[i].opens++
	d.imports.list.Store(&list)
	return base, size, nil
}

// CloseImport undoes one Import. No copy may be using the memory. The driver
// may first wait for all of this process's work on the GPU.
func (d *Device) CloseImport(base cuda.Ptr) error {
	return failed(d.removeImport(base), "close the import at %#x", uint64(base))
}

// ImportEvent opens an interprocess event of another process. If that process
// dies with work before the event, Wait may end only with its context.
func (d *Device) ImportEvent(h cuda.Handle) (cuda.Event, error) {
	handle, err := d.ctx.ImportEvent(h)
	if err != nil {
		return nil, failed(err, "import another process's event")
	}
	e := &importedEvent{d, handle}
	d.importedEvents.Store(e, nil)
	return e, nil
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

func (d *Device) removeImport(base cuda.Ptr) error {
	d.imports.mu.Lock()
	defer d.imports.mu.Unlock()
	list := slices.Clone(d.imports.snapshot())
	i, found := seek(list, base)
	if !found {
		return errNotImported
	}
	list[i].opens--
	if list[i].opens == 0 {
		list = slices.Delete(list, i, i+1)
	}
	d.imports.list.Store(&list)
	return d.ctx.CloseImport(uint64(base))
}

func (d *Device) closeImports() error {
	var first error
	for _, m := range d.imports.snapshot() {
		for range m.opens {
			first = cmp.Or(first, d.removeImport(m.start))
		}
	}
	for e := range d.importedEvents.Range {
		e.(*importedEvent).Release()
	}
	return first
}

type importedEvent struct {
	d      *Device
	handle native.Event
}

func (e *importedEvent) Wait(ctx context.Context) error { return e.d.poll(ctx, e.handle) }

func (e *importedEvent) Release() {
	if _, open := e.d.importedEvents.LoadAndDelete(e); open {
		// This fails only in a lost context, which Lost reports.
		_ = e.d.ctx.DestroyEvent(e.handle)
	}
}
