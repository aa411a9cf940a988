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
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/worker"
)

const startPatience = 30 * time.Second

// rig is workers in a runtime directory of their own, with this process as the
// producer. On a GPU it sends device memory through the worker that it embeds.
// In CPU mode that one serves only path stage, and it is a client of another.
type rig struct {
	program  string
	dir      string
	embedded *worker.Worker
	a        string // the name of the producer's worker
	device   cuda.Device
	pidOfA   int // in CPU mode
	pool     *pool
	producer producer

	abort   context.CancelCauseFunc // called when a process ends too soon
	closing atomic.Bool
	closers []func() error
}

type producer interface {
	Start(context.Context, ...client.Message) *client.Receipt
}

// withRig runs work on a rig, and then removes every trace of it.
func withRig(ctx context.Context, options Options, n needs, work func(context.Context, *rig) error) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	r := &rig{program: options.Program, abort: abort}
	err := r.open(ctx, options, n)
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

func (r *rig) open(ctx context.Context, options Options, n needs) (err error) {
	if r.program == "" {
		if r.program, err = os.Executable(); err != nil {
			return err
		}
	}
	if r.dir, err = os.MkdirTemp("", "tensorferry-bench-"); err != nil {
		return err
	}
	r.onClose(func() error { return os.RemoveAll(r.dir) })
	// Worker b only passes descriptors on.
	if _, _, err := r.start("worker", "--name", "b", "--device", "cpu", "--segment", "1MiB"); err != nil {
		return err
	}
	config := worker.Config{Name: "producer", Device: options.Device, CopyPath: options.CopyPath, Segment: n.arena}
	if r.embedded, err = r.embed(config); err != nil {
		return err
	}
	r.device, r.producer, r.a = r.embedded.Device(), r.embedded, config.Name
	if !r.onGPU() {
		r.a = "a"
		if r.pidOfA, _, err = r.start("worker", "--name", r.a, "--device", "cpu", "--arena", fmt.Sprint(capFor(n.arena)), "--segment", fmt.Sprint(n.arena)); err != nil {
			return err
		}
	}
	if r.pool, err = newPool(r, n.sources); err != nil {
		return err
	}
	if _, err = r.dial(ctx, "b"); err == nil && !r.onGPU() {
		r.producer, err = r.dial(ctx, r.a)
	}
	return err
}

// capFor lets an arena grow if it must, as when it is fragmented, but leaves no
// room to add a segment ahead of need, which would disturb the measurement.
func capFor(segment int64) int64 { return 2*segment - 4096 }

// embed starts a worker in this process.
func (r *rig) embed(config worker.Config) (*worker.Worker, error) {
	config.Dir, config.Arena, config.Log = r.dir, capFor(config.Segment), slog.New(slog.DiscardHandler)
	w, err := worker.Start(config)
	if err == nil {
		r.onClose(w.Close)
	}
	return w, err
}

func (r *rig) onGPU() bool { return r.device.Info().Kind == cuda.KindCUDA }

func (r *rig) dial(ctx context.Context, worker string) (*client.Client, error) {
	return r.dialIn(ctx, r.dir, worker)
}

func (r *rig) dialIn(ctx context.Context, dir, worker string) (*client.Client, error) {
	conn, err := client.Dialer{Dir: dir, Name: "producer", Wait: startPatience}.Dial(ctx, worker)
	if err == nil {
		r.onClose(conn.Close)
	}
	return conn, err
}

func (r *rig) startConsumer(worker, channel string) (*consumer, error) {
	pid, stdout, err := r.start("bench", "role", "consumer", worker, channel)
	return newConsumer(pid, stdout), err
}

// start runs the program until the rig closes, or this process dies.
func (r *rig) start(args ...string) (pid int, stdout io.Reader, err error) {
	return r.startIn(r.dir, args...)
}

func (r *rig) startIn(dir string, args ...string) (pid int, stdout io.Reader, err error) {
	cmd := exec.Command(r.program, args...)
	// The host's own settings would change what is measured, or join these workers to its pool.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return strings.HasPrefix(name, "TENSORFERRY_") && name != "TENSORFERRY_SPIN"
	})
	cmd.Env = append(cmd.Env, "TENSORFERRY_DIR="+dir)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	if stdout, err = cmd.StdoutPipe(); err != nil {
		return 0, nil, err
	}
	if err := cmd.Start(); err != nil {
		return 0, nil, err
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := cmd.Wait(); !r.closing.Load() {
			r.abort(fmt.Errorf("%q ended too soon (%v): %s", strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes())))
		}
	}()
	r.onClose(func() error {
		_ = cmd.Process.Kill() // it may have ended
		<-ended
		return nil
	})
	return cmd.Process.Pid, stdout, nil
}
