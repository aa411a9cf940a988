package doctor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/tensor"
	"github.com/tensorferry/tensorferry/worker"
)

const (
	trialBytes   = 32 << 20
	trialRounds  = 8
	trialTimeout = 30 * time.Second
)

// trial is what a short real copy showed.
type trial struct {
	finding Finding
	device  cuda.Info // as it was just after the copy
	offNode int64     // the bytes of the arena that were not on the GPU's NUMA node
}

// try sends a tensor from a device's memory through a private worker to a client.
func try(ctx context.Context, device cuda.Info) trial {
	t := trial{device: device}
	name, spec := "cpu", "cpu"
	if device.Kind == cuda.KindCUDA {
		name, spec = fmt.Sprint("gpu", device.Ordinal), fmt.Sprint("cuda:", device.Ordinal)
	}
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	err := withWorker(spec, func(w *worker.Worker, dir string) error {
		best, err := timeCopies(ctx, w, dir)
		if err != nil {
			return err
		}
		status := w.Status()
		t.device = w.Device().Info()
		t.finding = finding("copy", "%s: %s arrived intact", name, units.Size(trialBytes))
		if !strings.HasPrefix(device.Name, "Fake") { // whose times mean nothing
			t.finding.Detail += ", at " + termtext.Speed(trialBytes/best.Seconds())
		}
		if status.Device.UnpinnedBytes > 0 {
			t.finding.Detail += ", but through memory that the driver would not pin"
			t.finding = t.finding.withFix(Warning,
				"free some memory, and lift the limit on locked memory (ulimit -l, docker run --ulimit memlock=-1)")
		}
		t.offNode = status.Device.OffNodeBytes
		return nil
	})
	if fault, ok := errors.AsType[*worker.Fault](err); ok {
		err = fault.Err
	}
	if err != nil {
		t.finding = finding("copy", "%s: %v", name, err).withFix(Problem,
			"see to the other findings first; for a GPU, look for Xid errors in dmesg, "+
				"and at its compute mode and free memory in nvidia-smi")
	}
	return t
}

func withWorker(device string, use func(w *worker.Worker, dir string) error) error {
	dir, err := os.MkdirTemp("", "tensorferry-doctor")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	w, err := worker.Start(worker.Config{Name: "doctor", Dir: dir, Device: device, Arena: trialBytes,
		Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		return err
	}
	return errors.Join(use(w, dir), w.Close())
}

// timeCopies returns the shortest time that staging took.
func timeCopies(ctx context.Context, w *worker.Worker, dir string) (best time.Duration, _ error) {
	c, err := client.Dialer{Dir: dir}.Dial(ctx, w.Name())
	if err != nil {
		return 0, err
	}
	defer func() { _ = c.Close() }()
	source, err := w.Device().Alloc(trialBytes)
	if err != nil {
		return 0, err
	}
	defer func() { _ = w.Device().Free(source) }()
	want := make([]byte, trialBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	if err := w.Device().ToDevice([]cuda.Copy{{Host: want, Device: source}}); err != nil {
		return 0, err
	}
	message := worker.Message{
		To:      []string{w.Name() + "/trial"},
		Tensors: []tensor.Tensor{{Name: "x", DType: tensor.U8, Shape: []int64{trialBytes}, DevicePtr: uint64(source)}},
	}
	best = trialTimeout
	for range trialRounds {
		start := time.Now()
		if err := w.Send(ctx, message); err != nil {
			return 0, err
		}
		best = min(best, time.Since(start))
		p, err := c.Recv(ctx, "trial")
		if err != nil {
			return 0, err
		}
		same := bytes.Equal(p.At(0).Data, want)
		err = p.Close()
		if !same {
			err = errors.Join(err, errors.New("the bytes that arrived are not those that were sent"))
		}
		if err != nil {
			return 0, err
		}
	}
	return best, nil
}
