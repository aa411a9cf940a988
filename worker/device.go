package worker

import (
	"cmp"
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
func openDevice(spec string, standalone bool) (device cuda.Device, fallback string, err error) {
	switch spec {
	case "cpu":
		return new(cpu.Device), "", nil
	case "auto":
		device, err = openGPU(0, standalone)
		if err != nil {
			return new(cpu.Device), err.Error(), nil
		}
		return device, "", nil
	}
	ordinal, err := parseGPU(spec)
	if err != nil {
		return nil, "", err
	}
	device, err = openGPU(ordinal, standalone)
	if err != nil {
		return nil, "", fmt.Errorf("device %s: %w", spec, err)
	}
	return device, "", nil
}

func parseGPU(spec string) (ordinal int, err error) {
	index, ok := strings.CutPrefix(spec, "cuda:")
	n, err := strconv.ParseUint(index, 10, 16)
	if !ok || err != nil {
		return 0, wire.Errorf(wire.Invalid, "device %q is not auto, cpu or cuda:N", spec)
	}
	return int(n), nil
}

// tune chooses how a device copies. fallback is as from openDevice.
func tune(device cuda.Device, path, fallback string) error {
	if device, ok := device.(*gpu.Device); ok {
		return device.Tune(path)
	} else if path == "auto" {
		return nil
	}
	if _, ok := device.(*exclusiveGPU); ok {
		return fmt.Errorf("copy path %q cannot be used: %w", path, errExclusive)
	}
	return fmt.Errorf("copy path %q needs a GPU, and there is none: %s", path, cmp.Or(fallback, "the device is cpu"))
}

// mapped is a segment, as this process sees it.
type mapped struct {
	bytes  []byte
	remote int64 // its size, if it is not on the device's NUMA node
}

// pin registers a new segment with the device. A refusal makes copies slower,
// not wrong, so it is reported and the segment is used all the same.
func (w *Worker) pin(segment *arena.Segment) {
	m := mapped{bytes: segment.Bytes()}
	if !segment.Spilled {
		if node := segment.Node(); w.node >= 0 && node >= 0 && node != w.node {
			m.remote = segment.Size()
		}
		if err := w.device.Register(segment.Bytes()); err != nil {
			w.log.Warn("part of the arena is not pinned, so copies to it are slower",
				"segment", segment.ID, "cause", err)
			w.noteUnpinned(err)
		}
	}
	w.offNode.Add(m.remote)
	w.segments.Store(segment.ID, m)
}

func (w *Worker) unpin(segment *arena.Segment) {
	m, _ := w.segments.LoadAndDelete(segment.ID)
	w.offNode.Add(-m.(mapped).remote)
	if !segment.Spilled {
		if err := w.device.Unregister(segment.Bytes()); err != nil {
			w.log.Warn("cannot unpin a segment", "segment", segment.ID, "cause", err)
		}
		w.noteUnpinned(nil)
	}
}

// memory returns the bytes of a segment in which the caller has a reservation.
func (w *Worker) memory(id uint32) []byte {
	found, _ := w.segments.Load(id)
	m, _ := found.(mapped)
	return m.bytes
}
