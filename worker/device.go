package worker

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/cuda/cpu"
	"github.com/tensorferry/tensorferry/cuda/gpu"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// openDevice opens the device that spec names. If "auto" finds no GPU, fallback
// says why.
func openDevice(spec string) (device cuda.Device, fallback string, err error) {
	switch spec {
	case "cpu":
		return new(cpu.Device), "", nil
	case "auto":
		if device, err = gpu.Open(0); err != nil {
			return new(cpu.Device), err.Error(), nil
		}
		return device, "", nil
	}
	index, ok := strings.CutPrefix(spec, "cuda:")
	ordinal, err := strconv.ParseUint(index, 10, 16)
	if !ok || err != nil {
		return nil, "", wire.Errorf(wire.Invalid, "device %q is not auto, cpu or cuda:N", spec)
	}
	if device, err = gpu.Open(int(ordinal)); err != nil {
		return nil, "", fmt.Errorf("device %s: %w", spec, err)
	}
	return device, "", nil
}

// pin registers a new segment with the device. A refusal makes copies slower,
// not wrong, so it is reported and the segment is used all the same.
func (w *Worker) pin(segment *arena.Segment) {
	if !segment.Spilled {
		if err := w.device.Register(segment.Bytes()); err != nil {
			w.log.Warn("part of the arena is not pinned, so copies to it are slower", "segment", segment.ID, "cause", err)
		}
	}
	w.segments.Store(segment.ID, segment.Bytes())
}

func (w *Worker) unpin(segment *arena.Segment) {
	w.segments.Delete(segment.ID)
	if !segment.Spilled {
		if err := w.device.Unregister(segment.Bytes()); err != nil {
			w.log.Warn("cannot unpin a segment", "segment", segment.ID, "cause", err)
		}
	}
}

// memory returns the bytes of a segment in which the caller has a reservation.
func (w *Worker) memory(id uint32) []byte {
	memory, _ := w.segments.Load(id)
	bytes, _ := memory.([]byte)
	return bytes
}
