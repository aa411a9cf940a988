// Command tensorferry runs workers, and moves tensors between files and workers.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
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

	// An error from before a command runs is one of usage. Cobra would check
	// the required and the exclusive flags only after this hook.
	running := false
	root := rootCommand()
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := cmp.Or(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		running = err == nil
		return err
	}
	cmd, err := root.ExecuteContextC(ctx)
	if status, said := errors.AsType[exitStatus](err); said || err == nil {
		return int(status)
	}
	fmt.Fprintln(os.Stderr, "tensorferry:", state.Redact(reword(err, printable).Error()))
	suggestCommands(root, os.Args[1:])
	if !running || errors.As(err, new(config.UsageError)) {
		fmt.Fprintf(os.Stderr, "Run '%s --help' for usage.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitFailure
}

// suggestCommands prints the commands that are like the one in args, if that one is unknown.
func suggestCommands(root *cobra.Command, args []string) {
	if _, _, err := root.Find(args); err == nil {
		return
	}
	typed := args[slices.IndexFunc(args, func(arg string) bool { return arg != "" && arg[0] != '-' })]
	if similar := root.SuggestionsFor(typed); len(similar) > 0 {
		fmt.Fprintf(os.Stderr, "\nDid you mean this?\n\t%s\n\n", strings.Join(similar, "\n\t"))
	}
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
		// Cobra would put its suggestions inside the error, whose line ends are escaped.
		DisableSuggestions:         true,
		SuggestionsMinimumDistance: 2,
	}
	root.AddCommand(
		upCommand(), workerCommand(), startCommand(), stopCommand(), drainCommand(), reloadCommand(),
		putCommand(), getCommand(), purgeCommand(), dropCommand(), cacheCommand(), graphCommand(), jobCommand(),
		coordinatorCommand(), tokenCommand(), clusterCommand(),
		statusCommand(), probeCommand(), topCommand(), eventsCommand(), doctorCommand(), demoCommand(), benchCommand(),
		versionCommand(),
	)
	addVersionFlag(root)
	addCompletion(root)
	return root
}

func usagef(format string, args ...any) error { return config.Usagef(format, args...) }

// usage marks an error as a mistake on the command line.
func usage(err error) error { return config.Usagef("%w", err) }

// interrupted replaces the error of a command that a signal has ended.
func interrupted(cmd *cobra.Command, err error) error {
	if err != nil && cmd.Context().Err() != nil {
		return errors.New("interrupted")
	}
	return err
}

// inRunDir makes the RunE of a command that needs the runtime directory.
func inRunDir(run func(*cobra.Command, *rundir.Dir, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		dir, err := rundir.Open("")
		if err != nil {
			return err
		}
		defer dir.Close()
		return run(cmd, dir, args)
	}
}

func showHelp(cmd *cobra.Command, _ []string) error { return cmd.Help() }

// group returns a command that only has subcommands.
func group(use, short string, subcommands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: cobra.NoArgs, RunE: showHelp}
	cmd.AddCommand(subcommands...)
	return cmd
}
