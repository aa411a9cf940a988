package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/tensorfile"
	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/sender/checkpoint"
)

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
		select {
		case <-ctx.Done():
			return
		case <-time.After(100 * time.Millisecond):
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

// namesFolder reports whether a path can only be that of a folder.
func namesFolder(path string) bool {
	info, err := os.Stat(path)
	return strings.HasSuffix(path, "/") || err == nil && info.IsDir()
}
