package worker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/httpd"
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
			_ = w.feed(func() boot.Outcome { return w.boot.Fail(fault) })
			return fault
		}
	}
	return nil
}

func (w *Worker) learn(fact boot.Fact) {
	_ = w.feed(func() boot.Outcome { return w.boot.Learn(fact) })
}

// feed gives the boot machine an input, and returns the fault that it brought about, if any.
func (w *Worker) feed(input func() boot.Outcome) *Fault {
	w.mu.Lock()
	defer w.mu.Unlock()
	if input() == 0 {
		return nil
	}
	defer close(w.booted)
	_, fault := w.boot.Outcome()
	if fault == nil {
		w.events.Note(wire.KindNodeAccepting, nil)
		return nil
	}
	detail := events.Say(fault.Error())
	detail.Reason = fault.Kind
	switch fault.Kind {
	case boot.WorkerStartup:
		w.events.Note(wire.KindResourceBackendInitFailed, detail)
	case boot.ArenaConstruction:
		w.events.Note(wire.KindResourceAllocationFailed, detail)
	}
	w.events.Note(wire.KindNodeUnavailable, detail)
	return fault
}

// admit refuses a greeting that is meant for another worker, and then any unless this one has become available.
func (w *Worker) admit(name string) error {
	if err := w.boot.Addressed(name); err != nil {
		return err
	}
	select {
	case <-w.booted:
	case <-time.After(bootGrace):
	}
	if lost := context.Cause(w.lost); lost != nil {
		return wire.Errorf(wire.Unavailable, "%v", lost)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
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
	// The reserve is opened before the start goes on, so that no file that comes and goes has a lower number.
	reserve, _ := os.Open("/")
	w.running.Go(func() { w.accept(reserve) })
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
	status, err := admin.Identify(ctx, w.dir, w.name)
	if err != nil {
		return socketFault(err)
	}
	w.learn(boot.ControlAccepted)
	return w.feed(func() boot.Outcome { return w.boot.Confirm(status.Name) })
}

// serveHTTP starts early in boot, so that probes can tell booting from dead.
func (w *Worker) serveHTTP(config Config) *Fault {
	if config.HTTP == "" {
		return nil
	}
	server, err := httpd.Listen(httpd.Config{
		Addr: config.HTTP, Pprof: config.Pprof, Status: w.status, Events: w.events, Log: w.log,
	})
	if err != nil {
		return newFault(boot.TransportEndpoint, err, "give --http a free port on an address of this host")
	}
	w.http.Store(server)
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
	if fault := w.fabric.open(config, w.device.Info().PCIBusID); fault != nil {
		return fault
	}
	var err error
	w.core, err = core.New(core.Config{
		Name:       w.name,
		Generation: w.generation,
		OnThisHost: w.dir.Running,
		Arena: arena.Config{
			Node:         new(w.node),
			GrowAhead:    true,
			Name:         w.name,
			Capacity:     config.Arena,
			SegmentSize:  config.Segment,
			FirstSegment: config.FirstSegment,
			RetireAfter:  config.RetireAfter,
			SpillDir:     config.Spill,
			SpillAfter:   config.SpillAfter,
		},
		ChannelLimit: config.ChannelLimit,
		Log:          w.log,
		Events:       w.events,
		Tracer:       w.startTracer(),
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
	return w.fabric.checkRegistered()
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
