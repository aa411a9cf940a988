// Package gpu implements cuda.Device with the NVIDIA driver, which it loads at
// run time.
//
// A Device works in its GPU's primary context, so it can copy the memory of
// any CUDA code in the same process. Its streams have no implicit order with
// that code's: use Record, and wait for the event, before copying what a
// kernel writes.
//
// Invariants:
//   - A pass has a stream to itself from submission to sync, so it never waits
//     for another pass's copies in that sync.
//   - No copy that reaches the driver crosses the edge of a registration or of
//     a device allocation.
//   - Host memory need not be registered, and may belong to Go. It must not be
//     registered or unregistered while a pass uses it.
//   - A kernel touches only memory that was found allocated just before, never
//     another process's, and no host memory that is not pinned. It is used only
//     after it has moved the right bytes on this GPU.
//   - A device that is lost stays lost, and submits no further pass.
//   - Every slower path shows in Info.
package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
)

// laneCount is how many passes can be in flight; more wait their turn. A few
// keep the link busy both ways, and more would start to share the driver's
// eight hardware queues with the program's own streams.
const laneCount = 4

// Device is one GPU.
type Device struct {
	ctx    *native.Context
	info   cuda.Info   // the part that never changes
	card   *card       // nil without NVML
	lanes  chan *lane  // the idle ones
	closed atomic.Bool // set by Close

	lost         context.Context // it ends with the first reason why the GPU is lost
	stopWatching func()          // nil without NVML's events

	tuning  atomic.Pointer[tuning]
	proofs  [pathCount]sync.Once
	off     [pathCount]atomic.Pointer[error] // why a path is not used
	kernels kernels

	host           registry
	events         eventPool
	imports        sharedList[imported] // disjoint, by address; opening and closing are slow, so passes take no lock
	importedEvents sync.Map             // the set of open *importedEvent

	syncs, copies, bytes atomic.Uint64
	passes               [pathCount]atomic.Uint64
}

var _ cuda.Device = (*Device)(nil)

// Open opens the GPU with the given CUDA ordinal. If there is none, the error
// says why in words fit for an operator.
func Open(ordinal int) (*Device, error) { return open(ordinal, systemNVML) }

func open(ordinal int, loadNVML nvmlLoader) (*Device, error) {
	ctx, err := native.Open(ordinal)
	if err != nil {
		return nil, err
	}
	lost, lose := context.WithCancelCause(context.Background())
	ctx.OnSticky = func(cause error) { lose(fmt.Errorf("%w: %w", cause, cuda.ErrDeviceLost)) }
	d := &Device{ctx: ctx, lanes: make(chan *lane, laneCount), lost: lost}
	d.host = registry{ctx: ctx, chunkSize: maxChunk}
	d.tuning.Store(inOrder(enginePaths, false))
	for i := range laneCount {
		stream, err := ctx.NewStream()
		if err != nil {
			return nil, errors.Join(fmt.Errorf("open GPU %d: %w", ordinal, err), d.Close())
		}
		d.lanes <- &lane{stream: stream, index: i}
	}

	d.info, d.card = describe(ordinal, ctx.Properties, loadNVML)
	if d.card != nil {
		d.stopWatching, err = d.card.watch(ctx.OnSticky)
		if err != nil {
			d.info.Warnings = append(d.info.Warnings,
				fmt.Sprintf("Xid errors are not watched, so only a failing call shows that the GPU is lost: %v.", err))
		}
	}

	switch {
	case !ctx.HasBatch:
		d.switchOff(cuda.PathBatch,
			fmt.Errorf("the driver supports CUDA %s, and cuMemcpyBatchAsync needs 12.8 (driver 570)", d.info.Driver))
	case !ctx.HostPointers:
		d.switchOff(cuda.PathBatch,
			errors.New("the GPU cannot use the host's address of registered memory, which cuMemcpyBatchAsync needs"))
	}
	return d, nil
}

// Info describes the GPU. It asks NVML for the current link, so keep it off hot
// paths.
func (d *Device) Info() cuda.Info {
	info := d.info
	info.PCIe = d.card.link()
	names, warnings := d.describePaths()
	info.CopyPath, info.Warnings = names, slices.Concat(info.Warnings, warnings)
	if err := refusal(d.host.snapshot()); err != nil {
		info.Warnings = append(info.Warnings, fmt.Sprintf("Some copies are slower: %v.", err))
	}
	return info
}

// Stats returns the device's counters.
func (d *Device) Stats() cuda.Stats {
	s := cuda.Stats{Syncs: d.syncs.Load(), Copies: d.copies.Load(), Bytes: d.bytes.Load()}
	for p := range s.Passes {
		s.Passes[p] = d.passes[p].Load()
	}
	s.Imports = len(d.imports.snapshot())
	s.PinnedBytes, s.UnpinnedBytes = total(d.host.snapshot())
	return s
}

// Alloc returns size bytes of device memory, to be given back with Free.
func (d *Device) Alloc(size int64) (cuda.Ptr, error) {
	if size <= 0 {
		return 0, fmt.Errorf("allocate %d bytes of device memory: the size must be positive", size)
	}
	ptr, err := d.ctx.Alloc(size)
	return cuda.Ptr(ptr), failed(err, "allocate %d bytes of device memory", size)
}

// Free releases memory that Alloc returned. The driver may first wait for all
// of the GPU's work.
func (d *Device) Free(ptr cuda.Ptr) error {
	return failed(d.ctx.Free(uint64(ptr)), "free device memory at %#x", uint64(ptr))
}

// Close undoes the registrations and imports that are left, and releases the
// device. Memory from Alloc that was not freed lasts as long as the process has
// other users of the context. Closing again does nothing.
func (d *Device) Close() error {
	if d.closed.Swap(true) {
		return nil
	}
	if d.stopWatching != nil {
		defer d.stopWatching()
	}
	errs := []error{d.host.close(), d.events.close(d.ctx), d.closeImports(), d.kernels.close(d.ctx)}
	for len(d.lanes) > 0 {
		l := <-d.lanes
		errs = append(errs, d.ctx.DestroyStream(l.stream), d.ctx.FreePass(&l.pass))
	}
	close(d.lanes)
	errs = append(errs, d.ctx.Close())

	// In a lost context every step fails alike, so one error says it all.
	return failed(cmp.Or(errs...), "close the GPU")
}

// failed classifies an error, and says what was being done. It returns nil for nil.
func failed(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), classify(err))
}

// classify makes a sticky driver error match cuda.ErrDeviceLost.
func classify(err error) error {
	if e, ok := errors.AsType[*native.Error](err); ok && e.Sticky() && !errors.Is(err, cuda.ErrDeviceLost) {
		return fmt.Errorf("%w: %w", err, cuda.ErrDeviceLost)
	}
	return err
}

// Lost returns a channel that is closed at the first sticky error of any call,
// or when NVML reports a fatal Xid error of this GPU. From then on copies and
// event waits fail at once. A pass that the driver already has ends only when
// the driver gives it back, which a GPU that hangs may never do.
func (d *Device) Lost() <-chan struct{} { return d.lost.Done() }

// Err returns nil until the GPU is lost, and then the first cause, which
// matches cuda.ErrDeviceLost.
func (d *Device) Err() error { return context.Cause(d.lost) }
