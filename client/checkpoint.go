package client

import (
	"bytes"
	"context"
	"io"

	"github.com/tensorferry/tensorferry/internal/sender/checkpoint"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// PutCheckpoint is PutWeights for a folder of safetensors shards and small files,
// or for the index in one. The hash is the SHA-256 of what sha256sum prints for the
// files. leftOut names those that are too large, or are shards that no index names.
func (c *Client) PutCheckpoint(ctx context.Context, path string) (hash string, leftOut []string, _ error) {
	folder, err := checkpoint.Open(ctx, path)
	if err != nil {
		return "", nil, err
	}
	defer folder.Close()
	if err := putOnce(ctx, c, folder.Message, folder.Hash); err != nil {
		return "", nil, err
	}
	return folder.Hash, folder.LeftOut, nil
}

// describeFiles lists a checkpoint's files, and hides the tensors that hold the small ones.
func (w *Weights) describeFiles() error {
	manifest, err := checkpoint.Parse(w.header)
	if err != nil {
		return err
	}
	if len(manifest.Tensors) != w.Pass.Len() {
		return wire.Errorf(wire.Invalid, "the checkpoint's manifest does not describe its tensors")
	}
	w.files = manifest.Files
	for _, file := range w.files {
		if !file.IsShard() {
			w.hidden++
		}
	}
	return nil
}

// Len returns the number of the model's tensors.
func (w *Weights) Len() int { return w.Pass.Len() - w.hidden }

// Tensors returns the model's tensors, as At does.
func (w *Weights) Tensors() []tensor.Tensor { return w.Pass.Tensors()[:w.Len()] }

// Files names a checkpoint's shards and small files. It is nil for a single safetensors file.
func (w *Weights) Files() (names []string) {
	for _, file := range w.files {
		names = append(names, file.Name)
	}
	return names
}

// Open returns one of a checkpoint's Files, byte for byte. The reader is good
// until any of the file's tensors is released.
func (w *Weights) Open(name string) (io.Reader, error) {
	first := 0
	for _, file := range w.files {
		if file.Name == name {
			return w.reader(file.Preamble(), first, file.Count)
		}
		first += file.Count
	}
	return nil, wire.Errorf(wire.NotFound, "the weights have no file %q", name)
}

// reader joins a preamble and the bytes of some tensors.
func (w *Weights) reader(preamble []byte, first, count int) (io.Reader, error) {
	pieces := []io.Reader{bytes.NewReader(preamble)}
	for i := range count {
		t := w.At(first + i)
		if t.Data == nil {
			return nil, wire.Errorf(wire.Closed, "tensor %q has been released", t.Name)
		}
		pieces = append(pieces, bytes.NewReader(t.Data))
	}
	return io.MultiReader(pieces...), nil
}
