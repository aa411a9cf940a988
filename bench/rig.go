package bench

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/worker"
)

const startTimeout = 30 * time.Second

var quiet = slog.New(slog.DiscardHandler)

// rig is workers in a runtime directory of their own, with this process as the
// producer. On a GPU it sends device memory through the worker that it embeds.
// In CPU mode that one serves only path stage, and it is a client of another.
type rig struct {
	options   Options
	workloads []*workload

	dir      string
	embedded *worker.Worker
	a        string // the name of the producer's worker
	device   cuda.Device
	pidOfA   int // in CPU mode
	sources  *sources
	producer producer

	abort   context.CancelCauseFunc // called when a process ends too soon
	closing atomic.Bool
	closers []func() error
}

type producer interface {
	Start(context.Context, ...client.Message) *client.Receipt
}

// withRig runs work on a rig whose workloads rotate through span bytes, and then removes every trace of it.
func withRig(ctx context.Context, options Options, span int, work func(context.Context, *rig) error) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	r := &rig{options: options, abort: abort}
	err := r.open(ctx, span)
	if err == nil {
		err = work(ctx, r)
	}
	if err != nil {
		err = cmp.Or(context.Cause(ctx), err)
	}
	r.closing.Store(true)
	for _, closer := range slices.Backward(r.closers) {
		err = errors.Join(err, closer())
	}
	return err
}

func (r *rig) onClose(closer func() error) { r.closers = append(r.closers, closer) }

func (r *rig) progress(doing string) {
	if r.options.Progress != nil {
		r.options.Progress(doing)
	}
}

func (r *rig) open(ctx context.Context, span int) (err error) {
	for _, name := range r.options.Workloads {
		w, err := parseWorkload(name, span, r.onClose)
		if err != nil {
			return err
		}
		r.workloads = append(r.workloads, w)
	}
	sourceBytes, arena := needsOf(r.workloads)
	r.progress("starting workers")
	r.dir, err = os.MkdirTemp("", "tensorferry-bench-")
	if err != nil {
		return err
	}
	r.onClose(func() error { return os.RemoveAll(r.dir) })
	// Worker b only passes descriptors on.
	if _, err := r.start(r.dir, nil, "worker", "--name", "b", "--device", "cpu", "--segment", "1MiB"); err != nil {
		return err
	}
	config := worker.Config{Name: "producer", Device: r.options.Device, CopyPath: r.options.CopyPath, Segment: arena}
	r.embedded, err = r.embed(config)
	if err != nil {
		return err
	}
	r.device, r.producer, r.a = r.embedded.Device(), r.embedded, config.Name
	if !r.onGPU() {
		r.a = "a"
		r.pidOfA, err = r.startWorker(r.dir, r.a, arena)
		if err != nil {
			return err
		}
	}
	r.sources, err = newSources(r, sourceBytes)
	if err != nil {
		return err
	}
	_, err = r.dial(ctx, r.dir, "b")
	if err == nil && !r.onGPU() {
		r.producer, err = r.dial(ctx, r.dir, r.a)
	}
	return err
}

// capFor lets an arena grow if it must, as when it is fragmented, but leaves no
// room to add a segment ahead of need, which would disturb the measurement.
func capFor(segment int64) int64 { return 2*segment - 4096 }

// embed starts a worker in this process.
func (r *rig) embed(config worker.Config) (*worker.Worker, error) {
	config.Dir, config.Arena, config.Log = r.dir, capFor(config.Segment), quiet
	w, err := worker.Start(config)
	if err == nil {
		r.onClose(w.Close)
	}
	return w, err
}

func (r *rig) onGPU() bool { return r.device.Info().Kind == cuda.KindCUDA }

func (r *rig) dial(ctx context.Context, dir, worker string) (*client.Client, error) {
	conn, err := client.Dialer{Dir: dir, Name: "producer", Wait: startTimeout}.Dial(ctx, worker)
	if err == nil {
		r.onClose(conn.Close)
	}
	return conn, err
}

// startWorker starts one in CPU mode, whose first segment is all that it should need.
func (r *rig) startWorker(dir, name string, segment int64, more ...string) (pid int, _ error) {
	sizes := []string{"--arena", fmt.Sprint(capFor(segment)), "--segment", fmt.Sprint(segment)}
	return r.start(dir, nil, slices.Concat([]string{"worker", "--name", name, "--device", "cpu"}, sizes, more)...)
}

// start runs this program until the rig closes, or this process dies.
func (r *rig) start(dir string, stdout io.Writer, args ...string) (pid int, _ error) {
	program, err := os.Executable()
	if err != nil {
		return 0, err
	}
	var stderr bytes.Buffer
	env := proc.IsolatedEnviron(dir)
	p, err := proc.Start(proc.Spec{Path: program, Args: args, Env: env, Stdout: stdout, Stderr: &stderr})
	if err != nil {
		return 0, err
	}
	go func() {
		exit := p.Wait()
		if !r.closing.Load() {
			output := bytes.TrimSpace(stderr.Bytes())
			r.abort(fmt.Errorf("%q ended too soon (%v): %s", strings.Join(args, " "), exit, output))
		}
	}()
	r.onClose(func() error {
		p.Signal(syscall.SIGKILL)
		p.Wait()
		return nil
	})
	return p.PID(), nil
}
