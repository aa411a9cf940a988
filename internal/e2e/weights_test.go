package e2e

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// oddFile is valid, but no writer of ours would make it: its header is not padded or in order.
func oddFile(size int) []byte {
	header := `{ "w": {"shape": [2], "dtype": "F32", "data_offsets": [3, 11], "later": 1}, "__metadata__": {"z": "1", "a": "\u00e9"},
		"none": {"dtype": "I64", "shape": [0], "data_offsets": [3, 3]}, "x": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
		"big": {"dtype": "U8", "shape": [SIZE], "data_offsets": [11, END]}}`
	header = strings.NewReplacer("SIZE", strconv.Itoa(size), "END", strconv.Itoa(11+size)).Replace(header)
	return append(tensor.Preamble(header), noise()[:11+size]...)
}

func TestWeightsComeBackByteForByte(t *testing.T) {
	onEveryPath(t, func(t *testing.T, a, b *worker) {
		if a.status().Pool != nil {
			connectPeers(a, b)
		}
		for _, file := range [][]byte{oddFile(1), oddFile(2 * mib), tensor.Preamble("{}")} {
			hash := a.putWeights(file)
			staged := a.status().PassesStaged
			a.putWeights(file)
			require.Equal(t, staged, a.status().PassesStaged, "it is there already")
			b.host.run("get -o out --worker " + b.name + " --cache " + hash)
			require.True(t, bytes.Equal(file, b.host.read("out")), "the file has changed on its way")
			require.Contains(t, a.host.run("status --worker a"), "(put)")

			a.host.run("drop a/sha256/" + hash)
			if b.host != a.host {
				b.host.run("drop b/sha256/" + hash)
			}
			b.host.start("get -o out --worker " + b.name + " --cache " + hash).exits(1).complains("no worker has weights " + hash)
		}
	})
}

func TestAHashTakesOnlyItsOwnFile(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	c := a.dial("client")
	h.write("in", oddFile(kib))
	file, err := tensor.Open(h.path("in"))
	require.NoError(t, err)
	defer func() { _ = file.Close() }()
	key := "sha256/" + sha(oddFile(kib))
	genuine := func() client.Message {
		return client.Message{Key: key, Tensors: slices.Clone(file.Tensors), Metadata: map[string]string{"header": file.Header}}
	}
	for what, change := range map[string]func(*client.Message){
		"a byte":     func(m *client.Message) { m.Tensors[0].Data = []byte("abc") },
		"a name":     func(m *client.Message) { m.Tensors[0].Name = "y" },
		"a dtype":    func(m *client.Message) { m.Tensors[0].DType = tensor.I8 },
		"a shape":    func(m *client.Message) { m.Tensors[0].Shape = []int64{1, 3} },
		"one fewer":  func(m *client.Message) { m.Tensors = slices.Delete(m.Tensors, 1, 2) },
		"metadata":   func(m *client.Message) { m.Metadata["header"] = strings.Replace(file.Header, `"z"`, `"y"`, 1) },
		"no header":  func(m *client.Message) { m.Metadata = nil },
		"no JSON":    func(m *client.Message) { m.Metadata["header"] = "{" },
		"no hash":    func(m *client.Message) { m.Key = "sha256/model" },
		"and a copy": func(m *client.Message) { m.To = []string{"a/inbox"} },
	} {
		m := genuine()
		change(&m)
		require.ErrorIs(t, c.Send(soon(t), m), client.ErrInvalid, what)
	}
	r, err := c.Reserve(soon(t), file.Tensors...)
	require.NoError(t, err)
	require.ErrorIs(t, r.Send(soon(t), client.Message{Key: key, Metadata: genuine().Metadata}), client.ErrInvalid, "a reservation")
	h.start("put in --worker a --key " + key).exits(1).complains("takes only the safetensors file with that hash")
	h.write("in.npy", npy("{'descr': '|u1', 'fortran_order': False, 'shape': (1,)}", 7))
	h.start("put in.npy --worker a --cache").exits(1).complains("only a safetensors file")
	h.start("get --worker a -o out --cache model").exits(2).complains("not a SHA-256")
	awaitEmpty(a)

	m := genuine()
	m.Metadata["forged"] = "yes"
	send(t, c, m)
	p, err := c.Fetch(soon(t), "a/"+key)
	require.NoError(t, err)
	require.Equal(t, file.Metadata, p.Metadata())
	require.NoError(t, p.Close())
}

