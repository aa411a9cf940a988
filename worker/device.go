package worker

import (
	"cmp"
	"errors"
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
	if spec == "cpu" {
		return new(cpu.Device), "", nil
	}
	ordinal, _ := parseGPU(spec) // the configuration has been checked, and "auto" means the first
	device, err = openGPU(ordinal, standalone)
	switch {
	case err == nil:
		return device, "", nil
	case spec == "auto":
		return new(cpu.Device), err.Error(), nil
	}
	return nil, "", fmt.Errorf("device %s: %w", spec, err)
}

func parseGPU(spec string) (ordinal int, err error) {
	index, ok := strings.CutPrefix(spec, "cuda:")
	n, err := strconv.ParseUint(index, 10, 16)
	if !ok || err != nil {
		return 0, wire.Errorf(wire.Invalid, "device %q is not auto, cpu or cuda:N", spec)
	}
	return int(n), nil
}

var errExclusive = errors.New("the GPU is in exclusive-process mode, so the worker leaves its one context to the model")

// exclusiveGPU is a GPU that allows one context, which the worker must not
// take. Clients still find the worker by that GPU, and copy their tensors
// themselves.
type exclusiveGPU struct {
	cpu.Device
	info cuda.Info
}

// openGPU opens a GPU, unless that would lock the model's process out of it.
func openGPU(ordinal int, standalone bool) (cuda.Device, error) {
	if standalone {
		all, err := gpu.List()
		if err == nil && ordinal < len(all) && all[ordinal].Exclusive {
			info := all[ordinal]
			info.CopyPath = "client"
			info.Warnings = append(info.Warnings,
				"Clients copy their GPU tensors themselves: "+errExclusive.Error()+".")
			return &exclusiveGPU{info: info}, nil
		}
	}
	return gpu.Open(ordinal)
}

func (d *exclusiveGPU) Info() cuda.Info { return d.info }

func (*exclusiveGPU) Import(cuda.Handle) (cuda.Ptr, int64, error) { return 0, 0, errExclusive }

func (*exclusiveGPU) ImportEvent(cuda.Handle) (cuda.Event, error) { return nil, errExclusive }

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
		w.fabric.register(segment)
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
	w.fabric.unregister(segment)
}

// memory returns the bytes of a segment in which the caller has a reservation.
func (w *Worker) memory(id uint32) []byte {
	found, _ := w.segments.Load(id)
	m, _ := found.(mapped)
	return m.bytes
}
