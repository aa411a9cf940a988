package weights_test

import (
	"context"
	"fmt"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/weights"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const kib = 1 << 10

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// worker is a worker with the feature, whose budget is at first its whole arena.
type worker struct {
	*remotetest.Worker
	s       *coretest.Script
	weights *weights.Feature
}

func newWorker(s *coretest.Script, name string) *worker {
	w := remotetest.NewWorker(s, name)
	return &worker{w, s, core.Add(w.Core, weights.New(w.Core, coretest.ArenaSize, func() []string { return nil }))}
}

// twoHosts starts two workers of different hosts.
func twoHosts(s *coretest.Script) (a, b *worker) {
	a, b = newWorker(s, "a"), newWorker(s, "b")
	remotetest.Link(s, a.Worker, b.Worker)
	return a, b
}

// file is a safetensors file with two tensors of one size, whose bytes follow from its number.
type file struct {
	number       int
	half         int64
	header, hash string
}

func newFile(number int, size int64) file {
	f := file{number: number, half: size / 2}
	const header = `{"a":{"dtype":"U8","shape":[%d],"data_offsets":[0,%[1]d]},` +
		`"b":{"dtype":"U8","shape":[%[1]d],"data_offsets":[%[1]d,%d]},"__metadata__":{"number":"%d"}}`
	f.header = fmt.Sprintf(header, f.half, size, number)
	data := [][]byte{coretest.Pattern(number, "a", f.half), coretest.Pattern(number, "b", f.half)}
	f.hash, _ = wire.HashWeights(context.Background(), f.header, data)
	return f
}

func (f file) pass() wire.Pass {
	p := coretest.Keyed(wire.WeightsPrefix+f.hash, f.number, f.half, f.half)
	p.Metadata, _ = wire.EncodeMetadata(map[string]string{"number": strconv.Itoa(f.number), wire.WeightsHeader: f.header})
	return p
}

func (w *worker) put(f file) file {
	w.Client("putter").Send(f.pass())
	return f
}

func (f file) ask(c *coretest.Client) *coretest.Call { return c.Call(&wire.Weights{Hash: f.hash}) }
func (f file) get(c *coretest.Client) *coretest.View { return f.ask(c).Expect(f.number) }

func (w *worker) requireCached(files ...file) {
	w.s.Helper()
	var want, got []string
	for _, f := range files {
		want = append(want, f.hash)
	}
	for _, status := range w.Status().Cache.Weights {
		got = append(got, status.Hash)
	}
	require.ElementsMatch(w.s, want, got)
}

// stallPulls keeps a worker's pulls writing, even after they are cancelled, until resume is called.
func (w *worker) stallPulls() (resume func()) {
	stall, end := context.WithCancel(w.s.Context())
	w.BeforePull = func(ctx context.Context) error {
		<-stall.Done()
		return ctx.Err()
	}
	return func() {
		end()
		w.s.Settle()
	}
}

func requireError(t require.TestingT, err error, code wire.Code, text string) {
	require.ErrorContains(t, err, text)
	require.ErrorIs(t, err, code)
}
