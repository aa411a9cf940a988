package worker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/peer"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/worker/internal/boot"
)

// Fault is the error of a worker that did not come up. Its fields are Kind, Err
// and Fix.
type Fault = boot.Fault

func newFault(kind string, err error, fix string) *Fault {
	return &Fault{Kind: kind, Err: err, Fix: fix}
}

// bootGrace is how long a greeting waits for the boot to end before it is
// refused. It spares most programs that start a worker the need to try again.
const bootGrace = time.Second

// start takes the start-up steps, and feeds the boot machine. The socket comes
// first, so that the slow steps can be watched.
func (w *Worker) start(config Config) *Fault {
	w.events.Note(wire.KindNodeStarting, events.Say("", "worker", w.name))
	w.learn(boot.ProcessAlive)
	for _, step := range []func(Config) *Fault{
		w.register, w.confirm, w.serveHTTP, w.startDevice, w.mapArena, w.bind, w.openInbox, w.joinPool,
	} {
		if fault := step(config); fault != nil {
			w.feed(func() boot.Outcome { return w.boot.Fail(fault) })
		}
		w.mu.Lock()
		_, fault := w.boot.Outcome()
		w.mu.Unlock()
		if fault != nil {
			return fault
		}
	}
	return nil
}

func (w *Worker) learn(fact boot.Fact) {
	w.feed(func() boot.Outcome { return w.boot.Learn(fact) })
}

func (w *Worker) feed(input func() boot.Outcome) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch input() {
	case 0:
		return
	case boot.Available:
		w.events.Note(wire.KindNodeAccepting, nil)
	case boot.Faulted:
		_, fault := w.boot.Outcome()
		detail := events.Say(fault.Error())
		detail.Reason = fault.Kind
		switch fault.Kind {
		case boot.WorkerStartup:
			w.events.Note(wire.KindResourceBackendInitFailed, detail)
		case boot.ArenaConstruction:
			w.events.Note(wire.KindResourceAllocationFailed, detail)
		}
		w.events.Note(wire.KindNodeUnavailable, detail)
	}
	close(w.booted)
}

// addressed refuses a greeting that is meant for another worker.
func (w *Worker) addressed(name string) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.boot.Addressed(name)
}

// admit is addressed, and also refuses unless the worker has become available.
func (w *Worker) admit(name string) error {
	if err := w.addressed(name); err != nil {
		return err
	}
	select {
	case <-w.booted:
	case <-time.After(bootGrace):
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.lost != nil {
		return wire.Errorf(wire.Unavailable, "%v", w.lost)
	}
	return w.boot.Admit(name)
}

func (w *Worker) register(config Config) *Fault {
	err := wire.CheckWorkerName(w.name)
	if err != nil {
		return newFault(boot.InvalidIdentity, err, "choose a name such as gpu0 or encoder-1")
	}
	w.dir, err = rundir.Open(config.Dir)
	if err == nil {
		w.claim, err = w.dir.Claim(w.name, w.namesakeAnswers)
	}
	if errors.Is(err, wire.Busy) {
		return newFault(boot.InvalidIdentity, err, "stop that worker or choose another name")
	} else if err != nil {
		return socketFault(err)
	}
	w.running.Go(w.accept)
	if config.Listen == "" {
		w.learn(boot.PoolJoinBegun)
	}
	return nil
}

func socketFault(err error) *Fault {
	return newFault(boot.TransportEndpoint, err,
		"set TENSORFERRY_DIR to a folder of this user's own, in which it can make sockets")
}

// namesakeAnswers reports whether the worker that has this name means to stay.
func (w *Worker) namesakeAnswers() bool {
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	status, err := admin.Status(ctx, w.dir, w.name)
	return err == nil && status.State != wire.StateFaulted && status.State != wire.StateStopped
}

// confirm dials the worker as anyone else would.
func (w *Worker) confirm(Config) *Fault {
	ctx, cancel := context.WithTimeout(context.Background(), greetingTimeout)
	defer cancel()
	name, err := admin.Identify(ctx, w.dir, w.name)
	if err != nil {
		return socketFault(err)
	}
	w.learn(boot.ControlAccepted)
	w.feed(func() boot.Outcome { return w.boot.Confirm(name) })
	return nil
}

func (w *Worker) startDevice(config Config) *Fault {
	w.events.Note(wire.KindResourceBackendInitStarted, events.Say("", "device", config.Device))
	var err error
	w.device, w.fallback, err = openDevice(config.Device, config.Standalone)
	if err != nil {
		return newFault(boot.WorkerStartup, err,
			"run `tensorferry doctor` to check the driver and the GPUs, or use --device cpu")
	}
	if err := tune(w.device, config.CopyPath, w.fallback); err != nil {
		return newFault(boot.WorkerStartup, err, "use --copy-path auto, and run `tensorferry doctor` if that fails too")
	}
	info := w.device.Info()
	w.noteAll(events.Say(info.Name, "kind", info.Kind, "copy_path", info.CopyPath),
		wire.KindResourceDeviceSelected, wire.KindResourceBackendInitCompleted, wire.KindResourceDeviceReady)
	for _, warning := range info.Warnings {
		w.events.Note(wire.KindDiagnosticWarningRaised, events.Say(warning))
	}
	w.uuid, w.node = info.UUID, info.NUMANode
	if w.fallback != "" {
		w.events.Note(wire.KindResourceCPUFallback, events.Say(w.fallback))
		w.log.Warn("no GPU, so running in CPU mode", "cause", w.fallback)
	}
	w.profile.Store(new(profileOf(w.device, config)))
	w.learn(boot.DeviceReady)
	return nil
}

func (w *Worker) mapArena(config Config) *Fault {
	var err error
	w.core, err = core.New(core.Config{
		Name:         w.name,
		Generation:   w.generation,
		Arena:        config.arena(w.node),
		ChannelLimit: config.ChannelLimit,
		Log:          w.log,
		Events:       w.events,
		Connect:      func(worker string) { w.mesh.Connect(worker) },
		Pin:          w.pin,
		Unpin:        w.unpin,
	})
	if err != nil {
		fix := "give --arena and --segment sizes that fit the free memory, or raise the memory limit"
		if config.Spill != "" {
			fix += "; --spill must be a folder that this user can write to"
		}
		return newFault(boot.ArenaConstruction, err, fix)
	}
	w.addFeatures(config)
	w.learn(boot.ArenaMapped)
	return nil
}

func (w *Worker) bind(Config) *Fault {
	var err error
	w.poller, err = sock.NewPoller()
	if err != nil {
		return newFault(boot.TransportEndpoint, fmt.Errorf("poll sockets: %w", err),
			"raise the limit on open files, ulimit -n")
	}
	w.mesh, err = peer.Listen(w.name, w.generation, w.dir, links{w.core, w.remote}, w.poller, w.log)
	if err != nil {
		return socketFault(err)
	}
	w.learn(boot.TransportBound)
	return nil
}

func (w *Worker) openInbox(config Config) *Fault {
	if err := w.prepareRunners(config); err != nil {
		return newFault(boot.WorkerStartup, err, "list fewer runners")
	}
	w.sender = sender.NewSender(w.name, w.post)
	w.sender.Log = w.log
	w.session = w.core.Open("the embedding program", embedded{w.sender}, true)
	w.running.Go(w.watchDevice)
	w.learn(boot.InboxOpen)
	return nil
}