func TestCorruptWeightsAreRefusedAndTheNextHolderServes(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	bad, good, b := p.join("bad"), p.join("good"), p.join("b", "--http", "0")
	connectPeers(bad, good, b)
	file, c := numberedFile(t, 1, mib/2, mib), b.dial("runner")
	hash := bad.putWeights(file)
	bad.corrupt(file[len(file)-64:])

	_, err := c.Weights(soon(t), hash)
	require.ErrorIs(t, err, client.ErrNotFound)
	require.ErrorContains(t, err, `worker "bad": it was skipped: the bytes are corrupt`)
	bad.awaitEvents("weights.corrupt")
	awaitEmpty(bad, b)
	require.Zero(t, b.status().Cache.UsedBytes)

	bad.putWeights(file)
	good.putWeights(file)
	bad.corrupt(file[len(file)-mib-64:][:64])
	good.pause()
	var w *client.Weights
	asked := background(t, func() (err error) { w, err = c.Weights(soon(t), hash); return err })
	b.await("has refused them again", func(s *client.Status) bool { return s.Cache.Corrupt == 2 })
	good.resume()
	require.NoError(t, asked())
	expect(t, 1, w.Pass, nil)

	b.awaitEvents("weights.requested", "weights.corrupt", "weights.failed", "weights.completed")
	require.Regexp(t, `(?s)1 pulled, 0 borrowed, 0 evicted, 2 corrupt.*"bad": the bytes are corrupt.*good +true`, b.host.run("status --worker b"))
	_, metrics := b.get("/metrics")
	require.Contains(t, metrics, "\ntensorferry_cache_corrupt_total 2\n")
}

func TestADownloadOutlivesAskersHoldersAndTheCoordinator(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, second, b := p.join("a"), p.join("second"), p.join("b")
	connectPeers(a, second, b)
	p.coordinator.kill()
	hash := a.putWeights(numberedFile(t, 1, 3*mib))
	require.NoError(t, holdWeights(t, second.dial("runner"), hash, 1).Release())

	// With its arena full, b stays in the middle of a download.
	c := b.dial("runner")
	obstacle, err := c.Reserve(soon(t), message("", 0, 7*mib).Tensors...)
	require.NoError(t, err)
	second.pause()
	ask := func(ctx context.Context) func() error {
		return background(t, func() error {
			w, err := c.Weights(ctx, hash)
			if err != nil {
				return err
			}
			return errors.Join(verify(w.Pass), w.Close())
		})
	}
	ctx, cancel := context.WithCancel(soon(t))
	alone := ask(ctx)
	b.await("has charged its budget", func(s *client.Status) bool { return s.Cache.UsedBytes > 0 })
	cancel()
	require.ErrorIs(t, alone(), context.Canceled)
	require.Zero(t, b.status().Cache.UsedBytes)
	a.awaitHeld("worker b", 0)

	ctx, cancel = context.WithCancel(soon(t))
	cancelled := ask(ctx)
	b.awaitDownload("reserving", "a")
	waiting := []func() error{ask(soon(t)), ask(soon(t))}
	runner := b.weightsReader("llm-1", hash)
	b.await("names the runner", func(s *client.Status) bool { return slices.Equal(s.Cache.Downloads[0].Runners, []string{"llm-1"}) })
	cancel()
	require.ErrorContains(t, cancelled(), "client runner")

	a.kill()
	second.resume()
	b.awaitDownload("reserving", "second")
	obstacle.Abort()
	require.NoError(t, errors.Join(waiting[0](), waiting[1]()))
	runner.stdout.await(t, "sum: ")
	require.EqualValues(t, 3*mib, b.status().BytesPulled)
	b.awaitEvents("weights.cancelled", "weights.holder_skipped", "weights.completed")
}
