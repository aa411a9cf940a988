package soak

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Each site publishes one file of weights, which has its number. A file is small enough for a client to keep.
const weightsTensor = holdBudget / 6

func weightsID(number int) string { return fmt.Sprint("weights ", number) }

func weightsFile(number int) []byte {
	var file bytes.Buffer
	tensors := sealed(weightsID(number), weightsTensor, weightsTensor+number, minTensor+1)
	_ = tensor.WriteSafetensors(&file, tensors, nil) // they are valid, and a buffer takes all
	return file.Bytes()
}

var weightsHashes = sync.OnceValue(func() (hashes []string) {
	for number := range sites {
		hashes = append(hashes, fmt.Sprintf("%x", sha256.Sum256(weightsFile(number))))
	}
	return hashes
})

func (f folder) weights(number int) string { return f.path("weights", number, ".safetensors") }

func (f folder) writeWeights() (err error) {
	for number := range sites {
		err = errors.Join(err, os.WriteFile(f.weights(number), weightsFile(number), 0o600))
	}
	return err
}

func weightsKey(worker, hash string) string { return worker + "/sha256/" + hash }

// useWeights mostly reads some weights. It also publishes those of its site,
// and drops a copy so that it is pulled again.
func (p *producer) useWeights(ctx context.Context) {
	number := p.below(len(sites))
	switch {
	case sites[number].name == p.Worker:
		p.putWeights(ctx, number)
	case p.oneIn(4):
		_ = p.c.Drop(ctx, weightsKey(p.Worker, weightsHashes()[number])) // the worker may have none
	default:
		w, err := p.c.Weights(ctx, weightsHashes()[number])
		if err == nil {
			p.keep(p.verifyPass(weightsID(number), w.Pass), longestHold)
		}
		p.answerWeights(ctx, number, err)
	}
}

func (p *producer) putWeights(ctx context.Context, number int) {
	if !p.publishing.TryLock() {
		return
	}
	defer p.publishing.Unlock()
	if published, _ := p.c.Exists(ctx, weightsKey(p.Worker, weightsHashes()[number])); published {
		return
	}
	file, err := tensor.Open(p.folder.weights(number))
	if err == nil {
		_, err = p.c.PutWeights(ctx, file)
		_ = file.Close()
	}
	if err != nil {
		p.answerWeights(ctx, number, err)
	}
}

func (a *actor) answerWeights(ctx context.Context, number int, err error) {
	if err == nil || ctx.Err() == nil && !workerIsAway(err) {
		a.record(entry{ID: strconv.Itoa(number)}.with(loaded, err))
	}
}

// verifyPrepared reads a job's weights. They may have been dropped since they were prepared, which fails no job.
func (a *actor) verifyPrepared(ctx context.Context, c *client.Client, hash string) error {
	number := slices.Index(weightsHashes(), hash)
	w, err := c.Weights(ctx, hash)
	if err == nil {
		a.releaseView(a.verifyPass(weightsID(number), w.Pass))
	}
	a.answerWeights(ctx, number, err)
	return ctx.Err()
}

// dropWeights drops every copy, and finds what is left of them.
func (s *soak) dropWeights(ctx context.Context, f *findings) {
	s.eachStatus(ctx, f, func(w *wire.Status) {
		for _, kept := range w.Cache.Weights {
			err := s.withClient(ctx, w.Name, func(ctx context.Context, c *client.Client) error {
				return c.Drop(ctx, weightsKey(w.Name, kept.Hash))
			})
			f.addf("worker %s keeps %s of weights that were dropped (%v)", w.Name, units.Size(kept.Bytes), err)
		}
		for _, d := range w.Cache.Downloads {
			f.addf("worker %s goes on with a download that nobody waits for: %+v", w.Name, d)
		}
	})
}
