//go:build cgo

package client_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func TestInvalidRequestsFailAndLeaveTheClientUsable(t *testing.T) {
	a := startWorker(t)
	c, ctx := a.dial("both"), soon(t)
	for name, spoil := range map[string]func(*client.Message){
		"no destination":   func(m *client.Message) { m.To = nil },
		"a bad address":    func(m *client.Message) { m.To = []string{"/inbox"} },
		"a negative ttl":   func(m *client.Message) { m.TTL = -1 },
		"a name twice":     func(m *client.Message) { m.Tensors[1].Name = "t0" },
		"too little data":  func(m *client.Message) { m.Tensors[0].Shape = []int64{9} },
		"an unknown dtype": func(m *client.Message) { m.Tensors[0].DType = 200 },
		"device memory":    func(m *client.Message) { m.Tensors[0].Data, m.Tensors[0].DevicePtr = nil, 4096 },
	} {
		for _, size := range []int{8, mib} { // from a lease, and not
			m := message("a/x", 1, 8, size)
			spoil(&m)
			assert.ErrorIs(t, c.Send(ctx, m), client.ErrInvalid, name)
			send(t, c, message("a/x", 2, 8))
			consume(t, c, "x", 2)
		}
	}
	assert.ErrorIs(t, c.Send(ctx), client.ErrInvalid)
	_, err := c.Recv(ctx, "")
	assert.ErrorIs(t, err, client.ErrInvalid)
	_, err = c.RecvMany(ctx, "x", 0)
	assert.ErrorIs(t, err, client.ErrInvalid)
	_, err = c.Reserve(ctx, tensor.Tensor{Name: "t", DType: tensor.U8, Shape: []int64{-1}})
	assert.ErrorIs(t, err, client.ErrInvalid)
	awaitEmpty(a)
}

func TestExtremeArgumentsNeverCostTheConnection(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *testWorker) {
		writer, reader, ctx := from.dial("writer"), to.dial("reader"), soon(t)
		channel := strings.Repeat("c", 255)
		m := message(to.at(channel)+" "+to.at(channel), 1, 8)
		m.Key, m.TTL, m.Metadata["long"] = "k", math.MaxInt64, strings.Repeat("v", 2*mib)
		for i := range 20000 {
			m.Tensors = append(m.Tensors, tensor.Tensor{Name: fmt.Sprint("e", i), DType: tensor.U8, Shape: []int64{0, 1 << 40}})
		}
		receipt := submit(t, writer, m)
		for _, names := range [][]string{{"t0", "t0"}, {"\xff"}, {""}, {strings.Repeat("n", mib)}} {
			_, err := reader.Fetch(ctx, "a/k", names...)
			assert.True(t, errors.Is(err, client.ErrInvalid) || errors.Is(err, client.ErrNotFound), err)
		}
		require.NoError(t, reader.Drop(ctx, "a/k"))
		passes, err := reader.RecvMany(ctx, channel, math.MaxInt)
		require.NoError(t, err)
		require.Len(t, passes, 2)
		assert.True(t, m.Metadata["long"] == passes[0].Metadata()["long"])
		require.NoError(t, errors.Join(passes[0].Fail(strings.Repeat("☃", 5000)), client.CloseAll(passes)))
		assert.ErrorContains(t, receipt.Done(ctx), "☃")

		huge := tensor.Tensor{Name: "t", DType: tensor.U8, Shape: []int64{math.MaxInt64}}
		_, err = writer.Reserve(ctx, huge)
		assert.True(t, errors.Is(err, client.ErrInvalid) || errors.Is(err, client.ErrTooLarge), err)
		r, err := writer.Reserve(ctx)
		require.NoError(t, err)
		require.NoError(t, r.Send(ctx, message(to.at("x"), 2)))
		consume(t, reader, "x", 2)
	})
}

func TestATimeOutNamesTheChannelThatWasMeant(t *testing.T) {
	a := startWorker(t)
	c := startWorkerIn(t, a.dir, "b").dial("consumer")
	_, err := c.Recv(within(t, moment), "b/inbox")
	assert.ErrorContains(t, err, `did you mean channel "inbox"?`)
	assert.Equal(t, 1, strings.Count(err.Error(), "did you mean"))
	_, err = c.Recv(within(t, moment), "a/inbox")
	assert.ErrorContains(t, err, `did you mean channel "inbox", on a client of worker "a"?`)
	_, err = c.Recv(within(t, moment), "audio/inbox")
	assert.NotContains(t, err.Error(), "did you mean")
}

func TestEveryCallThatReadsAChangedFileNamesIt(t *testing.T) {
	a := startWorker(t)
	c, path := a.dial("client"), filepath.Join(t.TempDir(), "model.data")
	write := func(number, size int) {
		var file bytes.Buffer
		m := message("", number, size)
		require.NoError(t, tensor.WriteSafetensors(&file, m.Tensors, m.Metadata))
		require.NoError(t, os.WriteFile(path, file.Bytes(), 0o600))
	}
	for cause, change := range map[string]func(size int){
		"cut short": func(int) { require.NoError(t, os.Truncate(path, 0)) },
		"changed":   func(size int) { write(2, size) },
	} {
		for _, size := range []int{64, 2 * mib} {
			write(1, size)
			require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour)))
			file, err := tensor.Open(path)
			require.NoError(t, err)
			change(size)

			_, hashing := c.PutWeights(soon(t), file)
			sending := c.Send(soon(t), client.Message{To: []string{"a/inbox"}, Tensors: file.Tensors})
			require.ErrorIs(t, hashing, client.ErrInvalid)
			require.ErrorIs(t, sending, client.ErrInvalid)
			_, submitting := c.SubmitJob(soon(t), client.Job{Channel: "work", Tensors: file.Tensors})
			writing := tensor.WriteSafetensors(io.Discard, file.Tensors, nil)
			writingNPY := tensor.WriteNPY(io.Discard, file.Tensors[0])
			for _, err := range []error{hashing, sending, submitting, writing, writingNPY} {
				require.ErrorContains(t, err, path)
				require.ErrorContains(t, err, cause)
			}
			require.NoError(t, file.Close())

			send(t, c, message("a/inbox", 3, size))
			consume(t, c, "inbox", 3)
		}
	}
	awaitEmpty(a)
}
