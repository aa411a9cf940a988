package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/sender/checkpoint"
)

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

// writeCheckpoint makes a folder that appears whole or not at all. It replaces only an empty one.
func writeCheckpoint(ctx context.Context, weights *client.Weights, path string) error {
	folder, err := filepath.EvalSymlinks(path)
	if err != nil {
		folder = filepath.Clean(path)
	}
	entries, err := os.ReadDir(folder)
	if len(entries) > 0 || err != nil && !errors.Is(err, os.ErrNotExist) {
		return errors.New("the weights are a checkpoint, which needs a new or empty folder")
	}
	temporary := filepath.Join(folder, "..", ".tensorferry-"+rand.Text())
	err = os.Mkdir(temporary, 0o777)
	if err != nil {
		return errors.Unwrap(err) // without the temporary name
	}
	defer func() { _ = os.RemoveAll(temporary) }()
	bar := newProgress("writing", totalSize(weights.Pass.Tensors()))
	defer bar.end()
	out := &watchedWriter{ctx: ctx, bar: bar}
	for _, name := range weights.Files() {
		err := writeMember(out, weights, name, filepath.Join(temporary, name))
		if err != nil {
			return err
		}
	}
	return unix.Rename(temporary, folder) // os.Rename replaces no folder
}

func writeMember(out *watchedWriter, weights *client.Weights, name, path string) error {
	content, err := weights.Open(name)
	if err != nil {
		return err
	}
	err = os.MkdirAll(filepath.Dir(path), 0o777)
	if err != nil {
		return err
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	out.to = file
	_, err = io.Copy(out, content)
	if err == nil {
		err = file.Sync()
	}
	return errors.Join(err, file.Close())
}
