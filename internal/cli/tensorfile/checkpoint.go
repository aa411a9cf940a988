package tensorfile

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/client"
)

// WriteCheckpoint makes a folder that appears whole or not at all. It replaces only an empty one.
func WriteCheckpoint(ctx context.Context, weights *client.Weights, path string) error {
	folder, err := filepath.EvalSymlinks(path)
	if err != nil {
		folder = filepath.Clean(path)
	}
	entries, err := os.ReadDir(folder)
	if len(entries) > 0 || err != nil && !errors.Is(err, os.ErrNotExist) {
		return errors.New("the weights are a checkpoint, which needs a new or empty folder")
	}
	temporary := filepath.Join(folder, "..", ".tensorferry-"+rand.Text())
	if err = os.Mkdir(temporary, 0o777); err != nil {
		return errors.Unwrap(err) // without the temporary name
	}
	defer func() { _ = os.RemoveAll(temporary) }()
	out := &watchedWriter{ctx: ctx, bar: NewProgress("writing"), total: totalSize(weights.Pass.Tensors())}
	defer out.bar.End()
	for _, name := range weights.Files() {
		if err := writeMember(out, weights, name, filepath.Join(temporary, name)); err != nil {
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
	if err = os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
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
