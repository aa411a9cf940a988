// Package worker runs a tensorferry worker: an arena of shared memory, a device
// to stage from, and the channels and keys through which passes reach clients
// and other workers.
//
// `tensorferry worker` is a thin program around this package. A program that
// embeds a worker can also send tensors straight from its own device memory,
// with one batched copy and one synchronisation for each batch. To receive, it
// connects with package client like any other.
package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/httpd"
	"github.com/tensorferry/tensorferry/internal/jobs/runners"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/otlp"
	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/transport/peer"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/worker/internal/boot"
)

// Worker is a running worker. Its methods may be called from any goroutine.
type Worker struct {
	name       string
	generation uint64
	log        *slog.Logger
	since      time.Time
	events     *events.Hub
	tracer     *otlp.Tracer // nil unless spans are exported

	mu     sync.Mutex // guards boot
	boot   *boot.Machine
	booted chan struct{} // closed when the boot has its outcome

	// The causes of these say why the GPU is lost, and why Done is closed.
	lost, ended context.Context
	lose, end   context.CancelCauseFunc

	draining     atomic.Bool
	drainTimeout atomic.Int64
	reloads      reloads
	http         atomic.Pointer[httpd.Server]

	// Boot sets these. Other goroutines use them once the worker is available.
	dir      *rundir.Dir
	claim    *rundir.Claim
	device   cuda.Device
	uuid     string
	node     int // the device's NUMA node, or -1
	fallback string
	core     *core.Core
	features
	mesh     *peer.Mesh
	poller   *sock.Poller
	profile  atomic.Pointer[label.Profile]
	runners  *runners.Manager
	demand   demand
	pool     *membership  // nil on a host of its own
	segments sync.Map     // of uint32 to mapped
	offNode  atomic.Int64 // bytes of segments on another node than that
	unpinned atomic.Bool  // some of the arena is
	fabric   fabric

	clients clientCount
	room    sock.Room // for their large frames

	session *core.Session // the embedding program's
	sender  *sender.Sender

	// Whatever uses the arena or the device is counted in running, and may
	// begin only while closing has not ended.
	gate    sync.RWMutex
	running sync.WaitGroup
	closing context.Context
	stop    context.CancelFunc
	close   func() error

	// Subscribers outlast all that, so that they see the last event.
	subscribers   sync.WaitGroup
	streaming     context.Context
	stopStreaming context.CancelFunc
}

// Start starts a worker, and returns once it serves. If a step of its boot fails,
// the error is a *Fault. If a worker of that name is running, Start fails and
// leaves that one alone.
func Start(config Config) (*Worker, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	w := &Worker{
		name: config.Name, generation: rand.Uint64() | 1, log: config.Log, since: time.Now(),
		boot: boot.New(config.Name), booted: make(chan struct{}),
		demand: demand{make(chan struct{}, 1), make(chan struct{}, 1)},
	}
	w.reloads.load, w.reloads.share = config.Reload, config.SharedSettings
	w.reloads.maxJobs = config.MaxJobs
	w.drainTimeout.Store(int64(config.DrainTimeout))
	w.lost, w.lose = context.WithCancelCause(context.Background())
	w.ended, w.end = context.WithCancelCause(context.Background())
	w.closing, w.stop = context.WithCancel(context.Background())
	w.streaming, w.stopStreaming = context.WithCancel(context.Background())
	w.events = events.New(w.generation)
	w.close = sync.OnceValue(w.shutDownInTime)
	if fault := w.start(config); fault != nil {
		return nil, errors.Join(fault, w.close())
	}
	w.running.Go(func() { w.runners.Run(w.closing) })
	w.running.Go(func() { w.serveGraphJobs(config) })
	if config.IdleExit > 0 {
		w.running.Go(idleExit{w, config.IdleExit}.watch)
	}
	return w, nil
}

// Name returns the worker's name.
func (w *Worker) Name() string { return w.name }

// Device returns the worker's device, with which a program can allocate device
// memory and upload to it. It is closed with the worker.
func (w *Worker) Device() cuda.Device { return w.device }

// enter counts the caller as running, unless the worker is closing.
func (w *Worker) enter() bool {
	w.gate.RLock()
	defer w.gate.RUnlock()
	if w.closing.Err() != nil {
		return false
	}
	w.running.Add(1)
	return true
}

// Close stops the worker, once its own copies have ended. Queued passes and
// keys are lost, and blocked calls fail; views that clients hold stay valid.
// It may be called more than once.
func (w *Worker) Close() error { return w.close() }

// lostTimeout is how long Close waits for calls into a GPU that is lost.
const lostTimeout = 5 * time.Second

// shutDownInTime is shutDown, but does not wait for ever on a lost GPU, whose
// driver may never return. What that call uses then stays until the process ends.
func (w *Worker) shutDownInTime() error {
	lost := context.Cause(w.lost)
	if lost == nil {
		return w.shutDown()
	}
	closed := make(chan error, 1)
	go func() { closed <- w.shutDown() }()
	select {
	case err := <-closed:
		return err
	case <-time.After(lostTimeout):
		return fmt.Errorf("the driver does not return: %w", lost)
	}
}

// shutDown undoes as much of the boot as was done.
func (w *Worker) shutDown() (err error) {
	w.end(nil)
	w.gate.Lock()
	w.stop()
	w.gate.Unlock()
	if w.claim != nil {
		_ = w.claim.Listener.Close()
	}
	if w.sender != nil {
		w.sender.Fail(w.errClosed())
	}
	if w.pool != nil {
		w.pool.Close()
	}
	if w.mesh != nil {
		err = w.mesh.Close()
	}
	w.running.Wait()
	w.endEvents()
	if server := w.http.Load(); server != nil {
		err = errors.Join(err, server.Close())
	}
	if w.poller != nil {
		w.poller.Close()
	}
	if w.core != nil {
		err = errors.Join(err, w.core.Close())
	}
	w.fabric.close()
	if w.caches != nil {
		w.caches.Close()
	}
	if w.device != nil {
		err = errors.Join(err, w.device.Close())
	}
	if w.claim != nil {
		w.claim.Release()
	}
	if w.dir != nil {
		w.dir.Close()
	}
	if w.tracer != nil {
		w.tracer.Close()
	}
	return err
}

func (w *Worker) errClosed() error {
	return wire.Errorf(wire.Closed, "worker %q is closed", w.name)
}
