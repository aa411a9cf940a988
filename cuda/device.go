// Package cuda defines the device that a worker stages from, and plans its
// copies. It needs no cgo: package gpu implements Device with the NVIDIA
// driver, and package cpu with host memory.
//
// Invariants of every Device:
//   - One call of ToHost or ToDevice is one pass: one submission and one
//     synchronisation, however many copies it lists.
//   - When that call returns, with or without an error, none of its copies is
//     in flight.
//   - The copies of a pass are unordered, so their destinations must not overlap.
//
// [Merge], [Pattern] and [Planner] touch no device, and serve those who
// implement one.
package cuda

import (
	"context"
	"errors"
)

// Ptr is an address in device memory.
type Ptr uint64

// Stream is a CUstream of the device's primary context. Zero is the legacy
// default stream.
type Stream uintptr

// Handle is a CUipcMemHandle or a CUipcEventHandle: the name under which one
// process offers an allocation or an event to others on its host.
type Handle [64]byte

// Copy pairs len(Host) bytes of host memory with as many at Device.
//
// Neighbours merge only as far as the capacity of Host reaches, so a slice of
// a segment should keep the capacity that is left in that segment.
type Copy struct {
	Host   []byte
	Device Ptr

	// Pattern, unless nil, says where the device's bytes lie. Host then has all
	// of them, in row-major order, and they must lie within one allocation.
	Pattern *Pattern
}

// Device moves bytes between its own memory and the host's. All methods but
// Close may be called concurrently, from any goroutine.
type Device interface {
	// Info describes the device and the copy path in use.
	Info() Info
	// Stats returns the device's counters.
	Stats() Stats

	// Register pins host memory for fast copies. After an error the part that
	// could not be pinned stays usable, more slowly, and is counted in Stats.
	// Either way, call Unregister with the same slice before unmapping it.
	Register(host []byte) error
	// Unregister undoes Register. No copy may be using the memory.
	Unregister(host []byte) error

	// Alloc returns size bytes of device memory, to be given back with Free.
	Alloc(size int64) (Ptr, error)
	// Free releases memory that Alloc returned.
	Free(Ptr) error

	// Record marks the work queued on stream so far.
	Record(stream Stream) (Event, error)

	// Import maps a whole allocation of another process, and returns its size
	// as the driver tells it. Importing a handle again gives the same base, and
	// takes another CloseImport.
	Import(Handle) (base Ptr, size int64, err error)
	// CloseImport undoes one Import. No copy may be using the memory.
	CloseImport(base Ptr) error
	// ImportEvent opens an event of another process. Wait may be called again
	// after each new record, also concurrently, and follows the latest record.
	// Release closes the event.
	ImportEvent(Handle) (Event, error)

	// ToHost fills each Host from device memory. It may overwrite copies.
	ToHost(copies []Copy) error
	// ToDevice fills device memory from each Host. It may overwrite copies.
	ToDevice(copies []Copy) error

	// Close releases the device, once every other call has returned.
	Close() error
}

// Event is a point in a stream's work.
type Event interface {
	// Wait returns once the work before the event has ended, or with ctx's
	// error. It is not a device synchronisation and holds up no other pass.
	Wait(ctx context.Context) error
	// Release gives the event back. Call it once, after the last Wait.
	Release()
}

// The kinds of device.
const (
	KindCPU  = "cpu"
	KindCUDA = "cuda"
)

// Info describes a device. Except for NUMANode, fields that do not apply, or
// that the driver cannot tell, are zero.
type Info struct {
	Kind        string // KindCPU or KindCUDA
	Ordinal     int    // CUDA's index of the GPU
	Name        string
	UUID        string // as NVML prints it: "GPU-" and 8-4-4-4-12 hex digits
	MemoryBytes int64
	UsedBytes   int64  // of those, by all processes, when the device was opened
	Driver      string // the CUDA version that the driver supports, such as "13.0"
	Exclusive   bool   // only one process may have a context on the GPU
	PCIe        Link   // the link as it is now
	MaxPCIe     Link   // the best link that the GPU and its slot allow

	// NUMANode is the host's node that is nearest to the GPU, or -1 if unknown.
	NUMANode int
	// PCIBusID is the GPU's address, such as "0000:3B:00.0", or empty.
	PCIBusID string

	// CopyPath names how copies are made. On a GPU it is a Path, or several
	// joined by "+" if the choice depends on the pass.
	CopyPath string
	// Warnings says, a sentence each, why the device is slower or less well
	// described than it could be.
	Warnings []string
}

// Link is a PCIe link.
type Link struct {
	Generation, Width int
}

// Stats counts a device's work since it was opened.
type Stats struct {
	Syncs  uint64 // synchronisations: one for each ToHost or ToDevice that moved bytes
	Copies uint64 // copies issued, after merging and splitting; a kernel launch is one
	Bytes  uint64 // bytes copied

	// Passes counts a GPU's passes by Path. One that launched a kernel for any
	// of its tensors counts under that kernel's path.
	Passes [len(pathNames)]uint64

	PinnedBytes   int64 // registered now, and pinned
	UnpinnedBytes int64 // registered now, but refused by the driver
	Imports       int   // allocations of other processes that are open now
}

// ErrDeviceLost matches, by errors.Is, a failure after which the device can do
// no more work until the process restarts.
var ErrDeviceLost = errors.New("the GPU is lost to this process, which must restart")
