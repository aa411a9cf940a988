package worker_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/tensor"
	"github.com/tensorferry/tensorferry/worker"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	mib       = 1 << 20
	waitLimit = 30 * time.Second
)

// rig is a running worker and what a test needs to use it.
type rig struct {
	*worker.Worker
	t   *testing.T
	ctx context.Context
	dir string
}

// start starts a worker, by default "a" in CPU mode, in a new directory and
// with an arena of 8 MiB.
func start(t *testing.T, config worker.Config) *rig {
	t.Helper()
	if config.Dir == "" {
		config.Dir = t.TempDir()
	}
	config.Name, config.Device, config.Arena = cmp.Or(config.Name, "a"), cmp.Or(config.Device, "cpu"), cmp.Or(config.Arena, 8*mib)
	config.Log = slog.New(slog.DiscardHandler)
	w, err := worker.Start(config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, w.Close()) })
	ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
	t.Cleanup(cancel)
	return &rig{w, t, ctx, config.Dir}
}

func startOnGPU(t *testing.T) *rig { return start(t, worker.Config{Device: "cuda:0"}) }

func (r *rig) dial() *client.Client {
	r.t.Helper()
	c, err := client.Dialer{Dir: r.dir}.Dial(r.ctx, r.Name())
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, c.Close()) })
	return c
}

// upload returns new device memory that holds data.
func (r *rig) upload(data []byte) uint64 {
	r.t.Helper()
	ptr, err := r.Device().Alloc(int64(len(data)))
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, r.Device().Free(ptr)) })
	require.NoError(r.t, r.Device().ToDevice([]cuda.Copy{{Host: data, Device: ptr}}))
	return uint64(ptr)
}

// onDevice returns tensors of random bytes that lie stride bytes apart in device
// memory, and the same tensors in host memory.
func (r *rig) onDevice(count, size, stride int) (device, host []tensor.Tensor) {
	data := random(count * stride)
	ptr := r.upload(data)
	for i := range count {
		t := hostTensor(fmt.Sprint("t", i), data[i*stride:][:size])
		host = append(host, t)
		t.Data, t.DevicePtr = nil, ptr+uint64(i*stride)
		device = append(device, t)
	}
	return device, host
}

func hostTensor(name string, data []byte) tensor.Tensor {
	return tensor.Tensor{Name: name, DType: tensor.U8, Shape: []int64{int64(len(data))}, Data: data}
}

func random(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(rand.Uint32()), byte(rand.Uint32()), byte(rand.Uint32())}).Read(data)
	return data
}

func to(address string, tensors ...tensor.Tensor) worker.Message {
	return worker.Message{To: []string{address}, Tensors: tensors}
}

// expect receives a pass, compares it with want and closes it.
func (r *rig) expect(c *client.Client, channel string, want ...tensor.Tensor) {
	r.t.Helper()
	pass, err := c.Recv(r.ctx, channel)
	require.NoError(r.t, err)
	defer func() { require.NoError(r.t, pass.Close()) }()
	got := pass.Tensors()
	require.Equal(r.t, len(want), len(got))
	for i, t := range got {
		if t.Name != want[i].Name || t.DType != want[i].DType || !slices.Equal(t.Shape, want[i].Shape) || !bytes.Equal(t.Data, want[i].Data) {
			r.t.Fatalf("tensor %d, %q, is not what was sent", i, t.Name)
		}
	}
}

// awaitUse waits until the worker has that many tensors and used bytes.
func (r *rig) awaitUse(tensors int, used int64) {
	r.t.Helper()
	require.EventuallyWithT(r.t, func(t *assert.CollectT) {
		status := r.Status()
		assert.Equal(t, tensors, status.Tensors)
		assert.Equal(t, used, status.Arena.UsedBytes)
	}, waitLimit, time.Millisecond)
}
