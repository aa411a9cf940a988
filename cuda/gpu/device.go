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
	info   cuda.Info        // the part that never changes
	link   func() cuda.Link // nil without NVML
	lanes  chan *lane       // the idle ones
	closed atomic.Bool      // set by Close
	loss   *loss
	xids   *xidWatch // nil without NVML's events

	tuning  atomic.Pointer[tuning]
	proofs  [pathCount]sync.Once
	off     [pathCount]atomic.Pointer[error] // why a path is not used
	kernels kernels

	host    registry
	events  eventPool
	imports importTable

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
	loss := new(loss)
	loss.Context, loss.cancel = context.WithCancelCause(context.Background())
	ctx.OnSticky = loss.report
	d := &Device{
		loss:    loss,
		ctx:     ctx,
		lanes:   make(chan *lane, laneCount),
		host:    registry{ctx: ctx, chunkSize: maxChunk},
		events:  eventPool{ctx: ctx, loss: loss},
		imports: importTable{ctx: ctx, loss: loss},
	}
	d.tuning.Store(inOrder(enginePaths, false))
	for i := range laneCount {
		stream, err := ctx.NewStream()
		if err != nil {
			return nil, errors.Join(fmt.Errorf("open GPU %d: %w", ordinal, err), d.Close())
		}
		d.lanes <- &lane{stream: stream, index: i}
	}

	var card *card
	d.info, card = describe(ordinal, ctx.Properties, loadNVML)
	if card != nil {
		d.link = card.link
		d.xids, err = card.watch(d.loss.report)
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
	if d.link != nil {
		info.PCIe = d.link()
	}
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
	if err != nil {
		return 0, fmt.Errorf("allocate %d bytes of device memory: %w", size, classify(err))
	}
	return cuda.Ptr(ptr), nil
}

// Free releases memory that Alloc returned. The driver may first wait for all
// of the GPU's work.
func (d *Device) Free(ptr cuda.Ptr) error {
	return wrap(fmt.Sprintf("free device memory at %#x", uint64(ptr)), classify(d.ctx.Free(uint64(ptr))))
}

// Close undoes the registrations and imports that are left, and releases the
// device. Memory from Alloc that was not freed lasts as long as the process has
// other users of the context. Closing again does nothing.
func (d *Device) Close() error {
	if d.closed.Swap(true) {
		return nil
	}
	if d.xids != nil {
		d.xids.stop.Store(true)
		defer d.xids.running.Wait()
	}
	errs := []error{d.host.close(), d.events.close(), d.imports.close(), d.kernels.close(d.ctx)}
	for len(d.lanes) > 0 {
		l := <-d.lanes
		errs = append(errs, d.ctx.DestroyStream(l.stream), d.ctx.FreePass(&l.pass))
	}
	close(d.lanes)
	errs = append(errs, d.ctx.Close())

	// In a lost context every step fails alike, so one error says it all.
	return wrap("close the GPU", classify(cmp.Or(errs...)))
}

// wrap says what was being done when an error happened. It returns nil for nil.
func wrap(doing string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", doing, err)
}

// classify makes a sticky driver error match cuda.ErrDeviceLost.
func classify(err error) error {
	if e, ok := errors.AsType[*native.Error](err); ok && e.Sticky() {
		return fmt.Errorf("%w: %w", err, cuda.ErrDeviceLost)
	}
	return err
}

// Lost returns a channel that is closed at the first sticky error of any call,
// or when NVML reports a fatal Xid error of this GPU. From then on copies and
// event waits fail at once. A pass that the driver already has ends only when
// the driver gives it back, which a GPU that hangs may never do.
func (d *Device) Lost() <-chan struct{} { return d.loss.Done() }

// Err returns nil until the GPU is lost, and then the first cause, which
// matches cuda.ErrDeviceLost.
func (d *Device) Err() error { return d.loss.err() }

// A loss latches the first reason why a GPU is lost, as the cause of a context.
type loss struct {
	context.Context
	cancel context.CancelCauseFunc
}

func (l *loss) report(cause error) { l.cancel(fmt.Errorf("%w: %w", cause, cuda.ErrDeviceLost)) }

func (l *loss) err() error { return context.Cause(l.Context) }
