// Package tensorfile writes the files that commands produce, whole or not at all.
package tensorfile

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/atomicfile"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/tensor"
)

// foreignExtensions belong to formats that are never written. Their readers would
// fail on safetensors under such a name.
var foreignExtensions = []string{".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".gguf", ".h5", ".hdf5", ".onnx"}

func extension(path string) string { return strings.ToLower(filepath.Ext(path)) }

// IsNumPy reports whether a name calls for npy or npz.
func IsNumPy(path string) bool { return extension(path) == ".npy" || extension(path) == ".npz" }

// IsStdout also knows standard output by its other names, such as /dev/stdout.
func IsStdout(path string) bool {
	named, err := os.Stat(path)
	stdout, _ := os.Stdout.Stat()
	return path == "-" || err == nil && os.SameFile(named, stdout)
}

// CheckName refuses a name that promises a format which cannot be written.
func CheckName(path string) error {
	if slices.Contains(foreignExtensions, extension(path)) {
		return config.Usagef("%s: that format cannot be written; name a .safetensors, .npz or .npy file", path)
	}
	return nil
}

// Summary gives the number and the size of some tensors.
func Summary(tensors []tensor.Tensor) string {
	return fmt.Sprintf("%s (%s)", termtext.Count(len(tensors), "tensor", "tensors"), units.Size(totalSize(tensors)))
}

func totalSize(tensors []tensor.Tensor) (total int64) {
	for _, t := range tensors {
		size, _ := tensor.ByteSize(t.DType, t.Shape)
		total += size
	}
	return total
}

// Output is a file that is begun before the work that fills it, so that a bad path is found early.
type Output struct {
	Path string
	file *atomicfile.File
}

// Create begins an output. The caller must Discard it in the end.
func Create(ctx context.Context, path string) (*Output, error) {
	if IsStdout(path) {
		return &Output{path, &atomicfile.File{File: os.Stdout}}, nil
	}
	file, err := Interruptible(ctx, func() (*atomicfile.File, error) { return atomicfile.Create(path) })
	return &Output{path, file}, err
}

// Discard removes the output, unless it has been written.
func (o *Output) Discard() { o.file.Discard() }

// Write fills the output in the format that its name calls for.
func (o *Output) Write(ctx context.Context, tensors []tensor.Tensor, metadata map[string]string) error {
	err := o.fill(ctx, totalSize(tensors), func(out io.Writer) error {
		switch {
		case extension(o.Path) == ".npz":
			return tensor.WriteNPZ(out, tensors)
		case extension(o.Path) != ".npy":
			return tensor.WriteSafetensors(out, tensors, metadata)
		case len(tensors) != 1:
			return fmt.Errorf("an npy file holds one tensor, and the pass has %d; name a .safetensors or .npz file",
				len(tensors))
		}
		return tensor.WriteNPY(out, tensors[0])
	})
	if err != nil {
		return fmt.Errorf("write %s: %w", o.Path, err)
	}
	if IsNumPy(o.Path) && len(metadata) > 0 {
		fmt.Fprintf(os.Stderr, "tensorferry: %s has no place for the pass's metadata, so it is left out\n",
			extension(o.Path)[1:])
	}
	return nil
}

// WriteWeights fills the output with the very file that was put.
func (o *Output) WriteWeights(ctx context.Context, weights *client.Weights) error {
	return o.fill(ctx, totalSize(weights.Tensors()), func(out io.Writer) error {
		_, err := weights.WriteTo(out)
		return err
	})
}

// fill writes about size bytes, with a progress bar, and commits the file.
func (o *Output) fill(ctx context.Context, size int64, write func(io.Writer) error) error {
	bar := NewProgress("writing")
	defer bar.End()
	out := bufio.NewWriterSize(&watchedWriter{ctx: ctx, to: o.file, bar: bar, total: size}, 256<<10)
	err := write(out)
	if err == nil {
		err = out.Flush()
	}
	if err == nil {
		err = o.file.Commit()
	}
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		return pathErr.Err // its path is that of a temporary file
	}
	return err
}
