package weights

import (
	"context"
	"slices"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/sender/checkpoint"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Route takes the passes whose key is a hash, which are published only once they have been verified.
func (f *Feature) Route(pass core.Outgoing) (core.Target, error) {
	hash, ok := wire.HashOfKey(pass.Frame.Key)
	if !ok {
		return core.Target{}, nil
	}
	err := wire.CheckHash(hash)
	if err == nil && len(pass.Frame.To) > 0 {
		err = wire.Errorf(wire.Invalid, "it goes alone, and nowhere else")
	}
	if err != nil {
		return core.Target{}, notTheFile(err)
	}
	target := f.c.Keys.Target(pass.Frame.Key)
	target.Destination = func(r *core.Route) { f.beginPut(r, hash) }
	return target, nil
}

func notTheFile(err error) wire.Error {
	return wire.Errorf(wire.AsError(err).Code,
		"a key that starts with %q takes only the safetensors file with that hash: %v", wire.WeightsPrefix, err)
}

// put is a pass that is being verified. Those of one hash are published in the order in which they came.
type put struct {
	route    *core.Route
	file     file
	cancel   context.CancelFunc
	verified bool
	err      error
}

func (f *Feature) beginPut(r *core.Route, hash string) {
	p := &put{route: r, file: file{hash: hash, held: r.TakeTensors()}}
	f.puts[hash] = append(f.puts[hash], p)
	pass, runs := *p.file.held.Pass, f.runsOf(p.file.held)
	p.cancel = f.c.Go(func(ctx context.Context) {
		p.file.header = pass.Metadata.Map()[wire.WeightsHeader]
		pass.Metadata, p.err = checkHeader(p.file.header, pass.Layout)
		if p.err == nil {
			p.err = checkHash(ctx, hash, p.file.header, runs)
		}
	}, func() {
		p.verified = true
		p.file.held.Pass = &pass
		for len(f.puts[hash]) > 0 && f.puts[hash][0].verified {
			f.endPut(f.puts[hash][0])
			f.puts[hash] = f.puts[hash][1:]
		}
		if len(f.puts[hash]) == 0 {
			delete(f.puts, hash)
		}
	})
	r.OnCancel = p.fail
}

func (p *put) fail(why wire.Error) {
	if !p.route.Settled() {
		p.cancel()
		p.route.Settle(why)
	}
}

func (f *Feature) endPut(p *put) {
	if p.err != nil {
		p.fail(notTheFile(p.err))
	}
	if p.route.Settled() {
		f.c.Holds.Release(p.file.held)
	} else if f.c.Keys.Publish(p.route, p.file.held, func() { f.forget(p.file.hash) }) {
		f.keep(&p.file)
	}
}

func (f *Feature) ClientLeft(s *core.Session) {
	f.failPuts(s, wire.Errorf(wire.Closed, "the client closed before the pass was accepted"))
}

func (f *Feature) Fail(why wire.Error) { f.failPuts(nil, why) }

// failPuts fails those of one client, or with nil, all.
func (f *Feature) failPuts(of *core.Session, why wire.Error) {
	for _, puts := range f.puts {
		for _, p := range puts {
			if of == nil || p.route.From() == of {
				p.fail(why)
			}
		}
	}
}

// recheck hashes a copy again, and removes it if it has gone bad.
func (f *Feature) recheck(w *file) {
	w.rechecking = true
	held := f.c.Holds.Copy(f.c.Holds.Transit, w.held)
	runs := f.runsOf(held)
	var err error
	f.c.Go(func(ctx context.Context) { err = checkHash(ctx, w.hash, w.header, runs) }, func() {
		w.rechecking = false
		f.c.Holds.Release(held)
		if err != nil && f.files[w.hash] == w {
			f.noteFault(w.hash, f.c.Name, err, true)
			why := wire.Errorf(wire.Lost, "%v", err)
			f.remove(w, why)
			f.failPins(why, func(pinned *file) bool { return pinned.held.Pass == w.held.Pass })
		}
	})
}

func (f *Feature) runsOf(held core.Hold) [][]byte {
	return f.c.Memory.RunsOf(f.c.Holds.Describe(f.c.Holds.IDs(held)))
}

// checkHeader checks that a safetensors header, or a checkpoint's manifest, has just the tensors of a layout,
// and returns its metadata. The hash covers the header, and so all of these. It must run without the lock.
func checkHeader(header string, layout *wire.Layout) (wire.Metadata, error) {
	if header == "" {
		return nil, wire.Errorf(wire.Invalid, "this pass comes without the file's header")
	}
	if err := wire.CheckWeightsHeader(header); err != nil {
		return nil, err
	}
	file, err := parseHeader(header)
	if err != nil {
		return nil, wire.Errorf(wire.Invalid, "%v", err)
	}
	if !slices.EqualFunc(file.Tensors, layout.Tensors, func(want tensor.Tensor, got wire.Spec) bool {
		return want.Name == got.Name && want.DType == got.DType && slices.Equal(want.Shape, got.Shape)
	}) {
		return nil, wire.Errorf(wire.Invalid,
			"the tensors' names, dtypes, shapes or order are not those of the safetensors header")
	}
	return wire.EncodeMetadata(file.Metadata)
}

func parseHeader(header string) (*tensor.File, error) {
	if !checkpoint.IsManifest(header) {
		return tensor.ParseHeader(header)
	}
	manifest, err := checkpoint.Parse(header)
	if err != nil {
		return nil, err
	}
	return &tensor.File{Tensors: manifest.Tensors, Metadata: manifest.Metadata}, nil
}

// checkHash is slow, so it must run without the lock.
func checkHash(ctx context.Context, hash, header string, runs [][]byte) error {
	got, err := hashOf(ctx, header, runs)
	if err == nil && got != hash {
		return wire.Errorf(wire.Invalid, "the bytes are corrupt: their SHA-256 is %s", got)
	}
	return err
}

func hashOf(ctx context.Context, header string, runs [][]byte) (string, error) {
	if !checkpoint.IsManifest(header) {
		return wire.HashWeights(ctx, header, runs)
	}
	manifest, err := checkpoint.Parse(header)
	if err != nil {
		return "", err
	}
	return manifest.Hash(ctx, runs)
}
