package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"

	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/sender/checkpoint"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Weights is a safetensors file or a checkpoint in shared memory, with its tensors
// and metadata. It is not evicted until it has been released.
type Weights struct {
	*Pass
	header string
	files  []checkpoint.File
	hidden int // the last tensors of the pass hold small files
}

// PutWeights publishes a safetensors file on the client's worker, until its key,
// "sha256/" and the hash, is dropped. The hash is the file's SHA-256, in hexadecimal.
func (c *Client) PutWeights(ctx context.Context, file *tensor.File) (hash string, _ error) {
	m, hash, err := sender.Weights(ctx, file)
	if err != nil {
		return "", err
	}
	if err := putOnce(ctx, c, m, hash); err != nil {
		return "", err
	}
	return hash, nil
}

func putOnce(ctx context.Context, c *Client, m Message, hash string) error {
	status, err := c.Status(ctx)
	if err != nil || sender.WasPut(status, hash) {
		return err
	}
	return c.Send(ctx, m)
}

// Weights returns the file or checkpoint with the given hash, from whichever worker has it.
// Meanwhile Status shows the download. The error matches ErrNotFound if no worker
// can give it, ErrTooLarge if it exceeds the cache's budget or the arena, and
// ErrFull if what takes its room is held.
func (c *Client) Weights(ctx context.Context, hash string) (*Weights, error) {
	if err := wire.CheckHash(hash); err != nil {
		return nil, err
	}
	request := &wire.Weights{ID: c.sender.NextID(), Hash: hash, Runner: os.Getenv("TENSORFERRY_RUNNER")}
	a := c.call(ctx, request.ID, request)
	if len(a.passes) == 0 {
		return nil, cmp.Or(a.err, unexpected(c.worker, request))
	}
	w := &Weights{Pass: a.passes[0], header: a.frame.(*wire.Deliver).Header}
	if checkpoint.IsManifest(w.header) {
		if err := w.describeFiles(); err != nil {
			return nil, errors.Join(err, w.Close())
		}
	}
	return w, nil
}

// WriteTo writes a single file, byte for byte. No tensor may have been released.
func (w *Weights) WriteTo(out io.Writer) (written int64, _ error) {
	if w.files != nil {
		return 0, wire.Errorf(wire.Invalid, "the weights are a checkpoint of %d files; Open gives each", len(w.files))
	}
	file, err := w.reader(tensor.Preamble(w.header), 0, w.Len())
	if err != nil {
		return 0, err
	}
	return io.Copy(out, file)
}
