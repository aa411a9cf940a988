// Command tensorferry runs workers, and moves tensors between files and workers.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/pool/state"
)

// The exit statuses.
const (
	exitFailure = 1
	exitUsage   = 2
)

func main() { os.Exit(run()) }

func run() int {
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		first := <-signals
		signal.Stop(signals) // a second signal ends the process at once
		cancel(signalled(first.(syscall.Signal)))
	}()

	// Cobra checks commands, flags and arguments before it runs anything, so an
	// error from before that is one of usage.
	running := false
	root := rootCommand()
	var watch func(*cobra.Command)
	watch = func(parent *cobra.Command) {
		for _, cmd := range parent.Commands() {
			watch(cmd)
			if work := cmd.RunE; work != nil {
				cmd.RunE = func(cmd *cobra.Command, args []string) error {
					running = true
					return work(cmd, args)
				}
			}
		}
	}
	watch(root)
	cmd, err := root.ExecuteContextC(ctx)
	if status, said := errors.AsType[exitStatus](err); said || err == nil {
		return int(status)
	}
	text := printableError(err)
	if !running {
		text = printableUsage(err)
	}
	fmt.Fprintln(os.Stderr, "tensorferry:", state.Redact(text))
	if !running || errors.As(err, new(usageError)) {
		fmt.Fprintf(os.Stderr, "Run '%s --help' for usage.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitFailure
}

// signalled is why a command's context has ended.
type signalled syscall.Signal

func (s signalled) Error() string { return syscall.Signal(s).String() }

// exitStatus ends a command that has nothing more to say.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "tensorferry",
		Short: "Move batches of tensors between processes through shared memory",
		Long: `Move batches of tensors between processes through shared memory.

Workers and their clients find each other in the runtime directory:
$TENSORFERRY_DIR, else $XDG_RUNTIME_DIR/tensorferry, else a folder for this
user in the temporary directory.`,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(
		upCommand(), workerCommand(), drainCommand(), reloadCommand(),
		putCommand(), getCommand(), purgeCommand(), dropCommand(), graphCommand(), jobCommand(),
		coordinatorCommand(), tokenCommand(), clusterCommand(),
		statusCommand(), probeCommand(), topCommand(), eventsCommand(), doctorCommand(), demoCommand(), benchCommand(),
		versionCommand(),
	)
	addVersionFlag(root)
	addCompletion(root)
	return root
}

// usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...)}
}

// usage marks an error, if there is one, as a mistake on the command line.
func usage(err error) error {
	if err == nil {
		return nil
	}
	return usageError{err}
}
