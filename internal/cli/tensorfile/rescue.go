package tensorfile

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/tensor"
)

// WriteResult is Write for tensors that exist nowhere else. If they cannot be
// written as asked, it saves them in a new file, which its error names.
func (o *Output) WriteResult(ctx context.Context, tensors []tensor.Tensor, metadata map[string]string) error {
	failure := o.Write(ctx, tensors, metadata)
	if failure == nil || ctx.Err() != nil {
		return failure
	}
	o.Discard() // what was written may have filled the disk
	var changes []string
	format := ".safetensors"
	if tensor.WriteSafetensors(io.Discard, tensors, metadata) != nil {
		if len(metadata) == 0 && tensor.WriteNPZ(io.Discard, tensors) == nil {
			format = ".npz"
		} else {
			tensors, changes = fitSafetensors(tensors)
		}
	}
	folders := []string{".", os.TempDir(), "/dev/shm"}
	if info, err := os.Stat(o.Path); err != nil || info.Mode().IsRegular() || info.IsDir() {
		folders = slices.Insert(folders, 0, filepath.Dir(o.Path)) // but not the folder of a device
	}
	var err error
	for _, folder := range folders {
		var path string
		path, err = writeNew(ctx, folder, format, tensors, metadata)
		if err == nil {
			return fmt.Errorf("%w; the result is saved as %s%s", failure, path, strings.Join(changes, ""))
		}
	}
	return fmt.Errorf("%w; nor could the result be saved in any of %s: %w", failure, strings.Join(folders, ", "), err)
}

// writeNew writes a file that replaces none, and that only this user can read.
func writeNew(
	ctx context.Context, folder, format string, tensors []tensor.Tensor, metadata map[string]string,
) (path string, _ error) {
	folder, err := filepath.Abs(folder)
	if err != nil {
		return "", err
	}
	placeholder, err := os.CreateTemp(folder, "tensorferry-result-*"+format)
	if err != nil {
		return "", err
	}
	_ = placeholder.Close()
	out, err := Create(ctx, placeholder.Name())
	if err == nil {
		defer out.Discard()
		err = out.Write(ctx, tensors, metadata)
	}
	if err != nil {
		_ = os.Remove(placeholder.Name())
	}
	return placeholder.Name(), err
}

// fitSafetensors changes the dtypes and names that safetensors refuses, and no byte.
// It returns a clause for each kind of change.
func fitSafetensors(tensors []tensor.Tensor) (_ []tensor.Tensor, changes []string) {
	tensors = slices.Clone(tensors)
	taken := map[string]bool{"__metadata__": true}
	for i := range tensors {
		t := &tensors[i]
		if t.DType == tensor.C128 {
			t.DType = tensor.F64
			t.Shape = slices.Clone(t.Shape)
			if len(t.Shape) == 0 {
				t.Shape = []int64{1}
			}
			t.Shape[len(t.Shape)-1] *= 2
			changes = append(changes, ", with complex128 as pairs of F64 along the last dimension")
		}
		for taken[t.Name] {
			t.Name += fmt.Sprint("#", i)
			changes = append(changes, ", with # and a number after each name that was taken")
		}
		taken[t.Name] = true
	}
	slices.Sort(changes)
	return tensors, slices.Compact(changes)
}
