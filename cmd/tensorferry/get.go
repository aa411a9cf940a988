package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/atomicfile"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

type get struct {
	connection
	channel, key string
	hash         string
	names        []string
	wait         bool
	output       string
}

func getCommand() *cobra.Command {
	var g get
	cmd := &cobra.Command{
		Use:   "get --worker NAME (--channel CHANNEL | --key WORKER/KEY | --cache HASH) -o FILE",
		Short: "Receive one pass and write it to a file",
		Long: `Receive one pass and write it as safetensors, or as npy if FILE ends in .npy.
FILE may be - for standard output.

The file appears whole or not at all. The pass is finished only then; if the
write fails, it goes back to the front of its channel.

With --cache it writes the very file that has the hash, from whichever worker has it.
Time in which the download advances does not count towards --timeout.`,
		Example: "  tensorferry get --worker b --channel inbox -o out.safetensors",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return g.run(cmd) },
	}
	g.addFlags(cmd)
	flags := cmd.Flags()
	flags.StringVar(&g.channel, "channel", "", "the `CHANNEL` of that worker to receive from")
	flags.StringVar(&g.key, "key", "", "the `WORKER/KEY` to fetch")
	flags.StringVar(&g.hash, "cache", "", "the SHA-256 `HASH` of the weights to get")
	flags.StringArrayVar(&g.names, "tensor", nil, "with --key: the `NAME` of a tensor to fetch, in place of all; may be repeated")
	flags.BoolVar(&g.wait, "wait", false, "with --key: wait until it is published")
	flags.StringVarP(&g.output, "output", "o", "", "the `FILE` to write")
	_ = cmd.MarkFlagRequired("output")
	cmd.MarkFlagsOneRequired("channel", "key", "cache")
	cmd.MarkFlagsMutuallyExclusive("channel", "cache")
	for _, flag := range []string{"key", "tensor", "wait"} {
		cmd.MarkFlagsMutuallyExclusive("channel", flag)
		cmd.MarkFlagsMutuallyExclusive("cache", flag)
	}
	return cmd
}

func (g *get) run(cmd *cobra.Command) (err error) {
	address := wire.Address{Worker: g.worker, Name: g.channel}
	if cmd.Flags().Changed("key") {
		address, err = wire.ParseAddress(g.key)
	} else if cmd.Flags().Changed("cache") {
		err = wire.CheckHash(g.hash)
	} else {
		err = wire.CheckName("channel", g.channel)
	}
	if err == nil && g.output == "" {
		err = errors.New("the output's name is empty")
	}
	if err != nil {
		return usage(err)
	}
	signal.Ignore(syscall.SIGPIPE) // a closed pipe is then a failed write, which requeues
	file, toStdout := &atomicfile.File{File: os.Stdout}, isStdout(g.output)
	if !toStdout {
		file, err = interruptible(cmd.Context(), func() (*atomicfile.File, error) { return atomicfile.Create(g.output) })
		if err != nil {
			return g.explain(cmd, err)
		}
		defer file.Discard()
	}
	return g.with(cmd, func(ctx context.Context, conn *client.Client) error {
		if g.hash != "" {
			written, err := g.getWeights(cmd.Context(), conn, file)
			if err == nil && !toStdout {
				fmt.Printf("wrote %s to %s\n", written, printable(g.output))
			}
			return err
		}
		g.awaitWorkers(ctx, conn, address)
		pass, err := g.receive(ctx, conn)
		if err != nil {
			return err
		}
		defer func() { _ = pass.Release() }()
		if err := g.write(cmd.Context(), file, pass); err != nil {
			if err = fmt.Errorf("write %s: %w", g.output, err); g.key == "" && pass.Requeue() == nil {
				return fmt.Errorf("%w; the pass is back in %s", err, address)
			}
			return err
		}
		if !toStdout {
			fmt.Printf("wrote %s to %s\n", summary(pass.Tensors()), printable(g.output))
		}
		if err := pass.Finish(); err != nil {
			fmt.Fprintln(os.Stderr, "tensorferry: the file is whole, but its sender was not told:", printable(err.Error()))
		}
		return nil
	})
}

// isStdout also knows standard output by its other names, such as /dev/stdout.
func isStdout(path string) bool {
	named, err := os.Stat(path)
	stdout, _ := os.Stdout.Stat()
	return path == "-" || err == nil && os.SameFile(named, stdout)
}

func (g *get) receive(ctx context.Context, conn *client.Client) (*client.Pass, error) {
	switch {
	case g.key == "":
		return conn.Recv(ctx, g.channel)
	case g.wait:
		return conn.Await(ctx, g.key, g.names...)
	}
	return conn.Fetch(ctx, g.key, g.names...)
}

func (g *get) write(ctx context.Context, file *atomicfile.File, pass *client.Pass) error {
	tensors, metadata := pass.Tensors(), pass.Metadata()
	return writeWatched(ctx, file, totalSize(tensors), func(out *bufio.Writer) (err error) {
		switch {
		case !strings.EqualFold(filepath.Ext(g.output), ".npy"):
			err = tensor.WriteSafetensors(out, tensors, metadata)
		case len(tensors) != 1:
			err = fmt.Errorf("an npy file holds one tensor, and the pass has %d; name a .safetensors file", len(tensors))
		default:
			if err = tensor.WriteNPY(out, tensors[0]); err == nil && len(metadata) > 0 {
				fmt.Fprintln(os.Stderr, "tensorferry: npy has no place for the pass's metadata, so it is left out")
			}
		}
		return err
	})
}

// writeWatched fills a file of about the given size, with a progress bar, and commits it.
func writeWatched(ctx context.Context, file *atomicfile.File, size int64, write func(*bufio.Writer) error) error {
	bar := newProgress("writing", size)
	defer bar.end()
	out := bufio.NewWriterSize(&watchedWriter{ctx: ctx, to: file, bar: bar}, 256<<10)
	err := write(out)
	if err == nil {
		err = out.Flush()
	}
	if err == nil {
		err = file.Commit()
	}
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		return pathErr.Err // its path is that of a temporary file
	}
	return err
}

// watchedWriter reports progress, and stops when its context ends.
type watchedWriter struct {
	ctx     context.Context
	to      io.Writer
	bar     *progress
	written int64
}

// writeStep is how much is written between reports; one tensor may be gigabytes.
const writeStep = 1 << 20

func (w *watchedWriter) Write(p []byte) (total int, _ error) {
	for step := range slices.Chunk(p, writeStep) {
		n, err := interruptible(w.ctx, func() (int, error) { return w.to.Write(step) })
		if total += n; err != nil {
			return total, err
		}
		w.written += int64(n)
		w.bar.set(w.written)
	}
	return total, nil
}
