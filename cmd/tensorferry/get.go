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
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/tensorfile"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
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
		Use:   "get [--worker NAME] (--channel CHANNEL | --key [WORKER/]KEY | --cache HASH) -o FILE",
		Short: "Receive one pass and write it to a file",
		Long: `Receive one pass and write it as safetensors, or as npy or npz if FILE ends so.
FILE may be - for standard output.

The file appears whole or not at all. The pass is finished only then; if the
write fails, it goes back to the front of its channel.

With --cache it writes the very file that has the hash, from whichever worker has it.
For a checkpoint, FILE is a new or empty folder.
Time in which the download advances does not count towards --timeout.`,
		Example: "  tensorferry get --worker b --channel inbox -o out.safetensors",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return g.run(cmd) },
	}
	g.addDefaultingFlags(cmd)
	flags := cmd.Flags()
	flags.StringVar(&g.channel, "channel", "", "the `CHANNEL` of that worker to receive from")
	flags.StringVar(&g.key, "key", "", "the `[WORKER/]KEY` to fetch")
	flags.StringVar(&g.hash, "cache", "", "the SHA-256 `HASH` of the weights to get")
	flags.StringArrayVar(&g.names, "tensor", nil,
		"with --key: the `NAME` of a tensor to fetch, in place of all; may be repeated")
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
		address, err = wire.ResolveAddress(g.key, g.worker)
	} else if cmd.Flags().Changed("cache") {
		err = wire.CheckHash(g.hash)
	} else {
		err = wire.CheckName("channel", g.channel)
	}
	if err = cmp.Or(err, g.checkOutput()); err != nil {
		return usage(err)
	}
	signal.Ignore(syscall.SIGPIPE) // a closed pipe is then a failed write, which requeues
	toStdout := tensorfile.IsStdout(g.output)
	var file *tensorfile.Output
	if g.hash == "" || !namesFolder(g.output) {
		file, err = tensorfile.Create(cmd.Context(), g.output)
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
		if err = file.Write(cmd.Context(), pass.Tensors(), pass.Metadata()); err != nil {
			if g.key == "" && pass.Requeue() == nil {
				return fmt.Errorf("%w; the pass is back in %s", err, address)
			}
			return err
		}
		if !toStdout {
			fmt.Printf("wrote %s to %s\n", tensorfile.Summary(pass.Tensors()), printable(g.output))
		}
		printTraceparent(pass, toStdout)
		if err := pass.Finish(); err != nil {
			fmt.Fprintln(os.Stderr, "tensorferry: the file is whole, but its sender was not told:",
				printable(err.Error()))
		}
		return nil
	})
}

func (g *get) checkOutput() error {
	switch {
	case g.output == "":
		return errors.New("the output's name is empty")
	case g.hash != "" && tensorfile.IsNumPy(g.output):
		return fmt.Errorf("%s: --cache writes the very file that was put; name a .safetensors file", g.output)
	}
	return tensorfile.CheckName(g.output)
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

// getWeights writes the file or folder, and returns a summary of it. file is nil if -o names a folder.
func (g *get) getWeights(ctx context.Context, conn *client.Client, file *tensorfile.Output) (string, error) {
	waiting, cancel := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		defer cancel()
		g.watchDownload(waiting, conn)
	})
	weights, err := conn.Weights(waiting, g.hash)
	cancel()
	watcher.Wait()
	if err != nil {
		return "", err
	}
	defer func() { _ = weights.Release() }()
	switch {
	case weights.Files() != nil && tensorfile.IsStdout(g.output):
		err = errors.New("the weights are a checkpoint, which needs a folder")
	case weights.Files() != nil:
		err = tensorfile.WriteCheckpoint(ctx, weights, g.output)
	case file == nil:
		err = errors.New("it names a folder, and the weights are one file")
	default:
		err = file.WriteWeights(ctx, weights)
	}
	if err != nil {
		return "", fmt.Errorf("write %s: %w", g.output, err)
	}
	return tensorfile.Summary(weights.Tensors()), nil
}

// watchDownload shows a download's progress, and returns once it has made none for --timeout.
func (g *get) watchDownload(ctx context.Context, conn *client.Client) {
	bar := tensorfile.NewProgress("downloading")
	defer bar.End()
	var last client.DownloadStatus
	for deadline := time.Now().Add(g.timeout); g.timeout == 0 || time.Now().Before(deadline); {
		if !wait.Sleep(ctx, 100*time.Millisecond) {
			return
		}
		asking, cancel := context.WithTimeout(ctx, time.Second)
		status, err := conn.Status(asking)
		cancel()
		if err != nil {
			continue
		}
		downloads := status.Cache.Downloads
		i := slices.IndexFunc(downloads, func(d client.DownloadStatus) bool { return d.Hash == g.hash })
		if i < 0 {
			continue
		}
		now := downloads[i]
		if now.DoneBytes != last.DoneBytes {
			deadline = time.Now().Add(g.timeout)
			if last.TotalBytes == 0 || now.DoneBytes == now.TotalBytes {
				deadline = deadline.Add(quietTime(now.TotalBytes))
			}
		}
		last = now
		if now.State != "reserving" {
			bar.Set(now.DoneBytes, now.TotalBytes)
		}
	}
}

// namesFolder reports whether a path can only be that of a folder.
func namesFolder(path string) bool {
	info, err := os.Stat(path)
	return strings.HasSuffix(path, "/") || err == nil && info.IsDir()
}
