package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/cuda/gpu"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/proc/launch"
	"github.com/tensorferry/tensorferry/internal/proc/notify"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const maxCPUWorkers = 256

type up struct {
	*settings
	cpus       int
	requireGPU bool
	prefix     *string // of the workers' names; nil for the default
	command    []string
}

func upCommand() *cobra.Command {
	var u up
	cmd := &cobra.Command{
		Use:   "up [-- COMMAND...]",
		Short: "Run a worker for each GPU, and restart those that die",
		Long: `Run a worker for each visible GPU, named gpu0, gpu1 and so on, or else one in
CPU mode, named cpu0. A worker that dies is restarted.

COMMAND starts once all are ready. When it ends they stop, and up exits with its
status. SIGTERM drains the workers, SIGINT stops them at once, and SIGHUP reloads
them. With --http, each worker takes the next port.`,
		Example: "  tensorferry up --arena 8GiB --http 7450\n  tensorferry up --cpu 2 -- python pipeline.py",
	}
	flags := config.Register(cmd.Flags(), "name")
	cmd.Flags().IntVar(&u.cpus, "cpu", 0, "run `N` workers in CPU mode, whatever GPUs there are")
	cmd.Flags().BoolVar(&u.requireGPU, "require-gpu", false, "fail if there is no GPU")
	prefix := cmd.Flags().String("name-prefix", "", "name the workers `PREFIX`-gpu0 and so on (default in a pool: the host's name)")
	cmd.MarkFlagsMutuallyExclusive("cpu", "require-gpu")
	cmd.MarkFlagsMutuallyExclusive("cpu", "device")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if u.command = args; len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
			return usagef("put -- before the command %q", args[0])
		} else if cmd.Flags().Changed("cpu") && (u.cpus < 1 || u.cpus > maxCPUWorkers) {
			return usagef("--cpu must be from 1 to %d", maxCPUWorkers)
		} else if u.settings, err = loadSettings(flags, nil); err != nil {
			return err
		}
		if cmd.Flags().Changed("name-prefix") {
			u.prefix = prefix
		}
		return u.failed(u.run(cmd.Context()))
	}
	return cmd
}

func (u *up) plan() ([]launch.Worker, error) {
	if u.Device == "cpu" && u.requireGPU {
		return nil, usagef("--require-gpu contradicts the device cpu")
	} else if u.cpus > 0 || u.Device == "cpu" {
		return launch.OnCPU(max(u.cpus, 1), false), nil
	}
	gpus, err := gpu.List()
	if u.Device != "auto" {
		gpus = slices.DeleteFunc(gpus, func(info cuda.Info) bool { return fmt.Sprint("cuda:", info.Ordinal) != u.Device })
		if len(gpus) == 0 {
			return nil, fmt.Errorf("device %s: %w", u.Device, cmp.Or(err, os.ErrNotExist))
		}
	} else if err != nil && u.requireGPU {
		return nil, fmt.Errorf("a GPU is required, and there is none: %w", err)
	} else if err != nil {
		return launch.OnCPU(1, true), nil
	}
	return launch.OnGPUs(gpus), nil
}

func (u *up) run(ctx context.Context) error {
	args := u.flags.Args("device", "join")
	if u.Listen != "" && u.State == "" { // a worker that restarts must keep its keys
		state, err := os.MkdirTemp("", "tensorferry-state")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(state) }()
		u.State, args = state, append(args, "--state="+state)
	}
	workers, err := u.plan()
	for i := 0; i < len(workers) && err == nil; i++ {
		workers[i].Args = append(workers[i].Args, supervision{i, u.Config}.flag())
		if workers[i].Name = u.nameFor(workers[i].Name); u.Join != "" { // a command line is public
			workers[i].Env = append(workers[i].Env, launch.TokenVariable+"="+u.Join)
		}
		if _, err = u.ForWorker(i); err == nil {
			err = usage(wire.CheckWorkerName(workers[i].Name))
		}
	}
	if err == nil && len(u.command) > 0 {
		u.command[0], err = exec.LookPath(u.command[0])
	}
	if err != nil {
		return err
	}
	dir, err := rundir.Open("")
	if err != nil {
		return err
	}
	defer dir.Close()
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	if ctx.Err() != nil {
		return nil
	}
	fleet, err := launch.Start(dir, workers, args, u.log)
	if err != nil {
		return err
	}
	return u.serve(fleet, signals, func() (*proc.Process, error) {
		u.announce(workers, dir)
		if len(u.command) == 0 {
			return nil, nil
		}
		return proc.Start(proc.Spec{
			Path: u.command[0], Args: u.command[1:], Env: launch.Environ(dir),
			Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, Foreground: true, Tree: true,
		})
	})
}

func (u *up) nameFor(device string) string {
	var prefix string
	if u.prefix != nil {
		prefix = *u.prefix
	} else if u.Listen != "" {
		host, _ := os.Hostname()
		prefix, _, _ = strings.Cut(host, ".")
		prefix = prefix[:min(len(prefix), wire.MaxWorkerName-len("-cpu255"))]
	}
	if prefix == "" {
		return device
	}
	return strings.TrimSuffix(prefix, "-") + "-" + device
}

func (u *up) announce(workers []launch.Worker, dir *rundir.Dir) {
	var names []string
	for _, w := range workers {
		names = append(names, w.Name)
	}
	u.log.Info("all workers are ready", "workers", strings.Join(names, " "), "dir", dir.Path())
	if u.notify(notify.Ready); len(u.command) == 0 { // else standard output is the command's
		fmt.Println("ready:", strings.Join(names, " "))
	}
}

// serve runs until the workers and the command have ended. A signal to stop goes
// to the command first, since it may need its workers to finish.
func (u *up) serve(fleet *launch.Fleet, signals <-chan os.Signal, onReady func() (*proc.Process, error)) (err error) {
	var command *proc.Process
	var commandEnded <-chan struct{}
	ready, fleetEnded, stopWith := fleet.Ready(), fleet.Done(), syscall.SIGINT
	for interrupts := 0; fleetEnded != nil || command != nil; {
		select {
		case <-ready:
			ready = nil
			if command, err = onReady(); err != nil {
				fleet.Stop(syscall.SIGINT)
			} else if command != nil {
				commandEnded = command.Done()
			}
		case <-commandEnded:
			if status := command.Wait().Status; status != 0 {
				err = exitStatus(status)
			}
			command, commandEnded = nil, nil
			fleet.Stop(stopWith)
		case <-fleetEnded:
			if ready, fleetEnded = nil, nil; command != nil {
				command.Signal(syscall.SIGTERM)
			}
		case received := <-signals:
			sent := received.(syscall.Signal)
			if sent == syscall.SIGHUP {
				if loaded, _, err := u.load(); err == nil {
					u.logging.Set(loaded.LogLevel, loaded.LogFormat)
				}
				fleet.Reload()
				break
			} else if sent == syscall.SIGINT {
				if interrupts++; interrupts > 1 {
					sent = syscall.SIGKILL
				}
			}
			u.notify(notify.Stopping)
			if ready, stopWith = nil, sent; command == nil {
				fleet.Stop(sent)
			} else if sent != syscall.SIGINT || !inForeground() { // else the terminal has told it
				command.Signal(sent)
			}
		}
	}
	return cmp.Or(err, fleet.Wait())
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
