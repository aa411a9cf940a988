package launch

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/cuda/gpu"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Supervision is what Up tells a worker, as JSON in the hidden flag SupervisionFlag.
type Supervision struct {
	// Index is added to the ports in the worker's settings.
	Index int
	// Fallback is used if the file is broken at a restart, as after a refused reload.
	Fallback config.Config
}

// SupervisionFlag is the name of that flag.
const SupervisionFlag = "supervised"

// Up runs a worker for each device of this host, and a command that uses them.
type Up struct {
	Config config.Config
	Flags  *config.Flags
	Log    *slog.Logger

	CPUs       int // unless zero, the number of workers in CPU mode
	RequireGPU bool
	Prefix     *string // of the workers' names; nil for the default
	Command    []string

	OnReady  func(workers []string) // called only if there is no Command
	OnReload func()
}

// Run returns when the workers and the command have ended. The status is the command's.
func (u *Up) Run(ctx context.Context) (status int, _ error) {
	args := u.Flags.Args("device", "join")
	if u.Config.Listen != "" && u.Config.State == "" { // a worker that restarts must keep its keys
		state, err := os.MkdirTemp("", "tensorferry-state")
		if err != nil {
			return 0, err
		}
		defer func() { _ = os.RemoveAll(state) }()
		u.Config.State = state
		args = append(args, "--state="+state)
	}
	workers, err := u.plan()
	if err == nil && len(u.Command) > 0 {
		u.Command[0], err = exec.LookPath(u.Command[0])
	}
	if err != nil {
		return 0, err
	}
	dir, err := rundir.Open("")
	if err != nil {
		return 0, err
	}
	defer dir.Close()
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	if ctx.Err() != nil {
		return 0, nil
	}
	f, err := startFleet(dir, workers, args, u.Log)
	if err != nil {
		return 0, err
	}
	return u.serve(f, signals, func() (*proc.Process, error) { return u.begin(workers, dir) })
}

// plan gives each device's worker its full name and its settings.
func (u *Up) plan() ([]worker, error) {
	workers, err := u.onDevices()
	for i := range workers {
		w := &workers[i]
		w.name = u.nameFor(w.name)
		supervision, _ := json.Marshal(Supervision{i, u.Config})
		w.args = append(w.args, "--"+SupervisionFlag+"="+string(supervision))
		if u.Config.Join != "" { // a command line is public
			w.env = append(w.env, proc.TokenVariable+"="+u.Config.Join)
		}
		if _, err := u.Config.ForWorker(i); err != nil {
			return nil, err
		}
		if err := wire.CheckWorkerName(w.name); err != nil {
			return nil, config.Usagef("%w", err)
		}
	}
	return workers, err
}

func (u *Up) onDevices() (workers []worker, _ error) {
	device := u.Config.Device
	if device == "cpu" && u.RequireGPU {
		return nil, config.Usagef("--require-gpu contradicts the device cpu")
	} else if u.CPUs > 0 || device == "cpu" {
		for i := range max(u.CPUs, 1) {
			workers = append(workers, worker{name: fmt.Sprint("cpu", i), args: []string{"--device=cpu"}})
		}
		return workers, nil
	}
	gpus, err := gpu.List()
	for _, info := range gpus {
		if device == "auto" || device == fmt.Sprint("cuda:", info.Ordinal) {
			// Each process sees only its own GPU, by UUID, so that a restart finds it even if another has gone.
			env := []string{"CUDA_VISIBLE_DEVICES=" + info.UUID}
			workers = append(workers, worker{fmt.Sprint("gpu", info.Ordinal), []string{"--device=cuda:0"}, env})
		}
	}
	switch {
	case len(workers) > 0:
		return workers, nil
	case device != "auto":
		return nil, fmt.Errorf("device %s: %w", device, cmp.Or(err, os.ErrNotExist))
	case u.RequireGPU:
		return nil, fmt.Errorf("a GPU is required, and there is none: %w", err)
	}
	// This worker looks for a GPU too, so that its status says why there is none.
	return []worker{{name: "cpu0", args: []string{"--device=auto"}}}, nil
}

func (u *Up) nameFor(device string) string {
	var prefix string
	if u.Prefix != nil {
		prefix = *u.Prefix
	} else if u.Config.Listen != "" {
		host, _ := os.Hostname()
		prefix, _, _ = strings.Cut(host, ".")
		prefix = prefix[:min(len(prefix), wire.MaxWorkerName-len("-cpu255"))]
	}
	if prefix == "" {
		return device
	}
	return strings.TrimSuffix(prefix, "-") + "-" + device
}

// begin announces that the workers are ready, and starts the command if there is one.
func (u *Up) begin(workers []worker, dir *rundir.Dir) (*proc.Process, error) {
	var names []string
	for _, w := range workers {
		names = append(names, w.name)
	}
	u.Log.Info("all workers are ready", "workers", strings.Join(names, " "), "dir", dir.Path())
	proc.Notify(u.Log, daemon.SdNotifyReady)
	if len(u.Command) == 0 { // else standard output is the command's
		u.OnReady(names)
		return nil, nil
	}
	return proc.Start(proc.Spec{
		Path: u.Command[0], Args: u.Command[1:], Env: proc.Environ(dir.Path()),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, Foreground: true, Tree: true,
	})
}

// serve runs until the workers and the command have ended. A signal to stop goes
// to the command first, since it may need its workers to finish.
func (u *Up) serve(f *fleet, signals <-chan os.Signal, begin func() (*proc.Process, error)) (status int, err error) {
	var command *proc.Process
	var commandEnded <-chan struct{}
	ready, fleetEnded := f.ready, f.done
	stopWith := syscall.SIGINT
	interrupted := false
	for fleetEnded != nil || command != nil {
		select {
		case <-ready:
			ready = nil
			command, err = begin()
			if err != nil {
				f.stop(syscall.SIGINT)
			} else if command != nil {
				commandEnded = command.Done()
			}
		case <-commandEnded:
			status = command.Wait().Status
			command, commandEnded = nil, nil
			f.stop(stopWith)
		case <-fleetEnded:
			ready, fleetEnded = nil, nil
			if command != nil {
				command.Signal(syscall.SIGTERM)
			}
		case received := <-signals:
			if received == syscall.SIGHUP {
				u.OnReload()
				for _, s := range f.services {
					s.Hangup()
				}
				continue
			}
			stopWith = received.(syscall.Signal)
			if received == syscall.SIGINT && interrupted {
				stopWith = syscall.SIGKILL
			}
			interrupted = interrupted || received == syscall.SIGINT
			proc.Notify(u.Log, daemon.SdNotifyStopping)
			ready = nil
			if command == nil {
				f.stop(stopWith)
			} else if stopWith != syscall.SIGINT || !inForeground() { // else the terminal has told it
				command.Signal(stopWith)
			}
		}
	}
	return status, cmp.Or(err, f.wait())
}

func inForeground() bool {
	terminal, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer func() { _ = terminal.Close() }()
	group, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPGRP)
	return err == nil && group == syscall.Getpgrp()
}
