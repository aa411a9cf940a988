package core

import (
	"context"
	"slices"

	"github.com/tensorferry/tensorferry/internal/sender/checkpoint"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// describesWeights checks that a header has just the tensors of a layout, and
// returns its metadata. The hash covers the header, and so all of these. It needs no lock.
func describesWeights(header string, layout *wire.Layout) (wire.Metadata, error) {
	if err := wire.CheckWeightsHeader(header); err != nil {
		return nil, err
	}
	file, err := parseWeightsHeader(header)
	if err != nil {
		return nil, wire.Errorf(wire.Invalid, "%v", err)
	}
	if !slices.EqualFunc(file.Tensors, layout.Tensors, func(want tensor.Tensor, got wire.Spec) bool {
		return want.Name == got.Name && want.DType == got.DType && slices.Equal(want.Shape, got.Shape)
	}) {
		return nil, wire.Errorf(wire.Invalid, "the tensors' names, dtypes, shapes or order are not those of the safetensors header")
	}
	return wire.EncodeMetadata(file.Metadata)
}

// parseWeightsHeader reads a safetensors header, or a checkpoint's manifest.
func parseWeightsHeader(header string) (*tensor.File, error) {
	if !checkpoint.IsManifest(header) {
		return tensor.ParseHeader(header)
	}
	manifest, err := checkpoint.Parse(header)
	if err != nil {
		return nil, err
	}
	return &tensor.File{Tensors: manifest.Tensors, Metadata: manifest.Metadata}, nil
}

func hashWeights(ctx context.Context, header string, runs [][]byte) (string, error) {
	if !checkpoint.IsManifest(header) {
		return wire.HashWeights(ctx, header, runs)
	}
	manifest, err := checkpoint.Parse(header)
	if err != nil {
		return "", err
	}
	return manifest.Hash(ctx, runs)
}

// hashesTo checks the hash of weights. It is slow, so it must run without the lock.
func hashesTo(ctx context.Context, hash, header string, runs [][]byte) error {
	got, err := hashWeights(ctx, header, runs)
	if err == nil && got != hash {
		return wire.Errorf(wire.Invalid, "the bytes are corrupt: their SHA-256 is %s", got)
	}
	return err
}

// vouched reports whether a send that has been written may be staged. One for a
// key that is a hash may not until it has been verified, which this begins.
func (c *Core) vouched(s *send) bool {
	for _, l := range s.legs {
		if !l.to.key {
			continue
		} else if hash, ok := wire.HashOfKey(l.to.Name); ok && s.pulls.header == "" {
			if s.pulls.count == 0 {
				c.verifyPut(s, hash)
			}
			return false
		}
	}
	return true
}

func (c *Core) verifyPut(s *send, hash string) {
	refuse := func(err error) {
		c.failUnshipped(s, wire.Errorf(wire.AsError(err).Code, "a key that starts with %q takes only the safetensors file with that hash: %v", wire.WeightsPrefix, err))
	}
	if err := wire.CheckHash(hash); err != nil {
		refuse(err)
		return
	} else if len(s.routes) > 1 {
		refuse(wire.Errorf(wire.Invalid, "it goes alone, and nowhere else"))
		return
	}
	p, runs := &s.passes[0], c.runsOf(s.space)
	layout, sent, pin := p.layout, p.metadata, grip{pass: ownParcel}
	if s.kept { // the store owns the space, and its client may release it
		pin = c.hold(c.transit, p.safety)
	}
	ctx, cancel := context.WithCancel(c.closing)
	s.pulls.count, s.pulls.cancel = 1, cancel
	c.reservers.Go(func() {
		defer cancel()
		var metadata wire.Metadata
		var err error
		header := sent.Map()[wire.WeightsHeader]
		if header == "" {
			err = wire.Errorf(wire.Invalid, "this pass comes without the file's header")
		} else if metadata, err = describesWeights(header, layout); err == nil {
			err = hashesTo(ctx, hash, header, runs)
		}
		c.lock()
		defer c.unlock()
		if c.closed {
			return
		}
		c.release(pin, nil)
		if s.pulls.count = 0; err == nil {
			s.pulls.header, p.metadata = header, metadata
		} else if !s.failed() {
			refuse(err)
		}
		c.advance(s)
	})
}

// recheck hashes a copy again, and removes it if it has gone bad.
func (c *Core) recheck(w *weights) {
	w.doubted = true
	pin := c.hold(c.transit, w.grip)
	c.store.Describe(c.store.IDs(pin.hold), &c.scratch.described)
	runs := c.describedRuns()
	c.reservers.Go(func() {
		err := hashesTo(c.closing, w.hash, w.header, runs)
		c.lock()
		defer c.unlock()
		if c.closed {
			return
		}
		c.release(pin, nil)
		if w.doubted = false; err != nil && c.cache.copies[w.hash] == w {
			c.noteFault(w.hash, c.config.Name, err, true)
			c.removeWeights(w, wire.Errorf(wire.Lost, "%v", err))
		}
	})
}
