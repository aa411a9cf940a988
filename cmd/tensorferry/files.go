package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/atomicfile"
	"github.com/tensorferry/tensorferry/tensor"
)

// openFile opens a file of tensors, which may be a pipe that never ends.
func (c *connection) openFile(ctx context.Context, path string) (*tensor.File, error) {
	admit := func(size int64) error { return c.checkFits(ctx, size) }
	return interruptible(ctx, func() (*tensor.File, error) { return tensor.OpenIf(path, admit) })
}

// checkFits fails if the worker says that it can never take so many bytes, which
// saves unpacking them. Any other trouble is left for the send to report.
func (c *connection) checkFits(ctx context.Context, size int64) error {
	if c.worker == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, startGrace)
	defer cancel()
	conn, err := client.Dialer{Name: "probe"}.Dial(ctx, c.worker)
	if err != nil {
		return nil //nolint:nilerr // the send reports it
	}
	defer func() { _ = conn.Close() }()
	status, err := conn.Status(ctx)
	if err != nil || size <= status.Arena.LimitBytes {
		return nil //nolint:nilerr // the send reports it
	}
	room, err := conn.Reserve(ctx, tensor.Tensor{DType: tensor.U8, Shape: []int64{size}}) // it may spill
	if err == nil {
		room.Abort()
	}
	if errors.Is(err, client.ErrTooLarge) {
		return err
	}
	return nil
}

// foreignExtensions belong to formats that are never written. Their readers would
// fail on safetensors under such a name.
var foreignExtensions = []string{".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".gguf", ".h5", ".hdf5", ".onnx"}

func extension(path string) string { return strings.ToLower(filepath.Ext(path)) }

func isNumPy(path string) bool { return extension(path) == ".npy" || extension(path) == ".npz" }

// checkOutputName refuses a name that promises a format which cannot be written.
func checkOutputName(path string) error {
	if slices.Contains(foreignExtensions, extension(path)) {
		return fmt.Errorf("%s: that format cannot be written; name a .safetensors, .npz or .npy file", path)
	}
	return nil
}

// writeTensors fills a file in the format that its name calls for, and commits it.
func writeTensors(
	ctx context.Context, file *atomicfile.File, name string, tensors []tensor.Tensor, metadata map[string]string,
) error {
	err := writeWatched(ctx, file, totalSize(tensors), func(out *bufio.Writer) error {
		switch {
		case extension(name) == ".npz":
			return tensor.WriteNPZ(out, tensors)
		case extension(name) != ".npy":
			return tensor.WriteSafetensors(out, tensors, metadata)
		case len(tensors) != 1:
			return fmt.Errorf("an npy file holds one tensor, and the pass has %d; name a .safetensors or .npz file",
				len(tensors))
		}
		return tensor.WriteNPY(out, tensors[0])
	})
	if err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	if isNumPy(name) && len(metadata) > 0 {
		fmt.Fprintf(os.Stderr, "tensorferry: %s has no place for the pass's metadata, so it is left out\n",
			extension(name)[1:])
	}
	return nil
}
