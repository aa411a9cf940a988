package fake

import (
	"bytes"
	_ "embed"
	"encoding/gob"
	"errors"
	"io"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/native"
)

//go:embed delayed_fill.ptx
var delayedFill string

// Producer plays a model: it queues kernels on a stream of its own on GPU 0.
// It works on the fake and on a real GPU.
type Producer struct {
	t      testing.TB
	ctx    *native.Context
	stream native.Stream
	kernel native.Kernel
}

// NewProducer returns a Producer whose work is waited for when the test ends.
func NewProducer(t testing.TB) *Producer {
	t.Helper()
	p := &Producer{t: t}
	var err error
	p.ctx, err = native.Open(0)
	require.NoError(p.t, err)
	t.Cleanup(func() { require.NoError(p.t, p.ctx.Close()) })
	p.stream, err = p.ctx.NewStream()
	require.NoError(p.t, err)
	p.kernel, err = p.ctx.LoadKernel(delayedFill, "delayed_fill")
	require.NoError(p.t, err)
	t.Cleanup(func() {
		err := errors.Join(p.ctx.Sync(p.stream), p.ctx.UnloadKernel(p.kernel), p.ctx.DestroyStream(p.stream))
		require.NoError(p.t, err)
	})
	return p
}

// Stream returns the producer's CUstream, which does not block the legacy one.
func (p *Producer) Stream() uintptr { return uintptr(p.stream) }

// Stall queues a kernel that takes d. It cannot be cancelled, and a real
// driver waits for it in calls that free or unregister memory.
func (p *Producer) Stall(d time.Duration) {
	p.t.Helper()
	require.NoError(p.t, p.ctx.Launch(p.kernel, p.stream, 1, 1, native.KernelArgs{3: uint64(d)}))
}

// Fill queues a kernel that sets size bytes of device memory to value.
func (p *Producer) Fill(ptr uint64, size int, value byte) {
	p.t.Helper()
	require.NoError(p.t, p.ctx.Launch(p.kernel, p.stream, 1, 1024, native.KernelArgs{ptr, uint64(size), uint64(value)}))
}

// Sync waits for the producer's work. The fake counts it as a call of
// cuStreamSynchronize.
func (p *Producer) Sync() {
	p.t.Helper()
	require.NoError(p.t, p.ctx.Sync(p.stream))
}

const exporterVariable = "FAKE_CUDA_EXPORTER" // the test that this process exports for

// Exporter plays a model in another process: it has memory and an event on GPU 0
// for the caller to import. It works on the fake and on a real GPU.
type Exporter struct {
	Memory, Event native.Handle

	t     testing.TB
	in    *gob.Encoder
	out   *gob.Decoder
	crash func()
}

type exporterFill struct {
	Stall time.Duration
	Value byte
}

// NewExporter starts a process that exports size bytes of zeros, and an event
// that it has not recorded. That process runs the calling test up to this call,
// so make it first, and once.
func NewExporter(t *testing.T, size int) *Exporter {
	t.Helper()
	if os.Getenv(exporterVariable) == t.Name() {
		export(t, size)
		t.SkipNow()
	}
	e := &Exporter{t: t}
	self, err := os.Executable()
	require.NoError(e.t, err)
	answers, childAnswers, err := os.Pipe()
	require.NoError(e.t, err)
	var log bytes.Buffer
	cmd := exec.Command(self, childFlags(t)...)
	cmd.Env = append(os.Environ(), exporterVariable+"="+t.Name())
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = &log, &log, []*os.File{childAnswers}
	requests, err := cmd.StdinPipe()
	require.NoError(e.t, err)
	require.NoError(e.t, errors.Join(cmd.Start(), childAnswers.Close()))

	e.in, e.out = gob.NewEncoder(requests), gob.NewDecoder(answers)
	e.crash = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		_ = answers.Close()
	})
	t.Cleanup(func() {
		e.Kill()
		if t.Failed() {
			t.Logf("the exporter said:\n%s", &log)
		}
	})
	require.NoError(e.t, errors.Join(e.out.Decode(&e.Memory), e.out.Decode(&e.Event)))
	return e
}

// Fill has the exporter queue a stall, a kernel that sets all of its memory to
// value, and a record of its event. It then makes no further driver call.
func (e *Exporter) Fill(stall time.Duration, value byte) {
	e.t.Helper()
	require.NoError(e.t, e.in.Encode(exporterFill{stall, value}))
	require.NoError(e.t, e.out.Decode(new(bool)))
}

// Kill ends the exporter with SIGKILL, and waits for that.
func (e *Exporter) Kill() { e.crash() }

// export is the other process's side.
func export(t *testing.T, size int) {
	p := NewProducer(t)
	ptr, err := p.ctx.Alloc(int64(size))
	require.NoError(p.t, err)
	p.Fill(ptr, size, 0)
	p.Sync()
	memory, err := p.ctx.Export(ptr)
	require.NoError(p.t, err)
	event, eventHandle, err := p.ctx.NewSharedEvent()
	require.NoError(p.t, err)

	in, out := gob.NewDecoder(os.Stdin), gob.NewEncoder(os.NewFile(3, "answers"))
	require.NoError(p.t, errors.Join(out.Encode(memory), out.Encode(eventHandle)))
	for {
		var fill exporterFill
		err = in.Decode(&fill)
		if errors.Is(err, io.EOF) {
			return
		}
		require.NoError(p.t, err)
		p.Stall(fill.Stall)
		p.Fill(ptr, size, fill.Value)
		require.NoError(p.t, errors.Join(p.ctx.Record(event, p.stream), out.Encode(true)))
	}
}
