package fake

import (
	"bytes"
	"encoding/gob"
	"errors"
	"io"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/tensorferry/tensorferry/native"
)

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
	e.check(err)
	answers, childAnswers, err := os.Pipe()
	e.check(err)
	var log bytes.Buffer
	cmd := exec.Command(self, childFlags(t)...)
	cmd.Env = append(os.Environ(), exporterVariable+"="+t.Name())
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = &log, &log, []*os.File{childAnswers}
	requests, err := cmd.StdinPipe()
	e.check(err)
	e.check(errors.Join(cmd.Start(), childAnswers.Close()))

	e.in, e.out = gob.NewEncoder(requests), gob.NewDecoder(answers)
	e.crash = sync.OnceFunc(func() { _, _, _ = cmd.Process.Kill(), cmd.Wait(), answers.Close() })
	t.Cleanup(func() {
		e.Kill()
		if t.Failed() {
			t.Logf("the exporter said:\n%s", &log)
		}
	})
	e.check(errors.Join(e.out.Decode(&e.Memory), e.out.Decode(&e.Event)))
	return e
}

// Fill has the exporter queue a stall, a kernel that sets all of its memory to
// value, and a record of its event. It then makes no further driver call.
func (e *Exporter) Fill(stall time.Duration, value byte) {
	e.t.Helper()
	e.check(e.in.Encode(exporterFill{stall, value}))
	e.check(e.out.Decode(new(bool)))
}

// Kill ends the exporter with SIGKILL, and waits for that.
func (e *Exporter) Kill() { e.crash() }

func (e *Exporter) check(err error) {
	e.t.Helper()
	if err != nil {
		e.t.Fatalf("exporter: %v", err)
	}
}

// export is the other process's side.
func export(t *testing.T, size int) {
	p := NewProducer(t)
	ptr, err := p.ctx.Alloc(int64(size))
	p.check(err)
	p.Fill(ptr, size, 0)
	p.Sync()
	memory, err := p.ctx.Export(ptr)
	p.check(err)
	event, eventHandle, err := p.ctx.NewSharedEvent()
	p.check(err)

	in, out := gob.NewDecoder(os.Stdin), gob.NewEncoder(os.NewFile(3, "answers"))
	p.check(errors.Join(out.Encode(memory), out.Encode(eventHandle)))
	for {
		var fill exporterFill
		err = in.Decode(&fill)
		if errors.Is(err, io.EOF) {
			return
		}
		p.check(err)
		p.Stall(fill.Stall)
		p.Fill(ptr, size, fill.Value)
		p.check(errors.Join(p.ctx.Record(event, p.stream), out.Encode(true)))
	}
}
