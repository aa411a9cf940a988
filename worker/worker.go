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
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/peer"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/internal/wire/outbound"
	"github.com/tensorferry/tensorferry/internal/wire/rundir"
	"github.com/tensorferry/tensorferry/internal/wire/sock"
)

// Worker is a running worker. Its methods may be called from any goroutine.
type Worker struct {
	name       string
	generation uint64
	log        *slog.Logger

	dir      *rundir.Dir
	claim    *rundir.Claim
	device   cuda.Device
	uuid     string
	node     int // the device's NUMA node, or -1
	fallback string
	core     *core.Core
	mesh     *peer.Mesh
	poller   *sock.Poller
	segments sync.Map     // of uint32 to mapped
	remote   atomic.Int64 // bytes of segments on another node than that

	session *core.Session // the embedding program's
	sender  *outbound.Sender

	// Whatever uses the arena or the device is counted in running, and may
	// begin only while closing has not ended.
	gate    sync.RWMutex
	running sync.WaitGroup
	closing context.Context
	stop    context.CancelFunc
	close   func() error
}

// Start starts a worker, and returns once it serves. If a worker of that name
// is running, it fails and leaves that one alone.
func Start(config Config) (*Worker, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	w := &Worker{name: config.Name, generation: rand.Uint64() | 1, log: config.Log}
	w.closing, w.stop = context.WithCancel(context.Background())
	w.close = sync.OnceValue(w.shutDown)
	if err := w.open(config); err != nil {
		return nil, errors.Join(err, w.close())
	}
	w.running.Go(w.accept)
	return w, nil
}

// open claims the name first, so that clients who come early wait for the arena
// rather than find nobody.
func (w *Worker) open(config Config) (err error) {
	if w.dir, err = rundir.Open(config.Dir); err != nil {
		return err
	}
	if w.claim, err = w.dir.Claim(w.name, w.namesakeAnswers); err != nil {
		return err
	}
	if w.device, w.fallback, err = openDevice(config.Device); err != nil {
		return err
	}
	if err := w.tune(config.CopyPath); err != nil {
		return err
	}
	info := w.device.Info()
	if w.uuid, w.node = info.UUID, info.NUMANode; w.fallback != "" {
		w.log.Warn("no GPU, so running in CPU mode", "cause", w.fallback)
	}
	w.core, err = core.New(core.Config{
		Name:         w.name,
		Generation:   w.generation,
		Arena:        config.arena(w.node),
		ChannelLimit: config.ChannelLimit,
		Log:          w.log,
		Connect:      func(worker string) { w.mesh.Connect(worker) },
		Pin:          w.pin,
		Unpin:        w.unpin,
	})
	if err != nil {
		return err
	}
	if w.poller, err = sock.NewPoller(); err != nil {
		return err
	}
	if w.mesh, err = peer.Listen(w.name, w.generation, w.dir, w.core, w.poller, w.log); err != nil {
		return err
	}
	w.sender = outbound.NewSender(w.name, w.post)
	w.session = w.core.Open("the embedding program", embedded{w.sender}, true)
	return nil
}

// namesakeAnswers reports whether the worker that has this name is serving.
func (w *Worker) namesakeAnswers() bool {
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	conn, _, _, err := rundir.Greet[*wire.Welcome](ctx, w.dir, w.name, &wire.Hello{Version: wire.Version, Name: "probe"}, nil)
	if err == nil {
		conn.Close()
	}
	return err == nil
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

// shutDown undoes as much of open as was done.
func (w *Worker) shutDown() (err error) {
	w.gate.Lock()
	w.stop()
	w.gate.Unlock()
	if w.claim != nil {
		_ = w.claim.Listener.Close()
	}
	if w.sender != nil {
		w.sender.Fail(w.errClosed())
	}
	if w.mesh != nil {
		err = w.mesh.Close()
	}
	w.running.Wait()
	if w.poller != nil {
		w.poller.Close()
	}
	if w.core != nil {
		err = errors.Join(err, w.core.Close())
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
	return err
}

func (w *Worker) errClosed() error {
	return wire.Errorf(wire.Closed, "worker %q is closed", w.name)
}
