package worker_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
	"github.com/tensorferry/tensorferry/worker"
)

// BenchmarkOverhead sends tensors so small that only the work around the copy
// shows, for profiling. `tensorferry bench` gives the figures that count.
func BenchmarkOverhead(b *testing.B) {
	ctx, dir := context.Background(), b.TempDir()
	w, err := worker.Start(worker.Config{Name: "a", Dir: dir, Device: "cpu", Arena: 64 * mib, Log: slog.New(slog.DiscardHandler)})
	require.NoError(b, err)
	defer func() { require.NoError(b, w.Close()) }()
	c, err := client.Dialer{Dir: dir}.Dial(ctx, "a")
	require.NoError(b, err)
	defer func() { require.NoError(b, c.Close()) }()
	ptr, err := w.Device().Alloc(mib)
	require.NoError(b, err)
	data := random(mib)
	var host, device []tensor.Tensor
	for i := range 256 {
		t := hostTensor(fmt.Sprint("request.", i), data[128*i:][:64])
		host = append(host, t)
		t.Data, t.DevicePtr = nil, uint64(ptr)+uint64(128*i)
		device = append(device, t)
	}
	b.Run("stage", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			require.NoError(b, w.Send(ctx, worker.Message{Key: "k", Tensors: device}))
		}
	})
	for name, messages := range map[string][]client.Message{
		"pass":  {to("a/in", host...)},
		"token": {to("a/in", host[0])},
		"batch": slices.Repeat([]client.Message{to("a/in", host[0])}, 32),
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				receipt := c.Start(ctx, messages...)
				passes, err := c.RecvMany(ctx, "in", len(messages))
				if err := errors.Join(err, client.CloseAll(passes), receipt.Done(ctx)); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
