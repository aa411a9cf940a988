package native

// #include "native.h"
import "C"

import (
	"cmp"
	"fmt"
	"runtime"
	"unsafe"
)

// Address returns where host starts.
func Address(host []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(host))) }

// Pass collects copies and kernel jobs for Run, in rounds. Towards the host a
// round's jobs run before its copies, and towards the device after them.
//
// The zero value is ready, and a reused Pass keeps its capacity until FreePass.
type Pass struct {
	// Mover does the jobs, if there are any.
	Mover Mover

	copies []C.tf_copy
	jobs   []Job
	spans  []C.tf_span
	rounds []C.tf_round
	pinner runtime.Pinner

	// The round that is still open.
	firstCopy, firstJob int
	jobBytes            uint64

	// The kernel reads its jobs from the last table. Those that were outgrown
	// stay, because freeing one would wait for the whole GPU.
	tables [][]byte
}

// JobDimensions is how many dimensions a Job can have.
const JobDimensions = 5

// Job is a tf_job, which kernel/move.h defines.
type Job struct {
	Packed, Spread, Skip, Bytes, Run uint64
	_                                uint64
	Count                            [JobDimensions]uint64
	Stride                           [JobDimensions]int64
}

const jobSize = 128

var _ [jobSize]byte = [unsafe.Sizeof(Job{})]byte{}

// A block's 256 threads get about this much of a job: two words each.
const sliceBytes = 8 << 10

// Add appends a copy. Host must lie wholly inside one registration, or wholly
// outside all of them. Unless the caller says that it is registered, it may
// be Go's memory, and is pinned until Run returns.
func (p *Pass) Add(host []byte, device uint64, registered bool) {
	if !registered {
		p.pinner.Pin(unsafe.SliceData(host))
	}
	p.copies = append(p.copies, C.tf_copy{
		host:   C.uintptr_t(Address(host)),
		device: C.tf_ptr(device),
		size:   C.size_t(len(host)),
	})
}

// AddJob appends a job. All jobs of a round get as many threads, so they should
// not differ wildly in size.
func (p *Pass) AddJob(job Job) {
	p.jobs = append(p.jobs, job)
	p.jobBytes += job.Bytes
}

// Require has Run check, before anything else, that size bytes at device are
// allocated on this GPU. Unless they are one tensor's, several allocations may
// share them.
func (p *Pass) Require(device uint64, size int64, oneTensor bool) {
	p.spans = append(p.spans, C.tf_span{start: C.tf_ptr(device), size: C.size_t(size), one_tensor: C.bool(oneTensor)})
}

// EndRound makes what is added next wait for what has been added.
func (p *Pass) EndRound() {
	jobs, copies := len(p.jobs)-p.firstJob, len(p.copies)-p.firstCopy
	slices := min(max(p.jobBytes/uint64(max(jobs, 1))/sliceBytes, 1), 1<<16-1)
	p.rounds = append(p.rounds, C.tf_round{jobs: C.size_t(jobs), copies: C.size_t(copies), slices: C.uint(slices)})
	p.firstCopy, p.firstJob, p.jobBytes = len(p.copies), len(p.jobs), 0
}

// Reset empties p.
func (p *Pass) Reset() {
	p.copies, p.jobs, p.spans, p.rounds = p.copies[:0], p.jobs[:0], p.spans[:0], p.rounds[:0]
	p.firstCopy, p.firstJob, p.jobBytes = 0, 0, 0
	p.pinner.Unpin()
}

// SpanError says that memory named to Require is not there.
type SpanError struct {
	Start     uint64
	Size      int64
	OneTensor bool
}

func (e *SpanError) Error() string {
	return fmt.Sprintf("the %d bytes at %#x are not within one allocation of this GPU", e.Size, e.Start)
}

// Direction is the way that a pass's bytes go.
type Direction bool

// The directions.
const (
	ToHost   Direction = true
	ToDevice Direction = false
)

// Report says what Run did, whether or not it failed.
type Report struct {
	Copies, Syncs uint64
	// BatchRefused means that the driver answered the batch call with
	// "unsupported", and the loop took over.
	BatchRefused bool
}

// Run submits p to s and synchronises s once, all in one cgo call unless p has
// more jobs than ever, and empties p. When it returns, with or without an error,
// nothing of p is in flight.
//
// With batch set, it uses the driver's batch call for more than one copy. It
// cuts a copy that runs from one device allocation into the next.
func (c *Context) Run(p *Pass, s Stream, dir Direction, batch bool) (Report, error) {
	defer p.Reset()
	p.EndRound()
	table, err := c.writeTable(p)
	if err != nil {
		return Report{}, err
	}
	kernel := p.Mover.scatter
	if dir == ToHost {
		kernel = p.Mover.gather
	}
	r := C.tf_run(C.tf_pass{
		ctx: c.handle, stream: C.uintptr_t(s), kernel: kernel.function, ordinal: c.ordinal, table: C.tf_ptr(table),
		span_count: C.size_t(len(p.spans)), round_count: C.size_t(len(p.rounds)),
		to_host: C.bool(dir), batch: C.bool(batch),
	}, unsafe.SliceData(p.spans), unsafe.SliceData(p.rounds), unsafe.SliceData(p.copies))

	err = c.check(r.result)
	if err == nil && int(r.good_spans) < len(p.spans) {
		bad := p.spans[r.good_spans]
		err = &SpanError{uint64(bad.start), int64(bad.size), bool(bad.one_tensor)}
	}
	return Report{Copies: uint64(r.copies), Syncs: uint64(r.syncs), BatchRefused: bool(r.batch_refused)}, err
}

// writeTable puts p's jobs where the kernel can read them.
func (c *Context) writeTable(p *Pass) (uintptr, error) {
	if len(p.jobs) == 0 {
		return 0, nil
	}
	jobs := unsafe.Slice((*byte)(unsafe.Pointer(&p.jobs[0])), len(p.jobs)*jobSize)
	if n := len(p.tables); n == 0 || len(p.tables[n-1]) < len(jobs) {
		table, err := c.AllocHost(max(2*len(jobs), 1024*jobSize))
		if err != nil {
			return 0, err
		}
		p.tables = append(p.tables, table)
	}
	table := p.tables[len(p.tables)-1]
	copy(table, jobs)
	return Address(table), nil
}

// FreePass releases the pinned memory that p has gathered.
func (c *Context) FreePass(p *Pass) error {
	var first error
	for _, table := range p.tables {
		first = cmp.Or(first, c.FreeHost(table))
	}
	p.tables = nil
	return first
}
