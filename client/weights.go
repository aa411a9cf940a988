package client

import (
	"context"
	"io"
	"os"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/internal/wire/outbound"
	"github.com/tensorferry/tensorferry/tensor"
)

// Weights is a safetensors file in shared memory, with the file's tensors and
// metadata. It is not evicted until it has been released.
type Weights struct {
	*Pass
	header string
}

// PutWeights publishes a safetensors file on the client's worker, until its key,
// "sha256/" and the hash, is dropped. The hash is the file's SHA-256, in hexadecimal.
func (c *Client) PutWeights(ctx context.Context, file *tensor.File) (hash string, _ error) {
	m, hash, err := outbound.Weights(ctx, file)
	if err != nil {
		return "", err
	}
	status, err := c.Status(ctx)
	if err == nil && !outbound.WasPut(status, hash) {
		err = c.Send(ctx, m)
	}
	if err != nil {
		return "", err
	}
	return hash, nil
}

// Weights returns the file with the given SHA-256, from whichever worker has it.
// Meanwhile Status shows the download. The error matches ErrNotFound if no worker
// can give it, ErrTooLarge if it exceeds the cache's budget or the arena, and
// ErrFull if what takes its room is held.
func (c *Client) Weights(ctx context.Context, hash string) (*Weights, error) {
	if err := wire.CheckHash(hash); err != nil {
		return nil, err
	}
	request := &wire.Weights{ID: c.sender.NextID(), Hash: hash, Runner: os.Getenv("TENSORFERRY_RUNNER")}
	a := c.call(ctx, request.ID, request)
	if a.err != nil {
		return nil, a.err
	} else if len(a.passes) == 0 {
		return nil, c.unexpected(request)
	}
	return &Weights{a.passes[0], a.frame.(*wire.Deliver).Header}, nil
}

// WriteTo writes the file, byte for byte. No tensor may have been released.
func (w *Weights) WriteTo(out io.Writer) (written int64, _ error) {
	pieces := [][]byte{tensor.Preamble(w.header)}
	for _, t := range w.Tensors() {
		if t.Data == nil {
			return 0, wire.Errorf(wire.Closed, "tensor %q has been released", t.Name)
		}
		pieces = append(pieces, t.Data)
	}
	for _, piece := range pieces {
		n, err := out.Write(piece)
		if written += int64(n); err != nil {
			return written, err
		}
	}
	return written, nil
}
