package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/tensorfile"
	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/sender/checkpoint"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

type put struct {
	connection
	message  client.Message
	metadata metadataFlag
	wait     bool
	cache    bool
}

func putCommand() *cobra.Command {
	var p put
	cmd := &cobra.Command{
		Use:   "put FILE [--worker NAME] (--to [WORKER/]CHANNEL... | --key KEY | --cache)",
		Short: "Send a safetensors, npy or npz file as one pass",
		Long: `Send a safetensors, npy or npz file as one pass. FILE may be - for standard input.

It returns once the pass is queued at every destination. Time spent copying
does not count towards --timeout.

With --cache it publishes a safetensors file as weights, under the key sha256/HASH,
and prints the hash. Any worker's clients can then ask for the file by that alone.
FILE may then be a checkpoint's folder or index, whose shards and small files share one hash.`,
		Example: "  tensorferry put model.safetensors --worker a --to b/inbox",
		Args:    cobra.ExactArgs(1),
		RunE:    func(cmd *cobra.Command, args []string) error { return p.explain(cmd, p.run(cmd, args[0])) },
	}
	p.addDefaultingFlags(cmd)
	flags := cmd.Flags()
	flags.StringArrayVar(&p.message.To, "to", nil, "a `[WORKER/]CHANNEL` to send to; repeat it to fan out")
	flags.StringVar(&p.message.Key, "key", "", "a `KEY` to publish the pass under")
	flags.Var((*durationFlag)(&p.message.TTL), "ttl", "how long the pass may wait in a channel, or stay under its key")
	p.metadata = addMetadataFlag(cmd)
	addTraceparentFlag(cmd, &p.message.Traceparent, "the pass")
	flags.BoolVar(&p.wait, "wait", false, "also wait until consumers have finished the pass")
	flags.BoolVar(&p.cache, "cache", false, "publish the file under its SHA-256, and print that")
	cmd.MarkFlagsOneRequired("to", "key", "cache")
	for _, flag := range []string{"to", "key", "ttl", "metadata", "traceparent", "wait"} {
		cmd.MarkFlagsMutuallyExclusive("cache", flag)
	}
	cmd.MarkFlagsMutuallyExclusive("to", "key")
	return cmd
}

func (p *put) addresses() (addresses []wire.Address, err error) {
	if len(p.message.To) == 0 {
		return []wire.Address{{Worker: p.worker, Name: p.message.Key}}, wire.CheckName("key", p.message.Key)
	}
	for _, to := range p.message.To {
		address, err := wire.ResolveAddress(to, p.worker)
		if err != nil {
			return nil, err
		}
		addresses = append(addresses, address)
	}
	return addresses, nil
}

func (p *put) run(cmd *cobra.Command, path string) error {
	isCheckpoint := path != "-" && checkpoint.Is(path)
	switch {
	case isCheckpoint && p.cache:
		return p.putCheckpoint(cmd, path)
	case isCheckpoint:
		return fmt.Errorf("%s is a directory or an index, which only --cache takes", path)
	case p.cache:
		return p.putWeights(cmd, path)
	}
	addresses, err := p.addresses()
	if err != nil {
		return usage(err)
	}
	file, err := p.openFile(cmd.Context(), path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	p.message.Tensors, p.message.Metadata = file.Tensors, p.metadata.with(file)
	return p.with(cmd, func(ctx context.Context, conn *client.Client) error {
		p.awaitWorkers(ctx, conn, addresses...)
		err := p.send(cmd.Context(), conn)
		var partial *client.SendError
		for i, address := range addresses {
			if err == nil || errors.As(err, &partial) && partial.Outcomes[i].Result == client.OK {
				fmt.Printf("sent %s to %s\n", tensorfile.Summary(file.Tensors), printable(address.String()))
			}
		}
		return err
	})
}

// send returns only once the file is no longer being read.
func (p *put) send(ctx context.Context, conn *client.Client) error {
	ctx, cancel := context.WithCancel(ctx)
	receipt := conn.Start(ctx, p.message)
	var watcher sync.WaitGroup
	watcher.Go(func() { p.watch(ctx, receipt, cancel) })
	defer watcher.Wait()
	defer cancel()
	if err := receipt.Accepted(context.Background()); err != nil || !p.wait {
		return err
	}
	err := receipt.Done(ctx)
	if err != nil && err == ctx.Err() {
		return fmt.Errorf("%w: the pass was accepted but has not been finished", err)
	}
	return err
}

// watch shows a send's progress, and gives up once it has made none for --timeout.
func (p *put) watch(ctx context.Context, receipt *client.Receipt, giveUp func()) {
	copied, total := receipt.Copied()
	bar := tensorfile.NewProgress("sending")
	defer bar.End()
	for advanced := time.Now(); p.timeout == 0 || time.Since(advanced) < p.timeout; {
		if !wait.Sleep(ctx, 20*time.Millisecond) {
			return
		}
		if now, _ := receipt.Copied(); now != copied {
			copied = now
			advanced = time.Now()
			if p.cache && copied == total {
				advanced = advanced.Add(quietTime(total))
			}
		}
		bar.Set(copied, total)
	}
	giveUp()
}

// quietTime is the longest that a worker should take to grow its arena by some
// bytes, or to verify them, during which it reports no progress.
func quietTime(bytes int64) time.Duration {
	const slowest = 50 << 20 // a second
	return time.Duration(bytes/slowest) * time.Second
}

func (p *put) putWeights(cmd *cobra.Command, path string) error {
	file, err := p.openFile(cmd.Context(), path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	var hash string
	p.message, hash, err = sender.Weights(cmd.Context(), file)
	if err != nil {
		return err
	}
	return p.putOnce(cmd, hash)
}

func (p *put) putCheckpoint(cmd *cobra.Command, path string) error {
	folder, err := checkpoint.Open(cmd.Context(), path)
	if err != nil {
		return err
	}
	defer folder.Close()
	if len(folder.LeftOut) > 0 {
		fmt.Fprintf(os.Stderr, "tensorferry: left out, as neither shards of the model nor small files: %s\n",
			printable(strings.Join(folder.LeftOut, ", ")))
	}
	p.message = folder.Message
	return p.putOnce(cmd, folder.Hash)
}

// putOnce sends p.message, unless the worker has those weights already.
func (p *put) putOnce(cmd *cobra.Command, hash string) error {
	return p.with(cmd, func(ctx context.Context, conn *client.Client) error {
		status, err := conn.Status(ctx)
		if err == nil && !sender.WasPut(status, hash) {
			err = p.send(cmd.Context(), conn)
		}
		if err == nil {
			fmt.Println(hash)
		}
		return err
	})
}
